"""Rounding multi-token-prediction layers, which no forward runs and so see no data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from workers.comm.group import Group
from workers.compress.inputs import Rounding
from workers.compress.packing import stored_bytes
from workers.compress.plain import round_without_data
from workers.compress.problem import Solution, SolverSettings
from workers.context import WorkerContext
from workers.model.expert_layout import Piece
from workers.model.targets import BlockPlan
from workers.protocol import BlockResult, Task
from workers.steps.keeping import SourceCodes, is_servable
from workers.steps.writer import BlockWriter


@dataclass(frozen=True, kw_only=True)
class FusedMatrix:
    """Matrices that vLLM joins by rows, and that may therefore have to share a scale."""

    keys: tuple[str, ...]  # the checkpoint's tensors: one for each piece, or a stack of experts
    pieces: tuple[Piece, ...]
    shape: tuple[int, int]  # of all the pieces together
    dtype: torch.dtype
    settings: SolverSettings
    like: tuple[str, ...]  # a block's matrices, whose input is of the same kind
    expert: int | None = None  # its place in the stack, if it is in one
    transposed: bool = False

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        rows, columns = self.shape
        return {piece.stem: (len(range(rows)[piece.rows]), columns) for piece in self.pieces}

    def nbytes(self, bits: float | None) -> float:
        """Once it is packed. `bits` stands for a grid that has yet to be chosen."""
        if bits is not None:
            return self.shape[0] * self.shape[1] * bits / 8
        grid = self.settings.grid
        assert grid is not None
        return sum(stored_bytes(shape, grid, self.dtype) for shape in self.shapes.values())


InputScales = Mapping[str, dict[str, Tensor]]  # by a matrix's first `like`, then as in `Rounding`


class MtpPass:
    def __init__(self, context: WorkerContext, _: Group, task: Task) -> None:
        self._context = context
        self._task = replace(task, sparse_format=None)  # these layers are not pruned
        self._model = context.load(task.model)
        self._codes = SourceCodes(self._model.layout, task.storage)

    def round(
        self, share: int, matrices: list[FusedMatrix], inputs: InputScales, added: dict[str, Tensor]
    ) -> BlockResult:
        """One matrix is held at a time. The shard of this `share` also gets the `added` tensors."""
        context = self._context
        place = BlockPlan(len(self._model.blocks), "mtp", (), (), (), ())
        writer = BlockWriter(self._task, place, context, f"-mtp-{share + 1}")
        for matrix in matrices:
            settings = matrix.settings
            with context.timeline.phase("load"):
                weight = self._read(matrix)
            with context.timeline.phase("solve"):
                rows = [piece.rows for piece in matrix.pieces]
                kept = self._kept(matrix, weight)
                solutions = kept or round_without_data(weight, settings, matrix.dtype, rows)
            static = inputs.get(matrix.like[0], {})
            rounding = Rounding(settings.inputs, static) if settings.inputs else None
            for piece, own in zip(matrix.pieces, solutions, strict=True):
                writer.add(piece.stem, own, 0, settings=settings, rounding=rounding)
        for key, tensor in added.items():
            writer.copy(key, tensor)
        result = writer.finish().result()
        # The scales of their inputs are a block's, and no guess.
        return replace(result, modules=[replace(m, unobserved=None) for m in result.modules])

    def _kept(self, matrix: FusedMatrix, weight: Tensor) -> list[Solution]:
        """The source's own codes for each piece, or for none."""
        settings = matrix.settings
        if matrix.expert is None:
            pairs = zip(matrix.keys, matrix.pieces, strict=True)
            found = [self._codes.matrix(key, settings, weight[piece.rows]) for key, piece in pairs]
        else:
            whole = self._codes.matrix(matrix.keys[0], settings, weight, matrix.expert)
            found = [whole and whole.rows(piece.rows) for piece in matrix.pieces]
        parts = [each for each in found if each is not None]
        if len(parts) < len(found) or not settings.grid or not is_servable(parts, settings.grid):
            return []
        return list(map(Solution.from_source, parts))

    def _read(self, matrix: FusedMatrix) -> Tensor:
        checkpoint = self._model.layout.checkpoint
        device = self._context.device
        if (at := matrix.expert) is None:
            return torch.cat([checkpoint.read(key).to(device) for key in matrix.keys])
        (weight,) = checkpoint.read(matrix.keys[0], range(at, at + 1)).to(device)
        return weight.T.contiguous() if matrix.transposed else weight
