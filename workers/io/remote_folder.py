"""A folder on a server as a read-only store, and retrying when the server is busy or stalls."""

import itertools
import os
import random
import re
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple, TypeVar

from workers.io.store import DISK, ReadOnlyStore, Stamp

Answer = TypeVar("Answer")
STALL_VARIABLE = "SHARDLINE_STALL_SECONDS"
BUSY = frozenset({408, 429, 500, 502, 503, 504})
STREAMS = 8  # one connection gives about 100 MB/s, and a worker's share of a link is far more
PIECE_BYTES = 8 << 20
PIECE_S = 120  # for a piece of a file, so that a trickle ends too
_TRIES = 11  # about a minute and a half of pauses
_FIRST_TRIES = 3  # to connect to a server that has never answered this process
_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 30
_LONGEST_ASKED_S = 600
_FIRST_BYTES = 1 << 16  # most headers are shorter, and then take one request
_MOST_HEADER = 100 << 20
_answered: set[str] = set()  # the servers that have answered this process
_waiting: list[None] = []  # an item for each request in progress, as `append` needs no lock


@dataclass(frozen=True, eq=False)
class RemoteFolder(ReadOnlyStore):
    """One version of a folder on a server, so that every node gets the same bytes.

    Its files have paths in `folder`. One that has been downloaded is read there, and any other by
    range from the server.
    """

    kind: ClassVar[str]
    folder: Path  # on the driver's node
    name: str  # on the Hub, or a bucket's address
    revision: str
    files: Mapping[str, int] = field(default_factory=dict, repr=False)  # sizes, if they are listed
    headers: Path | None = None  # a folder that keeps shards' headers, so each is fetched once

    @property
    @abstractmethod
    def pin(self) -> str:
        """What a journal knows this version by."""

    @abstractmethod
    def fetch_into(self, file: str, offset: int, out: memoryview) -> None:
        """Read from the server a range that lies inside the file with this relative name."""

    @abstractmethod
    def download(self, files: Iterable[str]) -> None:
        """Copy the files with these relative names into `folder`, unless they are there."""

    def cached(self, file: str) -> Path | None:
        """Find a whole copy of a file that this node has already."""
        return None

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def stat(self, path: Path) -> Stamp | None:
        if path.exists():
            return DISK.stat(path)
        size = self._size(path)
        return None if size is None else Stamp(size, 0, 0)  # each file has only one version

    def read_into(self, path: Path, offset: int, out: memoryview) -> int:
        if path.exists() or (stamp := self.stat(path)) is None:
            return DISK.read_into(path, offset, out)
        out = out.cast("B")[: max(stamp.size - offset, 0)]
        self.fetch_into(self.name_of(path), offset, out)
        return len(out)

    def read(self, path: Path, offset: int, length: int) -> bytes:
        if self.headers and path.suffix == ".safetensors" and offset <= 8 and not path.exists():
            start = self._header(path, self.headers / self.name_of(path))
            if offset + length <= len(start):
                return start[offset : offset + length]
        return super().read(path, offset, length)

    def _header(self, path: Path, kept: Path) -> bytes:
        """Return a shard's header, with the length that comes before it."""
        with suppress(OSError):
            if len(start := kept.read_bytes()) == 8 + int.from_bytes(start[:8], "little"):
                return start
        start = super().read(path, 0, _FIRST_BYTES)
        if (end := 8 + int.from_bytes(start[:8], "little")) > _MOST_HEADER:
            return start  # its reader says what is wrong with it
        start = start[:end] + super().read(path, len(start), max(end - len(start), 0))
        with suppress(OSError):  # a cache that cannot be written costs only requests
            kept.parent.mkdir(parents=True, exist_ok=True)
            DISK.put(kept, [start], replaces=DISK.stat(kept))
        return start

    def _size(self, path: Path) -> int | None:
        return self.files.get(self.name_of(path))


def in_pieces(read: Callable[[int, memoryview], int], offset: int, out: memoryview) -> int:
    """Fill `out` by several requests at once. Returns the bytes that were read."""
    out = out.cast("B")
    starts = range(0, len(out), PIECE_BYTES)
    if len(starts) < 2:
        return read(offset, out) if starts else 0
    with ThreadPoolExecutor(STREAMS) as pool:
        return sum(pool.map(lambda at: read(offset + at, out[at : at + PIECE_BYTES]), starts))


class Retryable(NamedTuple):
    """What is known of an error after which the request is worth making again."""

    wait: float = 0  # that the server asked for
    is_unreachable: bool = False


def stall_seconds() -> float:
    """Return how long an answer may be silent."""
    return float(os.environ.get(STALL_VARIABLE) or 10)


def is_waiting() -> bool:
    """Whether some thread is in a request. Each has a time limit, so that is no hang."""
    return bool(_waiting)


def retrying(
    request: Callable[[], Answer], server: str, retryable: Callable[[Exception], Retryable | None]
) -> Answer:
    """Make a request until it succeeds, with growing pauses.

    Args:
        request: The call to make. Its last error is raised once the tries are used up.
        server: Its address. One that has never answered gets fewer tries to connect.
        retryable: Returns None for an error that is to be raised at once.
    """
    _waiting.append(None)
    try:
        for tries in itertools.count(1):
            try:
                answer = request()
            except Exception as error:
                retry = retryable(error)
                is_new = retry is not None and retry.is_unreachable and server not in _answered
                if retry is None or tries >= (_FIRST_TRIES if is_new else _TRIES):
                    raise
                pause = min(_FIRST_PAUSE_S * 2**tries, _LONGEST_PAUSE_S) * random.uniform(0.5, 1)
                time.sleep(pause + min(retry.wait, _LONGEST_ASKED_S))
            else:
                break
    finally:
        _waiting.pop()
    _answered.add(server)
    return answer


def without_secrets(error: Exception, token: str | None = None) -> str:
    """Return an error's first line, without the token or a redirect's signed query."""
    text = str(error).replace(token, "<token>") if token else str(error)
    line = next(iter(text.strip().splitlines()), type(error).__name__)
    return re.sub(r"(?<=\S)\?\S+|(?<=://)[^/\s]+@", "", line)
