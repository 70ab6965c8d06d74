"""A run's log file of timestamped lines, written so that it survives a killed process."""

import os
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path


class LogFile:
    """Unbuffered, so a killed process loses nothing. Held open, so its folder may be renamed."""

    def __init__(self) -> None:
        self.path: Path | None = None  # lines are kept until there is one
        self._descriptor: int | None = None
        self._unwritten = b""

    def append(self, lines: Iterable[str]) -> str | None:
        """Returns the cause if the write fails. The lines are then retried with the next ones."""
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        self._unwritten += "".join(f"{now} {s}\n" for s in lines).encode(errors="backslashreplace")
        if self.path is None:
            return None
        try:
            if self._descriptor is not None and not os.fstat(self._descriptor).st_nlink:
                self.close()  # someone has cleared the folder
            if self._descriptor is None:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            while self._unwritten:
                self._unwritten = self._unwritten[os.write(self._descriptor, self._unwritten) :]
        except OSError as error:
            return error.strerror or str(error)
        return None

    def close(self) -> None:
        if self._descriptor is not None:
            with suppress(OSError):  # a network file system reports a full disk only now
                os.close(self._descriptor)
            self._descriptor = None
