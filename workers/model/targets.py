"""What the driver tells a worker about a block."""

from dataclasses import dataclass

import torch

from workers.model.experts import ExpertsSpec


@dataclass(frozen=True)
class Projection:
    name: str  # of the module in memory
    stem: str  # of its tensors in the checkpoint and the export
    shape: tuple[int, int]
    dtype: torch.dtype


@dataclass(frozen=True)
class BlockPlan:
    index: int
    name: str
    projections: tuple[Projection, ...]  # to quantize
    experts: tuple[ExpertsSpec, ...]  # to quantize
    copied: tuple[str, ...]  # the block's other tensors, by their names in the checkpoint
    replaced: tuple[str, ...]  # the checkpoint's tensors that the quantized ones stand for
