"""A process's temporary folder, and the removal of those that killed processes left."""

import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from workers.errors import InputError

_PREFIX = "shardline-worker-"


class Scratch:
    """A temporary folder. It is locked while its process lives, so an unlocked one is abandoned.

    Making one removes the abandoned ones in `parent`, which is by default the system's temporary
    folder. As a context, it gives the folder and then removes it.
    """

    def __init__(self, parent: Path | None = None) -> None:
        parent = parent or Path(tempfile.gettempdir())
        try:
            parent.mkdir(parents=True, exist_ok=True)
            _sweep(parent)
            self.folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
            self._lock = (self.folder / "lock.new").open("w")
        except OSError as error:
            raise InputError(f"cannot use {parent} for scratch: {error.strerror}") from None
        with suppress(OSError):  # with no locks on this file system, nothing is ever swept
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            os.rename(self.folder / "lock.new", self.folder / _lock_name())

    def remove(self) -> None:
        self._lock.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Path:
        return self.folder

    def __exit__(self, *_: object) -> None:
        self.remove()


def _lock_name() -> str:
    """Name the lock by the machine, as a shared folder's locks may not reach other machines."""
    return f"lock-{os.uname().nodename}"


def _sweep(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError), (folder / _lock_name()).open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
