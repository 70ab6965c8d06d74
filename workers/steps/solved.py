"""A solved projection on its way to the block's shard."""

from dataclasses import dataclass

from torch import Tensor

from workers.compress.inputs import Rounding
from workers.compress.problem import Solution, SolverSettings
from workers.compress.pruning import existing_mask
from workers.compress.tuning import Trainable
from workers.model.pieces import Piece
from workers.model.targets import Projection


@dataclass(frozen=True)
class Solved:
    projection: Projection
    settings: SolverSettings
    solution: Solution
    tokens: int
    rounding: Rounding | None  # of its input
    weight: Tensor  # that it was solved from


def is_tunable(settings: SolverSettings, solution: Solution) -> bool:
    return settings.is_gptq and not solution.kept


def trainable(
    settings: SolverSettings, solution: Solution, weight: Tensor, pieces: list[Piece]
) -> Trainable:
    assert settings.grid is not None
    masks = (existing_mask(weight[piece.rows]) for piece in pieces)
    is_sparse = settings.pruning is not None or any(mask is not None for mask in masks)
    return Trainable(solution.quantized, settings.grid, is_sparse)
