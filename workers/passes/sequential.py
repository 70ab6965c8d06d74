"""The sequential schedule on one worker: all workers take each block together, stage by stage."""

from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from torch import nn

from workers.checkpoint.shards import Shard
from workers.model.experts import stand_in
from workers.model.replay import overridden
from workers.model.targets import BlockPlan
from workers.model.twin import probe_input
from workers.passes.expert_exchange import share_of
from workers.passes.owner_source import OwnerSource
from workers.passes.results import BlockResult, Task, require_finite_weight
from workers.passes.snapshots import Pace, Saved, Saver, load
from workers.passes.stages import Stage, find_structure
from workers.passes.streams import Stream, Streams, Work
from workers.passes.visit import Visit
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
        value = load(self._worker, folder, saved)
        if number == PROBE:
            self._probe = freeze(value).thaw(self._worker.device)
        else:
            self._worker.spill.put(("work", number), Work(number, value))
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
        probe = [(PROBE, freeze(self._probe).thaw())] if worker.rank == 0 else []
        values = ((n, worker.spill.frozen(("work", n)).thaw().carries) for n in self._numbers)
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
            visit = Visit(worker, self._task, model, block, streams, self._rounds, shards)
            visit.run(self._structure(block, module, call_for))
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
