"""The output folder. Work happens in `OUT.partial`, which takes the name once it is whole."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from workers.errors import InputError, RunError, size
from workers.storage.durable import publish, sync
from workers.storage.store import DISK

STATE = ".shardline"
REPORT = "shardline-report.json"
PAGE = "shardline-report.html"
LOG = "shardline.log"


class Destination:
    def __init__(self, out: Path, overwrite: bool, inputs: Iterable[Path]) -> None:
        """Refuse a folder that must not or cannot be written. Nothing is created yet."""
        self.out = out.resolve()
        self._overwrite = overwrite
        self.partial = self.out.with_name(f"{self.out.name or 'out'}.partial")
        self.state = self.partial / STATE
        self.journal = self.state / "journal.jsonl"
        self.activations = self.state / "activations"
        self.log = self.partial / LOG
        # Folders in here have random names, so a node that sees one must share this disk.
        self._temporary = self.state / "scratch"
        self.scratch = self._temporary / uuid.uuid4().hex
        self._inbox: Path | None = None
        for path in inputs:
            for folder in (self.out, self.partial):
                if path.resolve().is_relative_to(folder):
                    raise InputError(f"the output folder {folder} holds the input {path}")
        if Path.cwd().is_relative_to(self.out) or os.path.ismount(self.out):
            raise InputError(
                f"{self.out} is a mount point or holds the working folder, so a finished export "
                "cannot take its place; give a folder inside it"
            )
        self._refuse_if_taken()
        if self.partial.exists() and not self.state.is_dir() and not _is_empty(self.partial):
            raise InputError(f"{self.partial} is in the way, and is not an unfinished run")
        self._existing = next(each for each in self.partial.parents if each.exists())
        if not self._existing.is_dir() or not os.access(self._existing, os.W_OK | os.X_OK):
            raise InputError(f"cannot create {self.out}: {self._existing} is not a writable folder")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder. On exit, remove it unless it holds a journal or a failure's log."""
        try:
            self.state.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.state / "lock").acquire(blocking=False)
        except Timeout:
            raise InputError(f"another run is writing to {self.partial}") from None
        except OSError as error:
            raise InputError(f"cannot create {self.partial}: {error.strerror}") from None
        with lock:
            shutil.rmtree(self._temporary, ignore_errors=True)
            refused = False
            try:
                self.scratch.mkdir(parents=True)
                yield
            except InputError:
                refused = True
                raise
            finally:
                kept = self.journal.exists() or (self.log.exists() and not refused)
                shutil.rmtree(self._temporary if kept else self.partial, ignore_errors=True)

    def still_needed(self, nbytes: int) -> int:
        """The bytes that an export of `nbytes` has yet to write."""
        return nbytes - sum(each.stat().st_size for each in self.partial.glob("*.safetensors"))

    def require_space(self, nbytes: int) -> None:
        needed = self.still_needed(nbytes)
        free = shutil.disk_usage(self._existing).free
        if needed > free and self.activations.exists():  # they can be computed again
            self.drop_activations()
            free = shutil.disk_usage(self._existing).free
        if needed > free:
            raise InputError(
                f"the export needs {size(needed)}, and {self._existing} has {size(free)} free; "
                "free some space, or give --out a folder on a larger disk"
            )

    def drop_activations(self) -> None:
        shutil.rmtree(self.activations, ignore_errors=True)

    def open_inbox(self) -> Path:
        """Replace the folder that workers write to, so a stale worker's writes are lost."""
        if self._inbox is not None:
            shutil.rmtree(self._inbox, ignore_errors=True)
        self._inbox = self._temporary / uuid.uuid4().hex
        self._inbox.mkdir()
        return self._inbox

    def adopt(self, file: str, folder: Path | None = None) -> None:
        """Move a finished file from the inbox to the export, durably, or to another folder."""
        assert self._inbox is not None
        (self._inbox / file).replace((folder or self.partial) / file)
        if folder is None:
            sync(self.partial)

    def reject(self, pattern: str) -> None:
        """Remove files from the inbox."""
        assert self._inbox is not None
        for path in DISK.list(self._inbox):
            if path.match(pattern):
                DISK.delete(path)

    def clear(self, keep: set[str]) -> None:
        """Remove what an earlier attempt left unfinished."""
        for path in self.partial.iterdir():
            if path.name not in keep and path not in (self.state, self.log):
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def publish(self) -> None:
        try:
            self._refuse_if_taken()
        except InputError as error:
            raise RunError(f"{error}. The finished export is in {self.partial}") from None
        for folder in (self.activations, self._temporary):  # they hold the calibration data
            shutil.rmtree(folder, ignore_errors=True)
        old = None
        if self.out.exists() and not _is_empty(self.out):
            old = Path(tempfile.mkdtemp(prefix=f"{self.out.name}.replaced-", dir=self.out.parent))
            self.out.replace(old)
        publish(self.partial, self.out)
        shutil.rmtree(self.out / STATE, ignore_errors=True)
        if old is not None:
            shutil.rmtree(old)

    def _refuse_if_taken(self) -> None:
        if self.out.exists() and not self.out.is_dir():
            raise InputError(f"{self.out} is a file, not a folder")
        if self.out.exists() and not _is_empty(self.out) and not self._overwrite:
            holds = ", and holds a finished export" if (self.out / REPORT).exists() else ""
            raise InputError(
                f"{self.out} is not empty{holds}; choose another folder, or pass --overwrite"
            )


def _is_empty(folder: Path) -> bool:
    return folder.is_dir() and next(folder.iterdir(), None) is None
