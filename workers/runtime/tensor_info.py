"""A tensor's shape and type, without its values."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def row_bytes(self) -> int:
        """The bytes of one index of the first dimension."""
        return self.nbytes // self.shape[0] if self.shape and self.numel else 0

    def info_of(self, rows: range | None) -> "TensorInfo":
        """Describe a run of the first dimension, or with None the whole tensor."""
        return TensorInfo(self.shape if rows is None else (len(rows), *self.shape[1:]), self.dtype)

    def bands(self, most_bytes: int) -> list[range | None]:
        """Cut the first dimension into runs of at most so many bytes. None is the whole tensor."""
        if self.nbytes <= most_bytes:
            return [None]
        rows = range(self.shape[0])
        height = max(1, most_bytes // self.row_bytes)
        return [rows[top : top + height] for top in rows[::height]]

    @staticmethod
    def of(tensor: Tensor) -> "TensorInfo":
        return TensorInfo(tuple(tensor.shape), tensor.dtype)
