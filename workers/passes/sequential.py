"""The sequential schedule on one worker: all workers take each block together, stage by stage."""

from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from workers.checkpoint.shards import Shard
from workers.compress.correction import Drift
from workers.compress.hessian import Hessian
from workers.model.experts import stand_in
from workers.model.replay import overridden
from workers.model.targets import BlockPlan, Projection
from workers.model.tokens import real_tokens
from workers.model.twin import probe_input
from workers.passes.committed import Committed
from workers.passes.expert_exchange import ExpertExchange, share_of
from workers.passes.expert_solver import ExpertSolver
from workers.passes.observer import Observer
from workers.passes.owner_source import OwnerSource
from workers.passes.results import BlockResult, BlockWriter, Task, require_finite_weight
from workers.passes.shared_solve import SharedSolver
from workers.passes.snapshots import Pace, Saved, Saver, load
from workers.passes.stages import Stage, find_structure, first_tensor
from workers.passes.streams import Stream, Streams, Work
from workers.wire import freeze
from workers.worker import Worker

PROBE = -1  # in a snapshot, the number of the few tokens on which stages are found


class SequentialPass:
    def __init__(self, worker: Worker, task: Task, rounds: int) -> None:
        """`rounds` is the most micro-batches that any worker has."""
        self._worker, self._task, self._rounds = worker, task, rounds
        self._source = OwnerSource(worker.side_channel)
        mine = partial(share_of, rank=worker.rank, size=worker.size)
        self._model = worker.load(task.model, experts_of=mine, through=self._source.over)
        self._numbers: list[int] = []
        self._probe = task.model.behaviour.carry(
            {name: each.to(worker.device) for name, each in probe_input(self._model.module).items()}
        )
        everyone = list(range(worker.size))
        self._room = min(
            worker.channel.share(worker.budget.device_weights, everyone, worker.device)
        )
        self._ahead: int | None = None

    def feed(self, number: int, inputs: dict[str, Any]) -> None:
        streams: list[Stream] = (
            ["compressed", "original"] if self._task.correction else ["compressed"]
        )
        carry = self._task.model.behaviour.carry
        self._worker.spill.put(("work", number), Work(number, {s: carry(inputs) for s in streams}))
        self._numbers.append(number)

    def restore(self, block: int, number: int, folder: Path, saved: Saved) -> None:
        frozen = load(self._worker, folder, saved)
        if number == PROBE:
            self._probe = frozen.thaw(self._worker.device)
        else:
            self._worker.spill.put(("work", number), frozen)
            self._numbers.append(number)

    def pace(self, pace: Pace) -> None:
        self._saver = Saver(self._worker, pace)

    def save(self, block: int, always: bool) -> dict[int, Saved] | None:
        """Save this worker's part of a block's inputs, if every worker finds that due."""
        worker = self._worker
        with worker.timeline.phase("wait"):
            due = worker.channel.share(self._saver.is_due, list(range(worker.size)), worker.device)
        if not always and not all(due):
            return None
        probe = [(PROBE, freeze(self._probe))] if worker.rank == 0 else []
        values = ((number, worker.spill.frozen(("work", number))) for number in self._numbers)
        return self._saver.save(block, chain(probe, values))

    def visit(self, block: BlockPlan, last: bool, shards: list[Shard] | None) -> BlockResult:
        """Solve a block, or with its committed `shards` only carry the activations past it."""
        worker, model, phase = self._worker, self._model, self._worker.timeline.phase
        with ExitStack() as stack:
            with phase("load"):
                if self._ahead != block.index:
                    self._expect(block.index)
                module = stack.enter_context(model.onloaded(block.index))
                if not last:
                    self._send_ahead(block.index, block.index + 1)
                for name, parameter in module.named_parameters(block.name):
                    require_finite_weight(parameter, model.layout.key_of(name) or name)
            stack.enter_context(phase("forward"))
            call_for = stack.enter_context(model.trunk())
            streams = Streams(model, block.index, worker.spill, self._numbers, call_for)
            visit = _Visit(self, block, streams, shards)
            structure = self._structure(block, module, call_for)
            for stage in structure:
                if stage.kind == "experts":
                    visit.experts(stage)
                elif stage.kind == "irregular":
                    visit.irregular(stage)
                else:
                    visit.projections(stage)
            if not last:
                streams.finish()
        return visit.finish()

    def _expect(self, index: int) -> None:
        keys = self._model.dispatch.offloaded_keys(self._model.blocks[index])
        self._source.expect(keys, index % self._worker.size)

    def _send_ahead(self, current: int, upcoming: int) -> None:
        """All workers must decide alike, as the transfer needs each of them."""
        model = self._model
        needed = sum(p.nbytes for at in (current, upcoming) for p in model.blocks[at].parameters())
        if needed * (2 if model.banks[current] else 1) <= self._room:
            self._expect(upcoming)
            model.dispatch.prefetch(model.blocks[upcoming], force=True)
            self._ahead = upcoming
            if all(bank.is_resident for bank in model.banks[current]):
                model.prefetch(upcoming)

    def _structure(self, block: BlockPlan, module: nn.Module, call_for: Any) -> list[Stage]:
        """One worker looks and tells the others, so that all run the same collectives."""
        worker, banks, structure = self._worker, self._model.banks[block.index], None
        if worker.rank == 0:
            with overridden({bank.module: partial(stand_in, bank.spec) for bank in banks}):
                structure, call, output = find_structure(
                    module,
                    block.name,
                    partial(call_for, self._probe),
                    tuple(self._probe.inputs["input_ids"].shape),
                    [projection.name for projection in block.projections],
                    [bank.spec.name for bank in banks],
                )
            self._probe = self._model.replay.advance(self._probe, call, output)
        with worker.timeline.phase("wait"):
            return worker.channel.share(structure, [0], worker.device)[0]


class _Visit:
    """The stages of one block."""

    def __init__(
        self, role: SequentialPass, block: BlockPlan, streams: Streams, shards: list[Shard] | None
    ) -> None:
        self._worker, self._task, self._model = role._worker, role._task, role._model
        # A new one for each block, so that who solves what does not depend on where a run began.
        self._solver, self._rounds = SharedSolver(self._worker, self._task), role._rounds
        self._block, self._streams = block, streams
        self._projections = {projection.name: projection for projection in block.projections}
        self._owns = block.index % self._worker.size == self._worker.rank
        part = "" if self._owns else f"-worker{self._worker.rank}"
        self._writer = BlockWriter(self._task, block, self._worker, part)
        task, files = self._task, self._worker.outbox.files
        self._committed = (
            None if shards is None else Committed(task.folder, shards, task.solver.grid, files)
        )

    def irregular(self, stage: Stage) -> None:
        """These cannot be paired token by token with the original, so they are not corrected."""
        names = stage.names
        modules = {name: self._model.module.get_submodule(name) for name in names}
        observer = Observer(modules, self._worker.timeline, share=False)
        for number in self._streams.numbers if self._committed is None else ():
            with self._streams.opened(number) as work, observer.watching(work.mask):
                self._streams.run_compressed(work)
        for name in names:
            projection = self._projections[name]
            hessian = observer.hessians.pop(name, None)
            self._settle(
                [projection], hessian or Hessian(projection.shape[1], self._worker.device), None
            )

    def projections(self, stage: Stage) -> None:
        group = [self._projections[name] for name in stage.names]
        rows, columns = sum(p.shape[0] for p in group), group[0].shape[1]
        device = self._worker.device
        hessian = Hessian(columns, device)
        by_outputs = stage.shortcut is not None or rows < columns // 2
        drift = Drift(rows, columns, by_outputs, device) if self._task.correction else None
        modules: list[Any] = [self._model.module.get_submodule(name) for name in stage.names]
        for number in self._streams.numbers:
            with self._streams.opened(number) as work:
                calls = self._streams.arguments(work, stage)
                inputs = {stream: first_tensor(tuple(call)) for stream, call in calls.items()}
                x, partner = inputs.get("compressed"), inputs.get("original")
                if partner is not None and by_outputs:
                    partner = self._original_outputs(work, stage, modules, partner)
                if x is None:  # the block skips this stage on some inputs
                    continue
                if stage.shortcut is not None:
                    work.pending = (stage, x)
                if self._committed is None:
                    with self._worker.timeline.phase("statistics"):
                        _count(work, stage, hessian, drift, x, partner)
        self._settle(group, hessian, drift)

    def experts(self, stage: Stage) -> None:
        (bank,) = (b for b in self._model.banks[self._block.index] if b.spec.name in stage.names)
        quantized = bank.spec in self._block.experts
        exchange = ExpertExchange(self._worker, bank, stage, self._streams, self._rounds)
        exchange.send_tokens(calibrating=quantized and self._committed is None)
        if not quantized:
            exchange.run(lambda batch: (batch.up, batch.down))
        elif self._committed is not None:
            exchange.run(partial(self._committed.experts, bank.layout))
        else:
            exchange.run(ExpertSolver(self._task, exchange.inputs, self._writer, True).solve_batch)
        exchange.return_outputs()

    def finish(self) -> BlockResult:
        if self._owns and self._committed is None:
            for key in self._block.copied:
                self._writer.copy(key, self._model.checkpoint.read(key))
        return self._writer.finish()

    def _original_outputs(self, work: Work, stage: Stage, modules: list[Any], x: Tensor) -> Tensor:
        """`W X̃ + R`: what the stage should add for the stream to be the original's after it."""
        if stage.shortcut is None:
            return torch.cat([F.linear(x, module.weight) for module in modules], -1)
        output = modules[0](x)
        work.learn("original", stage, output)
        if stage.factor and work.drift is not None:
            output = work.drift.view(output.shape) / stage.factor
        return output if modules[0].bias is None else output - modules[0].bias

    def _settle(self, group: list[Projection], hessian: Hessian, drift: Drift | None) -> None:
        """Give the compressed stream these projections' rounded weights."""
        if self._committed is not None:
            for projection in group:
                self._streams.set_rounded(projection.name, self._committed.weight(projection.stem))
            return
        weight = torch.cat([self._model.exact_weight(projection) for projection in group])
        solution, tokens = self._solver.solve(group[0].name, weight, group[0].dtype, hessian, drift)
        start = 0
        for projection in group:
            own = solution.rows(slice(start, start := start + projection.shape[0]))
            self._streams.set_rounded(projection.name, own.quantized.dense())
            if self._owns:
                self._writer.add(projection.stem, own, tokens)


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
            rows = rows * importance.view(*rows.shape[:-1], 1)
        return real_tokens(rows, mask)

    x = counted(x)
    hessian.add(x)
    if drift is not None and partner is not None:
        (drift.add_outputs if drift.by_outputs else drift.add_inputs)(x, counted(partner))
