"""What the driver calls on each worker under `sequential`."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from workers.comm.group import Group
from workers.context import WorkerContext
from workers.model.experts import stand_in
from workers.model.replay import Activations, BlockCall, overridden
from workers.model.targets import BlockPlan
from workers.model.twin import probe_input
from workers.offload.hooks import hook_of
from workers.passes.calibration import BlockRun, CalibrationPass
from workers.passes.sequential.calibration import BlockCalibration
from workers.passes.sequential.inputs import BlockInputs
from workers.passes.sequential.pair import ActivationPair, activations_key
from workers.passes.sequential.stages import Stage, find_structure
from workers.passes.snapshots.saver import Saved, load
from workers.protocol import BlockResult, Task
from workers.runtime.serializing import serialize
from workers.steps.block import BlockState
from workers.steps.committed import Committed
from workers.steps.experts.tokens import Variant
from workers.steps.step import StepPlan
from workers.storage.shards import Shard

PROBE = -1  # in a snapshot, the number of the few tokens on which stages are found
# Each batch of experts is used once, so more of them ahead would only take activations' room.
PREFETCH_DEPTH = 8
CallFor = Callable[[Activations], BlockCall]


class SequentialPass(CalibrationPass):
    """Its group takes one range of blocks at a time, from inputs that were fed, saved or sent."""

    def __init__(
        self,
        context: WorkerContext,
        world: Group,
        task: Task,
        steps: Sequence[StepPlan],
        groups: list[list[int]],
        last_cut: int,
    ) -> None:
        super().__init__(context, task, steps)
        self._last_cut = last_cut
        self._inputs = BlockInputs(context, world.side_channel() if len(groups) > 1 else None)
        self._group = world.subgroup(next(each for each in groups if world.rank in each))
        self._store = context.activations
        self._variants: list[Variant] = ["compressed"]
        if task.correction:
            self._variants.append("original")
        self._numbers: list[int] = []  # of its micro-batches in the present range
        self._rounds = 0  # the most micro-batches that any member has
        self._forwarded: dict[int, list[int]] = defaultdict(list)  # by the block that they reach
        self._stages: dict[int, list[Stage]] = {}  # of the blocks of the first forward
        self._model = context.load(
            task.model, experts_of=self._group.share_of, prefetch_depth=PREFETCH_DEPTH
        )
        self._model.replay.omits_mask = not task.model.traits.needs_mask
        if self._group.rank == 0:
            probe = task.model.traits.activations_of(probe_input(self._model.module))
            self._inputs.put(0, PROBE, probe)

    def read_ahead(self, blocks: list[int], run: str) -> None:
        """Start fetching this worker's share of these blocks, which it will load several times."""
        group = self._group
        parts = [
            part
            for index in blocks
            for part in self._model.stored_parts(index, dense=index % group.size == group.rank)
        ]
        assert self._task.model.listing is not None
        self._context.source_reader(self._task.model.listing).read_ahead(parts, run)

    def feed(self, number: int, inputs: dict[str, Any]) -> None:
        self._inputs.put(0, number, {"original": self._task.model.traits.activations_of(inputs)})

    def restore(self, block: int, number: int, folder: Path, saved: Saved) -> None:
        self._inputs.put(block, number, load(self._context, folder, saved))

    def expect(self, counts: Mapping[int, int]) -> None:
        """So many micro-batches will come from each of these ranks, for all of its segments."""
        self._inputs.expect(counts)

    def forward(self, plans: list[BlockPlan], numbers: list[int], rounds: int) -> None:
        """Take some micro-batches through a segment of the original model."""
        start = plans[0].index
        end = plans[-1].index + 1
        self._end_range()
        has_probe = self._group.rank == 0 and start not in self._stages
        if has_probe:
            self._set_probe(self._inputs.get(start, PROBE))
        for number in numbers:
            original = self._inputs.get(start, number)["original"]
            self._store.put(activations_key("compressed", number), original)
        for plan in plans:
            self._forward_block(plan, end, numbers, rounds)
        for number in numbers:
            key = activations_key("compressed", number)
            self._inputs.put(end, number, {"original": self._store.get(key)})
            self._store.discard(key)
        if has_probe:
            self._inputs.put(end, PROBE, self._probe)
        self._forwarded[end] += [PROBE, *numbers] if has_probe else numbers

    def send(self, block: int, receivers: Mapping[int, int]) -> None:
        """Pass some of a block's inputs on to the next group, by micro-batch and rank."""
        self._inputs.send(block, receivers)

    def save_inputs(self, block: int) -> dict[int, Saved] | None:
        """Save what the first forward gave, so that a resumed segment need not wait for it."""
        values = ((n, self._inputs.on_host(block, n)) for n in self._forwarded[block])
        with self._context.counting(block - 1):
            return self._saver.save(block, values)

    def finish(self) -> None:
        """Once this returns, no other group needs anything of this worker."""
        self._inputs.finish_sending()

    def discard(self, block: int) -> None:
        """Drop inputs that only the first forward needed."""
        self._inputs.finish_sending()
        self._inputs.discard(block)

    def begin(self, block: int, numbers: list[int], rounds: int) -> None:
        """Start a range of blocks, once their inputs are there."""
        self._end_range()
        self._numbers = numbers
        self._rounds = rounds
        if self._group.rank == 0:
            self._set_probe(self._inputs.get(block, PROBE))
        for number in numbers:
            pair = self._inputs.get(block, number)
            for variant in self._variants:  # at a cut, both start as the original
                value = pair.get(variant) or pair["original"]
                self._store.put(activations_key(variant, number), value)
        self._inputs.discard(block)

    def save(self, block: int, always: bool) -> dict[int, Saved] | None:
        """It is due only if every worker finds so."""
        with self._context.counting(block):
            if not all(self._group.all_gather(self._saver.is_due)) and not always:
                return None
            probe = [(PROBE, serialize(self._probe).deserialize())] if self._group.rank == 0 else []
            values = (
                (
                    number,
                    {s: self._store.on_host(activations_key(s, number)) for s in self._variants},
                )
                for number in self._numbers
            )
            return self._saver.save(block, chain(probe, values))

    def run_block(
        self, plan: BlockPlan, end: int, last: bool, shards: list[Shard] | None
    ) -> BlockResult | None:
        """Solve a block, or with its committed `shards` only take the activations past it.

        No block from `end` on is run, and the outputs of the `last` are not needed.
        """
        return self._start(self._run_block(plan, end, last, shards))

    def _run_block(
        self, plan: BlockPlan, end: int, last: bool, shards: list[Shard] | None
    ) -> BlockRun:
        with self._opened(plan, end) as (block, call_for):
            stages = self._find_stages(block, plan, call_for)
            pair = ActivationPair(block, stages, self._variants, self._numbers, call_for, not last)
            committed = None
            if shards is not None:
                committed = Committed(self._task.folder, shards, self._context.uploader.store)
            calibration = BlockCalibration(block, pair, self._rounds, committed)
            yield from calibration.run(self._preparing_steps(block), stages)
            saving = block.finish() if committed is None else None
            pair.finish()
        return saving

    def _end_range(self) -> None:
        for number in self._numbers:
            for variant in self._variants:
                self._store.discard(activations_key(variant, number))
        self._numbers = []

    def _forward_block(self, plan: BlockPlan, end: int, numbers: list[int], rounds: int) -> None:
        unchanged = BlockPlan(plan.index, plan.name, (), (), (), ())
        with self._opened(unchanged, end) as (block, call_for):
            if plan.index not in self._stages:
                self._stages[plan.index] = self._find_stages(block, plan, call_for)
            stages = self._stages[plan.index]
            pair = ActivationPair(block, stages, ["compressed"], numbers, call_for, goes_on=True)
            deque(BlockCalibration(block, pair, rounds, None).forward(stages), maxlen=0)
            pair.finish()

    @contextmanager
    def _opened(self, plan: BlockPlan, end: int) -> Iterator[tuple[BlockState, CallFor]]:
        context = self._context
        model = self._model
        with context.counting(plan.index):
            self._share_block(plan.index)
            with (
                model.onloaded(plan.index, with_experts=False),
                context.timeline.phase("forward"),
                model.trunk() as call_for,
            ):
                self._look_ahead(plan.index, end)
                before_cut = plan.index < self._last_cut
                block = BlockState(context, self._group, self._task, model, plan, True, before_cut)
                yield block, call_for

    def _set_probe(self, activations: Activations) -> None:
        self._probe: Activations = serialize(activations).deserialize(self._context.device)

    def _look_ahead(self, index: int, end: int) -> None:
        """Each worker loads the blocks that it owns, and its share of every block's experts."""
        model = self._model
        owned = index + 1 + (self._group.rank - index - 1) % self._group.size
        model.lookahead.expect(model.expert_batches(index), first=True)
        if owned < end:
            model.lookahead.expect([model.blocks[owned]])
        if index + 1 < end:
            model.lookahead.expect(model.expert_batches(index + 1))

    def _share_block(self, index: int) -> None:
        """Only its owner reads a block. The others get it from that one's device.

        This is not done beside the compute, as two of NCCL's transfers at once may deadlock.
        """
        group = self._group
        if group.size == 1:
            return
        dispatch = self._model.dispatch
        module = self._model.blocks[index]
        device = self._context.device
        infos = {key: dispatch.weights.info(key) for key in dispatch.offloaded_keys(module)}
        with self._context.timeline.phase("load"):
            if index % group.size == group.rank:
                tensors = dispatch.prefetcher.take(hook_of(module), list(infos), device)
            else:
                tensors = {
                    key: torch.empty(info.shape, dtype=info.dtype, device=device)
                    for key, info in infos.items()
                }
        for key in infos:
            group.broadcast(tensors[key], index % group.size)
        dispatch.prefetcher.provide(hook_of(module), tensors)

    def _find_stages(self, block: BlockState, plan: BlockPlan, call_for: CallFor) -> list[Stage]:
        """One worker looks and tells the others, so that all run the same collectives."""
        stages: list[Stage] = []
        if self._group.rank == 0:
            with overridden({bank.module: partial(stand_in, bank.spec) for bank in block.banks}):
                stages, call, output = find_structure(
                    block.module,
                    block.plan.name,
                    partial(call_for, self._probe),
                    tuple(self._probe.inputs["input_ids"].shape),
                    [projection.name for projection in plan.projections],
                    [bank.spec.name for bank in block.banks],
                )
            self._probe = self._model.replay.advance(self._probe, call, output)
        return self._group.from_first(stages)
