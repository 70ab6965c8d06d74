"""Solving experts in batches, from the layer's kept inputs and routing."""

import logging

import torch
from torch import Tensor

from workers.compress.correction import Correction
from workers.compress.expert_sums import BORROWED_PER_COLUMN, ExpertSums
from workers.compress.hessian import Hessian
from workers.compress.inputs import Rounding
from workers.compress.ranges import Needs, Ranges
from workers.compress.smoothing import SmoothingSettings, smoothing_factors
from workers.compress.solver import Solution, SolverSettings, solve, solve_plainly
from workers.compress.whole import batched, decide
from workers.model.expert_batch import ExpertBatch
from workers.passes.expert_inputs import ExpertInputs
from workers.passes.results import (
    BlockWriter,
    Task,
    require_finite_activations,
    require_finite_weight,
)

_THIN_PER_COLUMN = 1
_log = logging.getLogger("shardline.worker")


class ExpertSolver:
    """`in_order` gathers the down projection's statistics after the one before it is rounded.

    `columns` are the factors by which the experts' input is smoothed. Under `in_order` the kept
    inputs have already been divided by them. `inside` smooths each expert's inner channels too.
    """

    def __init__(
        self,
        task: Task,
        inputs: ExpertInputs,
        writer: BlockWriter,
        in_order: bool = False,
        settings: SolverSettings | None = None,
        columns: Tensor | None = None,
        inside: SmoothingSettings | None = None,
    ) -> None:
        self._task, self._inputs, self._writer, self._in_order = task, inputs, writer, in_order
        self._bank, self._spec = inputs.bank, inputs.bank.spec
        self._device, self._phase = inputs.worker.device, inputs.worker.timeline.phase
        self._settings, self._columns, self._inside = settings or task.solver, columns, inside
        self._correct = in_order and task.correction and self._settings.needs.hessian
        self._divisor = None if in_order else columns  # of the kept inputs
        self._sample = _divided(inputs.sample, self._divisor)
        self._ranges = inputs.ranges and inputs.ranges.divided(self._divisor)
        pooled = inputs.pooled
        self._mean = pooled.matrix() / pooled.tokens if pooled.tokens else None
        if self._mean is not None and self._divisor is not None:
            self._mean /= torch.outer(self._divisor, self._divisor)
        self.roundings: dict[tuple[str, int], Rounding] = {}  # of inputs, by matrix and expert

    def solve(self) -> None:
        for batch in self._bank.batches():
            self.solve_batch(batch)

    def solve_batch(self, batch: ExpertBatch) -> tuple[Tensor, Tensor]:
        """Solve and write a batch. Under `in_order`, return its rounded matrices."""
        require_finite_weight(batch.up, f"{self._spec.name}.{self._spec.up}")
        require_finite_weight(batch.down, f"{self._spec.name}.down_proj")
        exact_up, exact_down = (batch.exact(leaf) for leaf in self._spec.leaves)
        seen = self._inputs.downs[batch.experts.start : batch.experts.stop]
        if self._columns is not None:
            exact_up = exact_up * self._columns
        if self._inside is not None and self._mean is not None:
            exact_up, exact_down = self._smoothed(self._inside, batch, exact_up, exact_down, seen)
            seen = []
        unrounded = up = exact_up.to(batch.up.dtype)
        ups, downs = self._sums(batch, self._spec.up), seen or self._sums(batch, "down_proj")
        self._gather(batch, unrounded, up, ups, None if self._in_order or seen else downs)
        borrowed = [(self._mean, self._ranges)] * len(ups)
        solutions = self._solve(batch, self._spec.up, exact_up, ups, borrowed)
        del ups
        if self._in_order:
            up = self._dense(solutions)
            self._gather(batch, unrounded, up, None, downs)
        borrowed = [self._inner(batch, at, up, sums) for at, sums in enumerate(downs)]
        solutions = self._solve(batch, "down_proj", exact_down, downs, borrowed)
        return up, self._dense(solutions) if self._in_order else batch.down

    def _sums(self, batch: ExpertBatch, leaf: str, correct: bool = True) -> list[ExpertSums]:
        needs = self._inputs.needs if leaf == "down_proj" else None  # the other is the layer's
        shape, correct = self._spec.shape(leaf), correct and self._correct
        return [ExpertSums(shape, self._device, correct, needs) for _ in batch.experts]

    def _smoothed(
        self,
        settings: SmoothingSettings,
        batch: ExpertBatch,
        up: Tensor,
        down: Tensor,
        seen: list[ExpertSums],
    ) -> tuple[Tensor, Tensor]:
        """Each expert's matrices, with size moved from its inner channels to the second."""
        computed = up.to(batch.up.dtype)
        downs = seen or self._sums(batch, "down_proj", correct=False)
        if not seen:
            self._gather(batch, None, computed, None, downs)
        up, down = up.to(torch.float32, copy=True), down.to(torch.float32, copy=True)
        channels = torch.arange(self._spec.width, device=self._device)
        for at, (expert, sums) in enumerate(zip(batch.experts, downs, strict=True)):
            mean, ranges = self._inner(batch, at, computed, sums)
            assert ranges is not None
            with self._phase("solve"):
                readers = [(down[at], self._settings.grid)]
                factors = smoothing_factors(
                    settings, readers, ranges, sums.with_borrowed(mean), channels
                )
                if self._bank.math.folds(expert, self._sample, computed[at], factors):
                    up[at, self._spec.value_rows] /= factors[:, None]
                    down[at] *= factors
                else:
                    name = f"{self._spec.name}.{expert}"
                    _log.warning(f"{name} is not smoothed, as that would change its output")
        return up, down

    def _gather(
        self,
        batch: ExpertBatch,
        unrounded: Tensor | None,
        up: Tensor,
        ups: list[ExpertSums] | None,
        downs: list[ExpertSums] | None,
    ) -> None:
        """With `unrounded`, the original model's inputs are gathered beside the others."""
        inner = self._bank.math.inner
        with self._phase("statistics"):
            for tokens in self._inputs:
                for expert, span in tokens.routing.spans(batch.experts):
                    rows, used = tokens.routing.rows[span], tokens.routing.weights[span].float()
                    at, x = expert - batch.experts.start, _divided(tokens.x[rows], self._divisor)
                    weights, original, drift = used, None, None
                    if (partners := tokens.partners) is not None and unrounded is not None:
                        original = _divided(partners.original_x[rows], self._columns)
                        if partners.importance is not None:
                            weights = used * partners.importance[rows]
                        if partners.drift is not None and downs is not None:
                            drift = partners.drift[rows] * used[:, None]
                    if ups is not None:
                        ups[at].add(x, weights, original)
                    if downs is not None:
                        if original is not None and unrounded is not None:
                            original = inner(expert, original, unrounded[at])
                        downs[at].add(inner(expert, x, up[at]), weights, original, drift)

    def _inner(
        self, batch: ExpertBatch, at: int, up: Tensor, sums: ExpertSums
    ) -> tuple[Tensor | None, Ranges | None]:
        """The mean Hessian that an expert borrows for its inner channels, and their ranges.

        Those channels are its own, so it borrows tokens there, not statistics.
        """
        sample = self._sample
        if not len(sample) or sums.hessian.tokens >= _THIN_PER_COLUMN * self._spec.width:
            return None, sums.ranges
        inner = self._bank.math.inner(batch.experts[at], sample, up[at])
        hessian = Hessian(self._spec.width, self._device)
        hessian.add(inner)
        ranges = (self._inputs.needs or Needs()).make_ranges(self._spec.width, self._device)
        if ranges is not None and sums.ranges is not None:
            ranges.add(inner)
            ranges += sums.ranges
        return hessian.matrix() / len(sample), ranges

    def _solve(
        self,
        batch: ExpertBatch,
        leaf: str,
        weights: Tensor,
        sums: list[ExpertSums],
        borrowed: list[tuple[Tensor | None, Ranges | None]],
    ) -> list[Solution]:
        layout, settings = self._bank.layout, self._settings
        with self._phase("solve"):
            solutions = self._solve_matrices(leaf, weights, sums, [mean for mean, _ in borrowed])
        for at, expert in enumerate(batch.experts):
            rounding = None
            if settings.inputs is not None:
                rounding = settings.inputs.observed(borrowed[at][1], layout.dtype)
                self.roundings[leaf, expert] = rounding
            tokens = sums[at].hessian.tokens
            self._writer.add_expert(
                layout, leaf, expert, solutions[at], tokens, settings, rounding, weights[at]
            )
        return solutions

    def _solve_matrices(
        self, leaf: str, weights: Tensor, sums: list[ExpertSums], borrowed: list[Tensor | None]
    ) -> list[Solution]:
        task, layout, settings = self._task, self._bank.layout, self._settings
        pieces = [piece.rows for piece in layout.pieces(leaf, 0)]
        hessians = None
        squares: Tensor | list[None] = [None] * len(weights)
        if self._mean is not None:
            pairs = zip(sums, borrowed, strict=True)
            hessians = torch.stack([each.with_borrowed(mean) for each, mean in pairs])
            require_finite_activations(hessians, f"{self._spec.name}.{leaf}", task.model.dtype)
            squares = hessians.diagonal(dim1=1, dim2=2).clone()
        givens = [
            decide(weight, pieces, settings, layout.dtype, each)
            for weight, each in zip(weights, squares, strict=True)
        ]
        if hessians is None or not settings.needs.hessian:
            plain = zip(weights, givens, strict=True)
            return [solve_plainly(weight, settings, layout.dtype, given) for weight, given in plain]
        counts = [s.hessian.tokens + BORROWED_PER_COLUMN * s.hessian.columns for s in sums]
        gradients = None
        if self._correct:
            gradients = torch.stack(list(map(ExpertSums.gradient, sums, weights, hessians)))
        correction = Correction(counts, gradients) if task.correction else None
        return solve(weights, hessians, settings, layout.dtype, correction, batched(givens))

    def _dense(self, solutions: list[Solution]) -> Tensor:
        return torch.stack([s.quantized.dense().to(self._task.model.dtype) for s in solutions])


def _divided(x: Tensor, by: Tensor | None) -> Tensor:
    return x if by is None else (x / by).to(x.dtype)
