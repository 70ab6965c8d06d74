"""The output folder. Work happens in `OUT.partial`, which takes the name once it is whole."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from workers.errors import InputError, RunError, size

STATE = ".shardline"


class Destination:
    def __init__(self, out: Path, overwrite: bool, inputs: Iterable[Path]) -> None:
        """Refuse a folder that must not or cannot be written. Nothing is created yet."""
        self.out, self._overwrite = out.resolve(), overwrite
        self.partial = self.out.with_name(f"{self.out.name or 'out'}.partial")
        self.state = self.partial / STATE
        self.journal = self.state / "journal.jsonl"
        self.scratch = self.state / "scratch"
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
        """Keep other runs out. A folder with no work to resume is not left behind."""
        try:
            self.state.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.state / "lock").acquire(blocking=False)
        except Timeout:
            raise InputError(f"another run is writing to {self.partial}") from None
        except OSError as error:
            raise InputError(f"cannot create {self.partial}: {error.strerror}") from None
        with lock:
            shutil.rmtree(self.scratch, ignore_errors=True)
            try:
                yield
            finally:
                shutil.rmtree(self.scratch if self.journal.exists() else self.partial, True)

    def require_space(self, nbytes: int) -> None:
        written = sum(each.stat().st_size for each in self.partial.glob("*.safetensors"))
        free = shutil.disk_usage(self._existing).free
        if nbytes - written > free:
            raise InputError(
                f"the export needs {size(nbytes - written)}, and {self._existing} has "
                f"{size(free)} free"
            )

    def clear(self, keep: set[str]) -> None:
        """Remove what an earlier attempt left unfinished."""
        for path in self.partial.iterdir():
            if path.name not in keep and path != self.state:
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def publish(self) -> None:
        from workers.checkpoint.shards import publish

        try:
            self._refuse_if_taken()
        except InputError as error:
            raise RunError(f"{error}. The finished export is in {self.partial}") from None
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
            raise InputError(f"{self.out} is not empty; choose another folder, or pass --overwrite")


def _is_empty(folder: Path) -> bool:
    return folder.is_dir() and next(folder.iterdir(), None) is None
