"""The files of a run's saved state: snapshots, a sweep's gradients, and guidance.

Each file is one or more ranges of bytes, end to end. The driver's index has each range's CRC, so a
worker reads and checks only the range that it needs.
"""

import zlib
from dataclasses import dataclass
from pathlib import Path

from workers.errors import RunError
from workers.io.store import ReadOnlyStore


@dataclass(frozen=True)
class Stored:
    """A range of a file."""

    offset: int
    nbytes: int
    crc: int


@dataclass(frozen=True)
class Saved:
    """A snapshot's file for one micro-batch, which is a single range."""

    file: str
    nbytes: int
    crc: int


@dataclass(frozen=True)
class StoredTile:
    """One tile of a module's output-side factor."""

    rows: int
    tokens: int
    triangle: Stored  # as a `Hessian` packs it


@dataclass(frozen=True)
class Guidance:
    """A block's file of guidance, with each module's ranges. Each is a float32 vector."""

    file: str
    nbytes: int
    token_weights: dict[str, Stored]  # modules with one input have the same
    tiles: dict[str, list[StoredTile]]


def snapshot_name(block: int, number: int | str) -> str:
    return f"activations-{block}-{number}"


def guidance_name(block: int) -> str:
    return f"guidance-{block}"


class Draft:
    """The bytes of a file that is yet to be written."""

    def __init__(self) -> None:
        self.pieces: list[bytes | memoryview] = []
        self.nbytes = 0

    def add(self, *pieces: bytes | memoryview) -> Stored:
        """Append these pieces as one range."""
        offset = self.nbytes
        crc = 0
        for piece in pieces:
            crc = zlib.crc32(piece, crc)
            self.nbytes += len(piece)
        self.pieces += pieces
        return Stored(offset, self.nbytes - offset, crc)


def read_range(store: ReadOnlyStore, path: Path, stored: Stored, lost: type[RunError]) -> bytearray:
    """Read and check a range. The error `lost` tells the driver what to compute again."""
    data = bytearray(stored.nbytes)
    try:
        store.read_into(path, stored.offset, memoryview(data))
    except OSError as error:
        raise lost(f"{path.name} cannot be read: {error.strerror}") from None
    if zlib.crc32(data) != stored.crc:
        raise lost(f"{path.name} is damaged")
    return data
