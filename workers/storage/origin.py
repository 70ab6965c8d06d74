"""Where a model's files are, if that is neither this node nor the driver's."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar

PIECE_BYTES = 8 << 20
STREAMS = 8  # one connection gives about 100 MB/s, and a worker's share of a link is far more


class Origin(ABC):
    """One version of a folder on a server, so that every node gets the same bytes."""

    kind: ClassVar[str]
    name: str
    revision: str

    @property
    @abstractmethod
    def pin(self) -> str:
        """What a journal knows this version by."""

    @abstractmethod
    def size(self, file: str) -> int | None:
        """None if there is no such file."""

    @abstractmethod
    def read_into(self, file: str, offset: int, out: memoryview) -> None:
        """A range that lies inside the file."""

    def cached(self, file: str) -> Path | None:
        """A whole copy that this node has already."""
        return None


def in_pieces(read: Callable[[int, memoryview], int], offset: int, out: memoryview) -> int:
    """Fill `out` by several requests at once. Returns the bytes that were read."""
    out = out.cast("B")
    starts = range(0, len(out), PIECE_BYTES)
    if len(starts) < 2:
        return read(offset, out) if starts else 0
    with ThreadPoolExecutor(STREAMS) as pool:
        return sum(pool.map(lambda at: read(offset + at, out[at : at + PIECE_BYTES]), starts))
