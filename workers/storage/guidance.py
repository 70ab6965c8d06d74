"""A block's guidance on disk: float32 vectors end to end, which are read one by one."""

import zlib
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from workers.errors import GuidanceLost
from workers.storage.store import ReadOnlyStore


@dataclass(frozen=True)
class Stored:
    offset: int
    nbytes: int
    crc: int


@dataclass(frozen=True)
class StoredTile:
    rows: int
    tokens: int
    triangle: Stored  # as a `Hessian` packs it


@dataclass(frozen=True)
class Guidance:
    """Where a block's file has what, by module."""

    file: str
    nbytes: int
    token_weights: dict[str, Stored]  # modules with one input have the same
    tiles: dict[str, list[StoredTile]]

    def read(self, store: ReadOnlyStore, folder: Path, stored: Stored) -> Tensor:
        data = bytearray(stored.nbytes)
        try:
            store.read_into(folder / self.file, stored.offset, memoryview(data))
        except OSError as error:
            raise GuidanceLost(f"{self.file} cannot be read: {error.strerror}") from None
        if zlib.crc32(data) != stored.crc:
            raise GuidanceLost(f"{self.file} is damaged")
        return torch.frombuffer(data, dtype=torch.float32)


class GuidanceDraft:
    def __init__(self) -> None:
        self.pieces: list[bytes | memoryview] = []
        self.nbytes = 0

    def add(self, vector: Tensor) -> Stored:
        piece = vector.cpu().view(torch.uint8).numpy().data
        self.pieces.append(piece)
        self.nbytes += len(piece)
        return Stored(self.nbytes - len(piece), len(piece), zlib.crc32(piece))


def file_name(block: int) -> str:
    return f"guidance-{block}"
