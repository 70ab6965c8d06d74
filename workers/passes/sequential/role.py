"""What the driver calls on each worker under `sequential`."""

from collections.abc import Callable, Sequence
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


class SequentialPass(CalibrationPass):
    def __init__(
        self,
        context: WorkerContext,
        group: Group,
        task: Task,
        steps: Sequence[StepPlan],
        rounds: int,
    ) -> None:
        """`rounds` is the most micro-batches that any worker has."""
        super().__init__(context, task, steps)
        self._group = group
        self._rounds = rounds
        self._store = context.activations
        self._variants: list[Variant] = ["compressed"]
        if task.correction:
            self._variants.append("original")
        self._numbers: list[int] = []
        self._model = context.load(
            task.model, experts_of=group.share_of, prefetch_depth=PREFETCH_DEPTH
        )
        self._model.replay.omits_mask = not task.model.traits.needs_mask
        self._set_probe(task.model.traits.activations_of(probe_input(self._model.module)))

    def feed(self, number: int, inputs: dict[str, Any]) -> None:
        self._keep(
            number, dict.fromkeys(self._variants, self._task.model.traits.activations_of(inputs))
        )

    def restore(self, number: int, folder: Path, saved: Saved) -> None:
        value = load(self._context, folder, saved)
        if number == PROBE:
            self._set_probe(value)
        else:
            self._keep(number, value)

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
                block = BlockState(context, self._group, self._task, model, plan, in_order=True)
                stages = self._find_stages(block, call_for)
                pair = ActivationPair(
                    block, stages, self._variants, self._numbers, call_for, not last
                )
                committed = None
                if shards is not None:
                    committed = Committed(self._task.folder, shards, context.uploader.store)
                calibration = BlockCalibration(block, pair, self._rounds, committed)
                yield from calibration.run(self._preparing_steps(block), stages)
                saving = block.finish() if committed is None else None
                pair.finish()
            return saving

    def _keep(self, number: int, pair: dict[Variant, Activations]) -> None:
        for variant in self._variants:
            self._store.put(activations_key(variant, number), pair[variant])
        self._numbers.append(number)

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

    def _find_stages(
        self, block: BlockState, call_for: Callable[[Activations], BlockCall]
    ) -> list[Stage]:
        """One worker looks and tells the others, so that all run the same collectives."""
        stages: list[Stage] = []
        if self._group.rank == 0:
            with overridden({bank.module: partial(stand_in, bank.spec) for bank in block.banks}):
                stages, call, output = find_structure(
                    block.module,
                    block.plan.name,
                    partial(call_for, self._probe),
                    tuple(self._probe.inputs["input_ids"].shape),
                    [projection.name for projection in block.plan.projections],
                    [bank.spec.name for bank in block.banks],
                )
            self._probe = self._model.replay.advance(self._probe, call, output)
        return self._group.from_first(stages)
