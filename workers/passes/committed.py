"""A committed block's rounded weights, read back to carry activations past it."""

from pathlib import Path

import torch
from torch import Tensor

from workers.checkpoint.files import DISK, Files, read_header
from workers.checkpoint.shards import Shard
from workers.compress.grid import Grid
from workers.compress.packing import unpack
from workers.model.expert_bank import ExpertBatch
from workers.model.expert_layout import ExpertLayout

_SUFFIXES = ("weight", "weight_packed", "weight_scale", "weight_shape", "weight_zero_point")


class Committed:
    def __init__(self, folder: Path, shards: list[Shard], grid: Grid, files: Files = DISK) -> None:
        self._grid = grid
        headers = (read_header(folder / shard.file, files) for shard in shards)
        self._tensors = {name: tensor for header in headers for name, tensor in header.items()}

    def weight(self, stem: str) -> Tensor:
        names = {suffix: f"{stem}.{suffix}" for suffix in _SUFFIXES}
        stored = {
            s: self._tensors[name].read() for s, name in names.items() if name in self._tensors
        }
        weight = stored.get("weight")
        if weight is None or weight.dtype == self._grid.code_dtype:
            return unpack(stored, self._grid).dense()
        if "weight_scale" not in stored:
            return weight
        # Stored unpacked, in a type that may have rounded it: find the solver's values again.
        scale = stored["weight_scale"].float().unsqueeze(-1)
        zero = stored.get("weight_zero_point")
        steps = weight.float().unflatten(1, (scale.shape[1], -1)) / scale
        self._grid.snap(steps, None if zero is None else zero.float().unsqueeze(-1), steps)
        return (steps * scale).flatten(1)

    def experts(self, layout: ExpertLayout, batch: ExpertBatch) -> tuple[Tensor, Tensor]:
        up, down = torch.empty_like(batch.up), torch.empty_like(batch.down)
        for leaf, stack in zip(layout.spec.leaves, (up, down), strict=True):
            for expert, matrix in zip(batch.experts, stack, strict=True):
                for piece in layout.pieces(leaf, expert):
                    matrix[piece.rows] = self.weight(piece.stem)
        return up, down
