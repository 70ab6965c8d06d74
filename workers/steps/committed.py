"""A committed block's tensors, read back from its shards so that a resumed run can replay it."""

from pathlib import Path

import torch
from torch import Tensor

from workers.compress.bitmask import BITMASK_PARTS, from_bitmask
from workers.compress.inputs import STATIC_PARTS, Rounding
from workers.compress.packing import WEIGHT_PARTS
from workers.compress.problem import SolverSettings
from workers.model.expert_batch import ExpertBatch
from workers.model.expert_layout import ExpertLayout
from workers.storage.decode import parts_of
from workers.storage.headers import read_header
from workers.storage.interleaved import as_separate
from workers.storage.shards import Shard
from workers.storage.store import ReadOnlyStore


class CommittedBlock:
    def __init__(self, folder: Path, shards: list[Shard], store: ReadOnlyStore) -> None:
        headers = (read_header(folder / shard.file, store) for shard in shards)
        stored = {name: tensor for header in headers for name, tensor in header.items()}
        self._tensors = as_separate(stored)

    def tensor(self, key: str) -> Tensor:
        return self._tensors[key].read()

    def weight(self, stem: str, settings: SolverSettings) -> Tensor:
        stored = self._parts(f"{stem}.", WEIGHT_PARTS)
        if masked := self._parts(f"{stem}.", BITMASK_PARTS):
            stored["weight"] = from_bitmask(masked)
        if settings.grid is None or "weight_scale" not in stored:
            return stored["weight"]
        return settings.grid.unpack(stored).dense()

    def rounding(self, stem: str, settings: SolverSettings) -> Rounding | None:
        static = self._parts(f"{stem}.input_", STATIC_PARTS)
        if settings.inputs is not None and settings.inputs.grid.symmetric:
            static.pop("zero_point", None)
        return Rounding(settings.inputs, static) if settings.inputs else None

    def experts(
        self, layout: ExpertLayout, batch: ExpertBatch, settings: SolverSettings
    ) -> tuple[Tensor, Tensor, dict[tuple[str, int], Rounding]]:
        """A batch's matrices, and the rounding of the input of each matrix and expert."""
        roundings = {}
        up = torch.empty_like(batch.up)
        down = torch.empty_like(batch.down)
        for leaf, stack in zip(layout.spec.leaves, (up, down), strict=True):
            for expert, matrix in zip(batch.experts, stack, strict=True):
                for piece in layout.pieces(leaf, expert):
                    matrix[piece.rows] = self.weight(piece.stem, settings)
                    if (rounding := self.rounding(piece.stem, settings)) is not None:
                        roundings[leaf, expert] = rounding
        return up, down, roundings

    def _parts(self, prefix: str, suffixes: tuple[str, ...]) -> dict[str, Tensor]:
        return {s: each.read() for s, each in parts_of(self._tensors, prefix, suffixes).items()}
