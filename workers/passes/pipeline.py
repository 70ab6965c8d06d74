"""The pipeline schedule on one worker: observe a block, pass its outputs on, then solve it."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from workers.compress.correction import Correction
from workers.compress.solver import round_to_nearest, solve
from workers.model.targets import BlockPlan, Projection
from workers.passes.expert_inputs import ExpertInputs
from workers.passes.expert_solver import ExpertSolver
from workers.passes.observer import Observer
from workers.passes.results import (
    BlockResult,
    BlockWriter,
    Task,
    require_finite_activations,
    require_finite_weight,
)
from workers.passes.ring import Ring
from workers.passes.snapshots import Pace, Saved, Saver, load
from workers.worker import Worker

_STREAM = "calibration"


class PipelinePass:
    """Also rounds plainly, which is this schedule with no micro-batches."""

    def __init__(self, worker: Worker, task: Task, batches: int) -> None:
        self._worker, self._task, self._batches = worker, task, batches
        self._model = worker.load(task.model)
        self._ring = Ring(worker)
        self._phase = worker.timeline.phase

    def feed(self, number: int, inputs: dict[str, Any]) -> None:
        self._ring.feed(_STREAM, number, self._task.model.behaviour.carry(inputs))

    def restore(self, block: int, number: int, folder: Path, saved: Saved) -> None:
        self._worker.spill.put((_STREAM, block, number), load(self._worker, folder, saved))

    def pace(self, pace: Pace) -> None:
        self._saver = Saver(self._worker, pace)

    def save(self, block: int, always: bool) -> dict[int, Saved] | None:
        """Save a block's inputs, if that is due."""
        if not always and not self._saver.is_due:
            return None
        spill = self._worker.spill
        keys = {number: (_STREAM, block, number) for number in range(self._batches)}
        with self._phase("wait"):
            for key in keys.values():
                spill.wait_for(key)
        return self._saver.save(block, ((n, spill.frozen(key)) for n, key in keys.items()))

    def visit(
        self, block: BlockPlan, upcoming: int | None, last: bool, wanted: bool
    ) -> BlockResult:
        """Run a block on every micro-batch, and solve it if it is `wanted`, not yet committed."""
        worker, model = self._worker, self._model
        projections = {p.name: p for p in block.projections} if wanted else {}
        modules = {name: model.module.get_submodule(name) for name in projections}
        observer = Observer(modules, worker.timeline)
        experts = [
            ExpertInputs(worker, bank)
            for bank in model.banks[block.index]
            if wanted and bank.spec in block.experts
        ]
        with ExitStack() as stack:
            with self._phase("load"):
                module = stack.enter_context(model.onloaded(block.index, upcoming))
                for name, parameter in module.named_parameters(block.name):
                    require_finite_weight(parameter, model.layout.key_of(name) or name)
            with self._phase("forward"):
                self._observe(block, module, observer, experts, last)
            if not wanted:
                return BlockResult(block.index)
            writer = BlockWriter(self._task, block, worker)
            with self._phase("solve"):
                for names, hessian in observer.groups():
                    group = [projections[name] for name in names]
                    self._solve(group, hessian, observer, writer)
                for inputs in experts:
                    ExpertSolver(self._task, inputs, writer).solve()
                    inputs.discard()
        for key in block.copied:
            writer.copy(key, model.checkpoint.read(key))
        return writer.finish()

    def finish(self) -> None:
        self._ring.close()

    def _observe(
        self,
        block: BlockPlan,
        module: nn.Module,
        observer: Observer,
        experts: list[ExpertInputs],
        last: bool,
    ) -> None:
        replay = self._model.replay
        with self._model.trunk() as call_for:
            for number, carry in self._ring.arrivals(_STREAM, block.index, self._batches):
                call, mask = call_for(carry), carry.padding_mask
                with ExitStack() as stack:
                    for inputs in experts:
                        stack.enter_context(inputs.recording(mask))
                    stack.enter_context(observer.watching(mask, stop_early=last and not experts))
                    output = module(*call.args, **call.kwargs)
                    if not last:
                        self._ring.pass_on(_STREAM, number, replay.advance(carry, call, output))

    def _solve(
        self,
        group: list[Projection],
        hessian: Tensor | None,
        observer: Observer,
        writer: BlockWriter,
    ) -> None:
        task = self._task
        weights = [self._model.exact_weight(projection) for projection in group]
        if hessian is None:
            for projection, weight in zip(group, weights, strict=True):
                solution = round_to_nearest(weight, task.solver.grid, projection.dtype)
                writer.add(projection.stem, solution, 0)
            return
        require_finite_activations(hessian, group[0].name, task.model.dtype)
        correction = Correction([observer.tokens[group[0].name]]) if task.correction else None
        stacked = torch.cat(weights)[None]
        (solution,) = solve(stacked, hessian[None], task.solver, group[0].dtype, correction)
        start = 0
        for projection in group:
            rows = slice(start, start := start + projection.shape[0])
            writer.add(projection.stem, solution.rows(rows), observer.tokens[projection.name])
