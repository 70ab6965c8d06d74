"""Where a journal's lines are kept: in one file, or in a bucket as an object for each write."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from workers.errors import InputError, RunError
from workers.storage.bucket import Bucket
from workers.storage.durable import publish, sync

_REQUESTS = 16


class JournalFile(ABC):
    @abstractmethod
    def read(self) -> bytes | None:
        """None if there is no journal."""

    @abstractmethod
    def append(self, text: str) -> None:
        """Add lines, durably."""

    @abstractmethod
    def replace(self, text: str) -> None:
        """All at once. The text begins with the header."""

    @abstractmethod
    def delete(self) -> None:
        """Remove it if it is there."""


class LocalJournal(JournalFile):
    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> bytes | None:
        try:
            return self.path.read_bytes() if self.path.exists() else None
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from None

    def append(self, text: str) -> None:
        with self._writing(self.path, "a") as file:
            file.write(text)
        sync(self.path)

    def replace(self, text: str) -> None:
        draft = self.path.with_suffix(".tmp")
        with self._writing(draft, "w") as file:
            file.write(text)
        publish(draft, self.path)

    def delete(self) -> None:
        self.path.unlink(missing_ok=True)

    @contextmanager
    def _writing(self, path: Path, mode: str) -> Iterator[IO[str]]:
        try:
            with path.open(mode, encoding="utf-8") as file:
                yield file
        except OSError as error:
            raise RunError(f"cannot write {self.path}: {error.strerror}") from error


class BucketJournal(JournalFile):
    """Numbered objects, put create-only. It begins at the last of them that has a header."""

    def __init__(self, bucket: Bucket, folder: Path, require_lease: Callable[[], None]) -> None:
        self._bucket = bucket
        self._folder = folder
        self._require_lease = require_lease
        self._last = 0

    def read(self) -> bytes | None:
        with ThreadPoolExecutor(_REQUESTS) as pool:
            parts = list(pool.map(self._bucket.read_all, self._paths()))
        starts = [at for at, part in enumerate(parts) if _has_header(part)]
        return b"".join(parts[starts[-1] :]) if starts else None

    def append(self, text: str) -> None:
        self._require_lease()
        self._last += 1
        try:
            self._bucket.put(self._folder / f"{self._last:08d}.jsonl", [text.encode()])
        except FileExistsError:
            raise RunError(f"another run has written to {self._bucket.url}") from None

    def replace(self, text: str) -> None:
        earlier = self._paths()
        self.append(text)
        self._delete(earlier)

    def delete(self) -> None:
        self._require_lease()
        self._delete(self._paths())

    def _delete(self, paths: list[Path]) -> None:
        for path in paths:  # from the first, so that what is left is the whole journal or none
            self._bucket.delete(path)

    def _paths(self) -> list[Path]:
        paths = [path for path in self._bucket.list(self._folder) if path.stem.isdecimal()]
        self._last = max([self._last, *(int(path.stem) for path in paths)])
        return paths


def _has_header(part: bytes) -> bool:
    with suppress(ValueError, TypeError):
        return "format" in json.loads(part.partition(b"\n")[0])
    return False
