"""From statistics to solutions, on one worker or with a matrix's rows shared among a group."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from workers.comm.group import Group
from workers.compress.hessian import PANEL, Cholesky, from_stored
from workers.compress.problem import MasksAndScales, Solution, SolverSettings
from workers.compress.rounding import solve_plainly
from workers.compress.solver import Correction, OutputTile, solve
from workers.context import WorkerContext
from workers.errors import GuidanceLost
from workers.io.saved_state import Stored, StoredTile, read_range
from workers.model.replay import Masks, for_rows, is_by_token
from workers.protocol import Task
from workers.steps.finite import require_finite_activations
from workers.steps.matrices import ProjectionStack
from workers.steps.statistics import Statistics

# Each solver needs the whole Hessian and its factor, which is not worth it for fewer rows.
MIN_ROWS = 192


class Guide:
    """Reads what the sweep saved for a block: token weights and output factors, if any."""

    def __init__(self, context: WorkerContext, task: Task, index: int) -> None:
        self._context = context
        self._folder = task.guidance_folder
        self._guidance = task.guidance.get(index)
        self._weights: dict[Stored, Tensor] = {}

    def weighting_of(self, name: str) -> Stored | None:
        """Return where a module's token weights are stored, which two modules may share."""
        return self._guidance.token_weights.get(name) if self._guidance else None

    def by_token(self, name: str, masks: Masks) -> Tensor | None:
        """Return what each token's input to a module is multiplied by, as `[batch, tokens]`."""
        if (stored := self.weighting_of(name)) is None or masks.places is None:
            return None
        if stored not in self._weights:
            self._weights[stored] = self._read(stored)
        return self._weights[stored][masks.places]

    def by_row(self, name: str, x: Tensor, masks: Masks) -> Tensor | None:
        """Return the token weights as a column, for the rows of `x` that count."""
        weights = self.by_token(name, masks)
        if weights is None or not is_by_token(x, *weights.shape):
            return None
        return for_rows(weights, x, masks.counted)

    def for_experts(self, name: str, x: Tensor, masks: Masks) -> Tensor | None:
        """Return a weight for every row of `x`. Experts that are not `routed` get all tokens."""
        weights = self.by_token(name, masks)
        return None if weights is None else weights.flatten().repeat(len(x) // weights.numel())

    def tiles_of(self, names: Iterable[str]) -> list[StoredTile] | None:
        """List the tiles of modules' stacked rows: empty if one lacks them, None if unguided."""
        if self._guidance is None:
            return None
        found = [self._guidance.tiles.get(name, []) for name in names]
        return [tile for tiles in found for tile in tiles] if all(found) else []

    def load(self, tile: StoredTile) -> OutputTile:
        return OutputTile(from_stored(self._read(tile.triangle), tile.rows), tile.tokens)

    def _read(self, stored: Stored) -> Tensor:
        assert self._guidance is not None
        context = self._context
        with context.timeline.phase("load"):
            path = self._folder / self._guidance.file
            data = read_range(context.uploader.store, path, stored, GuidanceLost)
            context.moved["from_disk"] += stored.nbytes
            context.moved["to_device"] += stored.nbytes * (context.device.type != "cpu")
            return torch.frombuffer(data, dtype=torch.float32).to(context.device)


class GroupSolver:
    """Splits each matrix's rows among a group of workers, and gathers what they have solved.

    Every rank calls `solve` with the same shapes, so all agree on who solves which rows.
    """

    def __init__(self, group: Group, task: Task, guide: Guide) -> None:
        self._group = group
        self._guide = guide
        self._task = task
        self._load = [0] * group.size

    def solve(self, stack: ProjectionStack, statistics: Statistics) -> Solution:
        """Return the whole solution on every rank. The statistics' ranges have been gathered."""
        group = self._group
        names = [each.name for each in stack.projections]
        tiles = self._guide.tiles_of(names) if stack.settings.is_gptq else None
        edges = list(accumulate((tile.rows for tile in tiles or ()), initial=0))
        solvers = self._deal_rows(len(stack.weight), stack.weight.shape[1], edges)
        # Shared scales are taken from one worker, as devices may break a near tie differently.
        fixed = replace(stack.fixed, shared_BGm=group.from_first(stack.fixed.shared_BGm))
        if stack.settings.needs.hessian:
            statistics.reduce(group, solvers)
        mine = None
        if (rows := solvers.get(group.rank)) is not None:
            placed = zip(edges, tiles or (), strict=False)
            own = [self._guide.load(tile) for at, tile in placed if rows.start <= at < rows.stop]
            (mine,) = solve_matrices(
                self._task,
                stack.projections[0].name,
                stack.weight[None, rows],
                [statistics],
                stack.settings,
                stack.dtype,
                fixed.part(rows=rows),
                rows,
                self._cholesky(*stack.weight.shape) if len(solvers) == group.size else None,
                None if tiles is None else own,
            )
            if group.size == 1:
                return mine
        return self._gather(mine, solvers, stack.settings)

    def _gather(
        self, mine: Solution | None, solvers: dict[int, slice], settings: SolverSettings
    ) -> Solution:
        """All-gather the rows that each worker has solved, packed if their grid allows it."""
        grid = settings.grid if settings.grid and settings.grid.travels_packed else None
        sent: tuple[Any, dict[str, Any]] | None = None
        if mine is not None:
            rest = {name: value for name, value in vars(mine).items() if name != "quantized"}
            sent = (grid.pack(mine.quantized) if grid else mine.quantized, rest)
        parts = filter(None, self._group.gather_rows(sent, solvers))
        return Solution.stack_rows(
            [Solution(grid.unpack(codes) if grid else codes, **rest) for codes, rest in parts]
        )

    def _cholesky(self, rows: int, columns: int) -> Cholesky | None:
        """Share the factorization on one node only: a GPU is faster than a network would be."""
        group = self._group
        if is_factored_by_panels(rows, columns, group.size) and group.has_fast_interconnect:
            return Cholesky(group.rank, group.size, group.broadcast)
        return None

    def _deal_rows(self, rows: int, columns: int, edges: list[int]) -> dict[int, slice]:
        """Deal out the rows, by rank, to the workers that have solved least so far.

        If there are tiles, they begin and end at `edges`, and none is split.
        """
        count = max(1, min(len(self._load), rows // MIN_ROWS))
        bounds = [rows * at // count for at in range(count + 1)]
        if len(edges) > 1:
            bounds = sorted({min(edges, key=lambda edge: abs(edge - at)) for at in bounds})
            count = len(bounds) - 1
        ranks = self._group.least_loaded(self._load, count)
        for rank in ranks:
            self._load[rank] += columns * columns * (columns // 3 + rows // count)
        return {rank: slice(*pair) for rank, pair in zip(ranks, pairwise(bounds), strict=True)}


def solve_matrices(
    task: Task,
    name: str,
    weights_Bmn: Tensor,
    statistics: list[Statistics],
    settings: SolverSettings,
    dtype: torch.dtype,
    fixed: MasksAndScales,
    rows: slice = slice(None),
    cholesky: Cholesky | None = None,
    tiles: list[OutputTile] | None = None,
) -> list[Solution]:
    """Solve these `rows` of matrices of one shape, each on its own statistics."""
    if settings.needs.hessian and all(each.has_hessian for each in statistics):
        hessians_Bnn = _stacked([each.matrix() for each in statistics])
        require_finite_activations(hessians_Bnn, name, task.model.dtype)
        correction = None
        if task.correction:
            gradient_Bmn = None
            if any(each.drift for each in statistics):
                per_matrix = zip(statistics, weights_Bmn, hessians_Bnn, strict=True)
                gradient_Bmn = _stacked([s.gradient(w, h, rows).T for s, w, h in per_matrix]).mT
                require_finite_activations(gradient_Bmn.mT, name, task.model.dtype)
            tokens = [each.tokens + each.borrowed_tokens for each in statistics]
            correction = Correction(tokens, gradient_Bmn)
        solutions = solve(
            weights_Bmn, hessians_Bnn, settings, dtype, correction, fixed, cholesky, tiles
        )
    else:
        solutions = [
            solve_plainly(weight, settings, dtype, fixed.part(slice(at, at + 1)))
            for at, weight in enumerate(weights_Bmn)
        ]
    return [replace(each, from_dense=fixed.keep_Bmn is None) for each in solutions]


def is_factored_by_panels(rows: int, columns: int, workers: int) -> bool:
    """Whether a group can share the factorization: all of it solves, and there are a few panels."""
    return 1 < workers <= rows // MIN_ROWS and columns > 2 * PANEL


def _stacked(tensors: list[Tensor]) -> Tensor:
    """Stack tensors, but do not copy a single one, as a Hessian may be gigabytes."""
    return tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)
