"""Solving experts in batches, from the layer's kept inputs and routing."""

import torch
from torch import Tensor

from workers.compress.correction import Correction
from workers.compress.expert_sums import BORROWED_PER_COLUMN, ExpertSums
from workers.compress.hessian import Hessian
from workers.compress.solver import Solution, round_to_nearest, solve
from workers.model.expert_bank import ExpertBatch
from workers.passes.expert_inputs import ExpertInputs
from workers.passes.results import (
    BlockWriter,
    Task,
    require_finite_activations,
    require_finite_weight,
)

_THIN_PER_COLUMN = 1


class ExpertSolver:
    """`in_order` gathers the down projection's statistics after the one before it is rounded."""

    def __init__(
        self, task: Task, inputs: ExpertInputs, writer: BlockWriter, in_order: bool = False
    ) -> None:
        self._task, self._inputs, self._writer, self._in_order = task, inputs, writer, in_order
        self._bank, self._spec = inputs.bank, inputs.bank.spec
        self._device, self._phase = inputs.worker.device, inputs.worker.timeline.phase
        self._correct = in_order and task.correction
        pooled = inputs.pooled
        self._mean = pooled.matrix() / pooled.tokens if pooled.tokens else None

    def solve(self) -> None:
        for batch in self._bank.batches():
            self.solve_batch(batch)

    def solve_batch(self, batch: ExpertBatch) -> tuple[Tensor, Tensor]:
        """Solve and write a batch. Under `in_order`, return its rounded matrices."""
        require_finite_weight(batch.up, f"{self._spec.name}.{self._spec.up}")
        require_finite_weight(batch.down, f"{self._spec.name}.down_proj")
        ups, downs = (
            [ExpertSums(self._spec.shape(leaf), self._device, self._correct) for _ in batch.experts]
            for leaf in self._spec.leaves
        )
        up: Tensor = batch.up
        seen = self._inputs.downs[batch.experts.start : batch.experts.stop]
        self._gather(batch, up, ups, None if self._in_order or seen else downs)
        downs = seen or downs
        solutions = self._solve(batch, self._spec.up, ups, [self._mean] * len(ups))
        del ups
        if self._in_order:
            up = self._dense(solutions)
            self._gather(batch, up, None, downs)
        borrowed = [self._inner_mean(batch, at, up, sums) for at, sums in enumerate(downs)]
        solutions = self._solve(batch, "down_proj", downs, borrowed)
        return up, self._dense(solutions) if self._in_order else batch.down

    def _gather(
        self,
        batch: ExpertBatch,
        up: Tensor,
        ups: list[ExpertSums] | None,
        downs: list[ExpertSums] | None,
    ) -> None:
        inner = self._bank.math.inner
        with self._phase("statistics"):
            for tokens in self._inputs:
                for expert, span in tokens.routing.spans(batch.experts):
                    rows, used = tokens.routing.rows[span], tokens.routing.weights[span].float()
                    at, x = expert - batch.experts.start, tokens.x[rows]
                    weights, original, drift = used, None, None
                    if (partners := tokens.partners) is not None:
                        original = partners.original_x[rows]
                        if partners.importance is not None:
                            weights = used * partners.importance[rows]
                        if partners.drift is not None and downs is not None:
                            drift = partners.drift[rows] * used[:, None]
                    if ups is not None:
                        ups[at].add(x, weights, original)
                    if downs is not None:
                        if original is not None:
                            original = inner(expert, original, batch.up[at])
                        downs[at].add(inner(expert, x, up[at]), weights, original, drift)

    def _inner_mean(
        self, batch: ExpertBatch, at: int, up: Tensor, sums: ExpertSums
    ) -> Tensor | None:
        """An expert's inner columns are its own, so it borrows tokens there, not a Hessian."""
        sample = self._inputs.sample
        if not len(sample) or sums.hessian.tokens >= _THIN_PER_COLUMN * self._spec.width:
            return None
        hessian = Hessian(self._spec.width, self._device)
        hessian.add(self._bank.math.inner(batch.experts[at], sample, up[at]))
        return hessian.matrix() / len(sample)

    def _solve(
        self, batch: ExpertBatch, leaf: str, sums: list[ExpertSums], borrowed: list[Tensor | None]
    ) -> list[Solution]:
        with self._phase("solve"):
            return self._solve_matrices(batch, leaf, sums, borrowed)

    def _solve_matrices(
        self, batch: ExpertBatch, leaf: str, sums: list[ExpertSums], borrowed: list[Tensor | None]
    ) -> list[Solution]:
        task, layout = self._task, self._bank.layout
        weights = batch.exact(leaf)
        if self._mean is None:
            solutions = [round_to_nearest(w, task.solver.grid, layout.dtype) for w in weights]
        else:
            hessians = torch.stack(
                [s.with_borrowed(b) for s, b in zip(sums, borrowed, strict=True)]
            )
            require_finite_activations(hessians, f"{self._spec.name}.{leaf}", task.model.dtype)
            counts = [s.hessian.tokens + BORROWED_PER_COLUMN * s.hessian.columns for s in sums]
            gradients = None
            if self._correct:
                gradients = torch.stack(list(map(ExpertSums.gradient, sums, weights, hessians)))
            correction = Correction(counts, gradients) if task.correction else None
            solutions = solve(weights, hessians, task.solver, layout.dtype, correction)
        for expert, solution, each in zip(batch.experts, solutions, sums, strict=True):
            self._writer.add_expert(layout, leaf, expert, solution, each.hessian.tokens)
        return solutions

    def _dense(self, solutions: list[Solution]) -> Tensor:
        return torch.stack([s.quantized.dense().to(self._task.model.dtype) for s in solutions])
