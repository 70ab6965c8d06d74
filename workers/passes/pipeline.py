"""The pipeline schedule on one worker: observe a block, pass its outputs on, then solve it."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from workers.compress.correction import Correction
from workers.compress.ranges import Needs
from workers.compress.solver import solve, solve_plainly
from workers.model.replay import Carry
from workers.model.targets import BlockPlan
from workers.passes.cache_scales import CacheScales
from workers.passes.expert_inputs import ExpertInputs
from workers.passes.expert_solver import ExpertSolver
from workers.passes.matrices import Matrices
from workers.passes.observer import Observer
from workers.passes.results import (
    BlockResult,
    BlockWriter,
    Task,
    require_finite_activations,
    require_finite_weight,
)
from workers.passes.ring import Ring
from workers.passes.smoothing import Smoother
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
        return self._saver.save(block, ((n, spill.frozen(key).thaw()) for n, key in keys.items()))

    def visit(
        self, block: BlockPlan, upcoming: int | None, last: bool, wanted: bool
    ) -> BlockResult:
        """Run a block on every micro-batch, and solve it if it is `wanted`, not yet committed."""
        worker, model = self._worker, self._model
        matrices = Matrices(model, block, self._task.solver)
        names = [projection.name for projection in block.projections]
        needs = matrices.needs(names) | (block.smoothing.needs if block.smoothing else Needs())
        watched = [*names, *(fold.watched for fold in block.folds)] if wanted else []
        modules = {name: model.module.get_submodule(name) for name in watched}
        rounding = matrices.coarse_rounding() if self._task.correction else None
        observer = Observer(modules, worker.timeline, needs=needs, rounding=rounding)
        caches = CacheScales(model.module, block.caches if wanted else ())
        experts = [
            ExpertInputs(worker, bank, matrices.expert_needs(bank.spec.name))
            for bank in model.banks[block.index]
            if wanted and bank.spec in block.experts
        ]
        with ExitStack() as stack:
            with self._phase("load"):
                module = stack.enter_context(model.onloaded(block.index, upcoming))
                for name, parameter in module.named_parameters(block.name):
                    require_finite_weight(parameter, model.layout.key_of(name) or name)
            with self._phase("forward"):
                final = self._observe(block, module, observer, caches, experts, last)
            if not wanted:
                return BlockResult(block.index)
            writer = BlockWriter(self._task, block, worker)
            with self._phase("solve"):
                caches.settle()
                if block.folds and final is not None:
                    self._smooth(block, matrices.smoother, observer, final)
                for sharing, hessian in observer.groups():
                    self._solve(sharing, hessian, matrices, observer, writer)
                for inputs in experts:
                    name = inputs.bank.spec.name
                    settings, columns = matrices.settings(name), matrices.smoother.columns.get(name)
                    ExpertSolver(
                        self._task, inputs, writer, False, settings, columns, matrices.inside(name)
                    ).solve()
                    inputs.discard()
        writer.copy_rest(model.checkpoint, matrices.smoother.tensors() | caches.scales)
        return writer.finish()

    def finish(self) -> None:
        self._ring.close()

    def _observe(
        self,
        block: BlockPlan,
        module: nn.Module,
        observer: Observer,
        caches: CacheScales,
        experts: list[ExpertInputs],
        last: bool,
    ) -> Carry | None:
        """Returns the last micro-batch, as it came."""
        replay, carry = self._model.replay, None
        stop_early = last and not experts and not block.caches
        with self._model.trunk() as call_for:
            for number, carry in self._ring.arrivals(_STREAM, block.index, self._batches):
                call, mask = call_for(carry), carry.padding_mask
                with ExitStack() as stack:
                    for inputs in experts:
                        stack.enter_context(inputs.recording(mask))
                    stack.enter_context(caches.watching(mask))
                    stack.enter_context(observer.watching(mask, stop_early))
                    output = module(*call.args, **call.kwargs)
                    if not last:
                        self._ring.pass_on(_STREAM, number, replay.advance(carry, call, output))
        return carry

    def _smooth(
        self, block: BlockPlan, smoother: Smoother, observer: Observer, carry: Carry
    ) -> None:
        factors = {}
        for at, fold in enumerate(block.folds):
            if (ranges := observer.ranges_of(fold.watched)) is not None:
                require_finite_activations(ranges.squares, fold.watched, self._task.model.dtype)
                factors[at] = smoother.choose(
                    fold, ranges, partial(observer.hessian_of, fold.watched)
                )
        with self._model.trunk() as call_for:
            smoother.use(smoother.checked(factors, partial(call_for, carry)))

    def _solve(
        self,
        names: list[str],
        shared: Tensor | None,
        matrices: Matrices,
        observer: Observer,
        writer: BlockWriter,
    ) -> None:
        """Projections that had one input, whose Hessian is `shared`, or that had none."""
        task, tokens, groups = self._task, observer.tokens[names[0]], matrices.alike(names)
        for group in groups if tokens else [[each] for alike in groups for each in alike]:
            name, hessian = group[0].name, shared
            columns, ranges = matrices.smoother.columns.get(name), observer.ranges_of(name)
            if ranges is not None:
                require_finite_activations(ranges.squares, name, task.model.dtype)
            stack = matrices.stack(group, ranges and ranges.divided(columns))
            settings, dtype, given = stack.settings, stack.dtype, stack.given
            if hessian is None or not settings.needs.hessian:
                solution = solve_plainly(stack.weight, settings, dtype, given)
            else:
                require_finite_activations(hessian, name, task.model.dtype)
                if columns is not None:
                    hessian = hessian / columns / columns[:, None]
                elif len(groups) > 1:  # the solver changes it
                    hessian = hessian.clone()
                weight, hessian = stack.weight[None], hessian[None]
                gradient = observer.gradient_of(name, weight)
                correction = Correction([tokens], gradient) if task.correction else None
                (solution,) = solve(weight, hessian, settings, dtype, correction, given)
            for each, own, source in stack.split(solution):
                seen = observer.tokens[each.name]
                writer.add(each.stem, own, seen, None, settings, stack.rounding, source)
