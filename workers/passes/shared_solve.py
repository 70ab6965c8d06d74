"""Summing a stage's statistics on the workers that solve it, and giving all of them the result."""

from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from workers.compress.correction import Correction, Drift
from workers.compress.grid import Grid, Quantized
from workers.compress.hessian import Hessian
from workers.compress.packing import pack, unpack
from workers.compress.solver import Given, Solution, SolverSettings, solve, solve_plainly
from workers.passes.results import Task, require_finite_activations
from workers.worker import Worker

# Each solver factors the Hessian for itself, so a share of fewer rows would not repay that.
_MIN_ROWS = 192


class SharedSolver:
    """Every worker calls `solve` with the same shapes, so all agree on who does what."""

    def __init__(self, worker: Worker, task: Task) -> None:
        self._worker, self._task = worker, task
        self._load = [0] * worker.size

    def solve(
        self,
        name: str,
        weight: Tensor,
        dtype: torch.dtype,
        hessian: Hessian | None,
        drift: Drift | None,
        settings: SolverSettings | None = None,
        given: Given | None = None,
        counted: int = 0,
    ) -> tuple[Solution, int]:
        """The solution from all workers' statistics, and how many tokens those hold.

        Settings that need no Hessian are given none, but the tokens that this worker `counted`.
        """
        worker, settings, given = self._worker, settings or self._task.solver, given or Given()
        channel, shares, grid = worker.channel, self._shares(*weight.shape), settings.grid
        with worker.timeline.phase("wait"):
            # Shared scales are taken from one worker, as devices may break a near tie differently.
            own = (counted if hessian is None else hessian.tokens, given.spanning_BGm)
            counts = channel.share(own, list(range(worker.size)), worker.device)
        tokens, given = sum(n for n, _ in counts), replace(given, spanning_BGm=counts[0][1])
        with worker.timeline.phase("send"):
            if hessian is not None:
                channel.reduce(hessian.packed, list(shares))
            if drift is not None and drift.by_outputs:
                for rank, rows in shares.items():
                    channel.reduce(drift.total[rows], [rank])
            elif drift is not None:
                channel.reduce(drift.total, list(shares))
        mine = None
        if (share := shares.get(worker.rank)) is not None:
            with worker.timeline.phase("solve"):
                part = (weight[share], settings, dtype, given.part(rows=share))
                if hessian is None or not tokens:
                    mine = solve_plainly(*part)
                else:
                    mine = self._solve_rows(name, *part, hessian, tokens, drift, share)
        if worker.size == 1 and mine is not None:
            return mine, tokens
        with worker.timeline.phase("send"):
            sent = mine and (_packed(mine.quantized, grid), {**vars(mine), "quantized": None})
            parts = [
                mine
                if mine is not None and rank == worker.rank
                else Solution(**{**rest, "quantized": _unpacked(stored, grid)})
                for rank, (stored, rest) in zip(
                    shares, channel.share(sent, list(shares), worker.device), strict=True
                )
            ]
        return Solution.stack_rows(parts), tokens

    def _shares(self, rows: int, columns: int) -> dict[int, slice]:
        """Rows by rank, given to the workers that have solved least so far."""
        count = max(1, min(len(self._load), rows // _MIN_ROWS))
        ranks = sorted(sorted(range(len(self._load)), key=self._load.__getitem__)[:count])
        bounds = [rows * at // count for at in range(count + 1)]
        for rank in ranks:
            self._load[rank] += columns * columns * (columns // 3 + rows // count)
        return {rank: slice(*pair) for rank, pair in zip(ranks, pairwise(bounds), strict=True)}

    def _solve_rows(
        self,
        name: str,
        weight: Tensor,
        settings: SolverSettings,
        dtype: torch.dtype,
        given: Given,
        hessian: Hessian,
        tokens: int,
        drift: Drift | None,
        rows: slice,
    ) -> Solution:
        task = self._task
        matrix, gradient = hessian.matrix(), None
        require_finite_activations(matrix, name, task.model.dtype)
        if drift is not None:
            gradient = drift.gradient(weight, matrix, rows)[None]
            require_finite_activations(gradient, name, task.model.dtype)
        correction = Correction([tokens], gradient) if task.correction else None
        return solve(weight[None], matrix[None], settings, dtype, correction, given)[0]


def _packed(quantized: Quantized, grid: Grid | None) -> Quantized | dict[str, Tensor]:
    """Integer codes travel packed. The other formats cannot hold just some of a matrix's rows."""
    fits = grid is not None and grid.kind == "int" and not grid.spans_rows
    return pack(quantized, grid) if grid is not None and fits else quantized


def _unpacked(sent: Quantized | dict[str, Tensor], grid: Grid | None) -> Quantized:
    if isinstance(sent, Quantized):
        return sent
    assert grid is not None
    return unpack(sent, grid)
