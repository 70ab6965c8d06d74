"""One block under `sequential`: its stages in order, each solved on what the ones before give."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from workers.checkpoint.shards import Shard
from workers.compress.correction import Drift
from workers.compress.hessian import Hessian
from workers.compress.inputs import Rounding
from workers.compress.products import weighted
from workers.compress.ranges import Ranges
from workers.model.local import LocalModel
from workers.model.targets import BlockPlan, Projection
from workers.model.tokens import real_tokens
from workers.passes.cache_scales import CacheScales
from workers.passes.committed import Committed
from workers.passes.expert_exchange import ExpertExchange
from workers.passes.expert_solver import ExpertSolver
from workers.passes.matrices import Matrices
from workers.passes.observer import Observer
from workers.passes.preview import merged, preview
from workers.passes.results import BlockResult, BlockWriter, Task, require_finite_activations
from workers.passes.shared_solve import SharedSolver
from workers.passes.stages import Stage, first_tensor
from workers.passes.streams import Streams, Work
from workers.worker import Worker


class Visit:
    """With the block's committed `shards`, it only gives the compressed stream their values."""

    def __init__(
        self,
        worker: Worker,
        task: Task,
        model: LocalModel,
        block: BlockPlan,
        streams: Streams,
        rounds: int,
        shards: list[Shard] | None,
    ) -> None:
        self._worker, self._task, self._model = worker, task, model
        self._block, self._streams, self._rounds = block, streams, rounds
        # A new one for each block, so that who solves what does not depend on where a run began.
        self._solver = SharedSolver(worker, task)
        self._matrices = Matrices(model, block, task.solver)
        self._smoother, self._caches = (
            self._matrices.smoother,
            CacheScales(model.module, block.caches),
        )
        self._owns = block.index % worker.size == worker.rank
        self._writer = BlockWriter(
            task, block, worker, "" if self._owns else f"-worker{worker.rank}"
        )
        self._committed = None
        if shards is not None:
            self._committed = Committed(task.folder, shards, task.solver.grid, worker.outbox.files)

    def run(self, stages: list[Stage]) -> None:
        self._begin()
        for stage in stages:
            if stage.kind == "experts":
                self._experts(stage)
            elif stage.kind == "irregular":
                self._irregular(stage)
            else:
                for group in self._matrices.alike(stage.names):
                    self._projections(replace(stage, names=tuple(p.name for p in group)), group)

    def finish(self) -> BlockResult:
        if self._owns and self._committed is None:
            changed = self._smoother.tensors() | self._caches.scales
            self._writer.copy_rest(self._model.checkpoint, changed)
        return self._writer.finish()

    def _begin(self) -> None:
        """From here on the compressed stream is smoothed, and its keys and values are rounded."""
        block, model, smoother = self._block, self._model, self._smoother
        if self._committed is not None:
            read = self._committed.tensor
            names = smoother.copied_names(list(block.folds))
            changed = {name: read(str(model.layout.key_of(name))) for name in names}
            self._caches.restore(read)
        else:
            if block.folds or block.caches:
                preview(self._worker, model, block, self._streams, smoother, self._caches)
            changed = smoother.parameters()
        for name, value in changed.items():
            self._streams.set_parameter(name, value)
        if block.caches:
            self._streams.contexts.append(self._caches.rounding)

    def _irregular(self, stage: Stage) -> None:
        """These cannot be paired token by token with the original, so they are not corrected."""
        modules = {name: self._model.module.get_submodule(name) for name in stage.names}
        needs, device = self._matrices.needs(stage.names), self._worker.device
        observer = Observer(modules, self._worker.timeline, share=False, needs=needs)
        for number in self._streams.numbers if self._committed is None else ():
            with self._streams.opened(number) as work, observer.watching(work.mask):
                self._streams.run_compressed(work)
        for name in stage.names:
            (group,), own = self._matrices.alike([name]), self._matrices.settings(name).needs
            columns, hessian = group[0].shape[1], observer.hessians.pop(name, None)
            hessian = (hessian or Hessian(columns, device)) if own.hessian else None
            ranges = observer.ranges.pop(name, None) or needs.make_ranges(columns, device)
            self._settle(group, hessian, None, ranges, observer.tokens[name])

    def _projections(self, stage: Stage, group: list[Projection]) -> None:
        rows, columns = sum(p.shape[0] for p in group), group[0].shape[1]
        device, settings = self._worker.device, self._matrices.settings(group[0].name)
        hessian = Hessian(columns, device) if settings.needs.hessian else None
        ranges, tokens = settings.needs.make_ranges(columns, device), 0
        by_outputs = stage.shortcut is not None or rows < columns // 2
        corrects = self._task.correction and hessian is not None
        drift = Drift(rows, columns, by_outputs, device) if corrects else None
        # The move then also makes up for the rounding of the input, where that needs no observer.
        dynamic = corrects and settings.inputs is not None and settings.inputs.dynamic
        rounding = Rounding(settings.inputs) if dynamic and settings.inputs else None
        for number in self._streams.numbers:
            with self._streams.opened(number) as work:
                calls = self._streams.arguments(work, stage)
                inputs = {stream: first_tensor(tuple(call)) for stream, call in calls.items()}
                x, partner = inputs.get("compressed"), inputs.get("original")
                if partner is not None:
                    partner = self._partner(work, stage, partner, by_outputs)
                if x is None:  # the block skips this stage on some inputs
                    continue
                if stage.shortcut is not None:
                    work.pending = (stage, x)
                if self._committed is not None:
                    continue
                with self._worker.timeline.phase("statistics"):
                    tokens += x.numel() // columns if work.mask is None else int(work.mask.sum())
                    if ranges is not None:
                        ranges.add(real_tokens(x, work.mask))
                    if hessian is not None:
                        seen = x if rounding is None else rounding(x)
                        _count(work, stage, hessian, drift, seen, partner)
        self._settle(group, hessian, drift, ranges, tokens)

    def _experts(self, stage: Stage) -> None:
        block, committed = self._block, self._committed
        (bank,) = (b for b in self._model.banks[block.index] if b.spec.name in stage.names)
        name, compressed = bank.spec.name, bank.spec in block.experts
        settings, inside = self._matrices.settings(name), self._matrices.inside(name)
        needs = self._matrices.expert_needs(name)
        exchange = ExpertExchange(self._worker, bank, stage, self._streams, self._rounds, needs)
        exchange.send_tokens(calibrating=compressed and committed is None)
        if not compressed:
            exchange.run(lambda batch: (batch.up, batch.down))
        elif committed is not None:
            committed.roundings.clear()
            read = partial(committed.experts, bank.layout, settings=settings)
            exchange.run(read, committed.roundings)
        else:
            columns = self._smoother.columns.get(name)
            solver = ExpertSolver(
                self._task, exchange.inputs, self._writer, True, settings, columns, inside
            )
            exchange.run(solver.solve_batch, solver.roundings)
        exchange.return_outputs()

    def _partner(self, work: Work, stage: Stage, x: Tensor, by_outputs: bool) -> Tensor:
        """The original model's input, or `W X̃ + R`, in the smoothed model's terms.

        The second is what the stage should add for the stream to be the original's after it.
        """
        if not by_outputs:
            columns = self._smoother.columns.get(stage.names[0])
            return x if columns is None else x / columns
        modules: list[Any] = [self._model.module.get_submodule(name) for name in stage.names]
        if stage.shortcut is None:
            outputs = [F.linear(x, module.weight) for module in modules]
        else:
            output = modules[0](x)
            work.learn("original", stage, output)
            if stage.factor and work.drift is not None:
                output = work.drift.view(output.shape) / stage.factor
            outputs = [output if modules[0].bias is None else output - modules[0].bias]
        rows = [self._smoother.rows.get(name) for name in stage.names]
        outputs = [y if by is None else y / by for y, by in zip(outputs, rows, strict=True)]
        return torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]

    def _settle(
        self,
        group: list[Projection],
        hessian: Hessian | None,
        drift: Drift | None,
        ranges: Ranges | None,
        counted: int,
    ) -> None:
        """Give the compressed stream these projections' rounded weights, and their inputs' grid."""
        name, settings = group[0].name, self._matrices.settings(group[0].name)
        if self._committed is not None:
            rounding = self._committed.rounding(group[0].stem, settings)
            for each in group:
                weight = self._committed.weight(each.stem, settings)
                self._streams.set_rounded(each.name, weight, rounding)
            return
        if ranges is not None:
            ranges = merged(self._worker, {name: ranges})[name]
            require_finite_activations(ranges.squares, name, self._task.model.dtype)
        with self._worker.timeline.phase("solve"):
            stack = self._matrices.stack(group, ranges)
        solution, tokens = self._solver.solve(
            name, stack.weight, stack.dtype, hessian, drift, settings, stack.given, counted
        )
        for each, own, weight in stack.split(solution):
            self._streams.set_rounded(each.name, own.quantized.dense(), stack.rounding)
            if self._owns:
                self._writer.add(each.stem, own, tokens, None, settings, stack.rounding, weight)


def _count(
    work: Work,
    stage: Stage,
    hessian: Hessian,
    drift: Drift | None,
    x: Tensor,
    partner: Tensor | None,
) -> None:
    """`partner` is the original model's input or the wanted output, as `drift` is gathered."""
    if drift is not None and (partner is None or partner.shape[:-1] != x.shape[:-1]):
        return  # the two models took different branches, so these tokens have no partners
    mask, importance = work.mask, work.importance(stage)

    def counted(rows: Tensor) -> Tensor:
        if importance is not None:
            rows = weighted(rows, importance.view(*rows.shape[:-1], 1))
        return real_tokens(rows, mask)

    x = counted(x)
    hessian.add(x)
    if drift is not None and partner is not None:
        (drift.add_outputs if drift.by_outputs else drift.add_inputs)(x, counted(partner))
