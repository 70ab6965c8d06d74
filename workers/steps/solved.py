"""A matrix that has been solved, on its way through tuning to the block's shard."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from workers.compress.grid import Quantized
from workers.compress.inputs import Rounding
from workers.compress.problem import Solution, SolverSettings
from workers.compress.pruning import existing_mask
from workers.compress.tuning import Trainable
from workers.model.pieces import Piece


@dataclass(frozen=True)
class Solved:
    """A projection, or one of an expert's two matrices, with its solution."""

    name: str  # of the projection's module, or of the expert's matrix, such as "down_proj"
    pieces: Sequence[Piece]  # the matrices that the export stores it as
    settings: SolverSettings
    solution: Solution
    rounding: Rounding | None = None  # of its input
    tokens: int = 0
    weight: Tensor | None = None  # that it was solved from
    expert: int | None = None

    @property
    def is_tunable(self) -> bool:
        return self.settings.is_gptq and not self.solution.kept

    def trainable(self) -> Trainable:
        assert self.settings.grid is not None and self.weight is not None
        masks = (existing_mask(self.weight[piece.rows]) for piece in self.pieces)
        is_sparse = self.settings.pruning is not None or any(mask is not None for mask in masks)
        return Trainable(self.solution.quantized, self.settings.grid, is_sparse)

    def tuned(self, quantized: Quantized, loss_ratio: float) -> "Solved":
        return replace(self, solution=replace(self.solution, quantized=quantized, tuned=loss_ratio))
