"""The pipeline schedule on one worker: observe a block, pass its outputs on, then solve it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from workers.comm.group import Group
from workers.comm.ring import Ring
from workers.context import WorkerContext
from workers.model.expert_bank import ExpertBank
from workers.model.experts import routing_of
from workers.model.replay import Activations, BlockCall, Stop, overridden
from workers.model.targets import BlockPlan
from workers.model.tokens import Masks
from workers.passes.loop import BlockLoop, BlockRange, Work
from workers.protocol import Task
from workers.steps.block import BlockState
from workers.steps.experts.exchange import ExpertExchange
from workers.steps.experts.step import ExpertsStep
from workers.steps.experts.tokens import Tokens, Variant, without_padding
from workers.steps.observer import Observer
from workers.steps.projections import ProjectionsStep
from workers.steps.step import Step
from workers.steps.tuning import BlockTuning, TuningRows
from workers.storage.shards import Shard

_TAG = "calibration"
CallFor = Callable[[Activations], BlockCall]


class _RingRows(TuningRows):
    """Both variants start from the original model's activations."""

    def __init__(self, ring: Ring, index: int, count: int, call_for: CallFor) -> None:
        self.numbers = list(range(count))
        self._peek = partial(ring.peek, _TAG, index)
        self._call_for = call_for

    def call(self, variant: Variant, number: int) -> tuple[BlockCall, Masks]:
        activations = self._peek(number)
        return self._call_for(activations), activations.masks


class PipelinePass(BlockLoop):
    """Block `i` is run by worker `i % size` alone. A job without data has no micro-batches."""

    def __init__(self, context: WorkerContext, world: Group, task: Task, work: Work) -> None:
        super().__init__(context, world.alone(), task, work)
        self._world = world
        self._batches = work.batches
        self._model = context.load(task.model)
        self._model.replay.omits_mask = not task.model.traits.needs_mask
        self._ring = Ring(context, world)

    def ranges(self) -> Iterator[BlockRange]:
        for blocks in self.work.ranges:
            for number in range(self._batches) if self.runs(blocks.start) else ():
                self._ring.feed(_TAG, number, self.load_inputs(blocks.start, number))
            yield blocks
        self._ring.close()

    def runs(self, index: int) -> bool:
        return index % self._world.size == self._world.rank

    @contextmanager
    def onloaded(self, plan: BlockPlan, later: list[int]) -> Iterator[BlockState]:
        self._upcoming = next(iter(later), None)
        with self._model.onloaded(plan.index, self._upcoming):
            yield BlockState(self.context, self.group, self.task, self._model, plan, in_order=False)

    def calibrate(self, block: BlockState, needs_outputs: bool) -> None:
        model = self._model
        index = block.plan.index
        steps = self._steps(block)
        rounding = block.matrices.coarse_rounding() if self.task.correction else None
        observer = Observer(block, steps, share=True, rounding=rounding)
        with self.phase("forward"):
            self._observe(block, observer, not needs_outputs, keep=self.task.tune_steps > 0)
        observed = observer.finish()
        if self._upcoming is not None:  # behind this block's experts, which load once more
            streamed = [bank for bank in block.banks if not bank.is_resident]
            model.lookahead.expect((b for bank in streamed for b in bank.batches), first=True)
            model.prefetch(self._upcoming)
        while steps:
            with self.phase("solve"):
                steps.pop(0).apply(observed)
        if block.untuned:
            with model.trunk() as call_for:
                BlockTuning(block, _RingRows(self._ring, index, self._batches, call_for)).apply()
        self._ring.discard(_TAG, index, self._batches)

    def replay(self, block: BlockState, shards: list[Shard]) -> None:
        """The next block is calibrated on the original model, so the shards are not read."""
        with self.phase("forward"):
            self._observe(block, Observer(block, []), last=False, keep=False)

    def inputs_of(self, index: int) -> Iterator[tuple[int, Activations]]:
        numbers = range(self._batches)
        for number in numbers:  # first, so that the wait is not timed as the snapshot's cost
            self._ring.wait_for(_TAG, index, number)
        return ((number, self._ring.on_host(_TAG, index, number)) for number in numbers)

    def _observe(self, block: BlockState, observer: Observer, last: bool, keep: bool) -> None:
        index = block.plan.index
        with self._model.trunk() as call_for:
            known: list[ExpertBank] = []
            for bank in block.banks if self._batches else ():
                if not bank.is_resident:
                    self._run_experts(block, bank, known, call_for)
                    known.append(bank)
            for number, activations in self._ring.arrivals(_TAG, index, self._batches, keep):
                call = call_for(activations)
                answers = self._answers(known, number, self.context.activations.take)
                with overridden(answers), observer.watching(activations.masks, not last):
                    output = block.module(*call.args, **call.kwargs)
                    if not last:
                        advanced = self._model.replay.advance(activations, call, output)
                        self._ring.pass_on(_TAG, number, advanced, keep)
                block.sample_call = partial(self._call_for, activations)

    def _run_experts(
        self, block: BlockState, bank: ExpertBank, known: list[ExpertBank], call_for: CallFor
    ) -> None:
        """Experts that do not fit the device run on all tokens at once, so that each loads once.

        The forwards that follow take their outputs from the store.
        """
        store = self.context.activations
        exchange = ExpertExchange(self.context, self.group, bank)

        def catch(mask: Tensor | None, /, *args: Any, **kwargs: Any) -> None:
            x, routing = routing_of(bank.spec, args, kwargs)
            exchange.send(Tokens({"original": x}, {"original": without_padding(routing, mask)}))
            reached.append(number)
            raise Stop

        reached: list[int] = []
        for number, activations in self._ring.arrivals(_TAG, block.plan.index, self._batches, True):
            call = call_for(activations)
            forwards = self._answers(known, number, store.get)
            forwards[bank.module] = partial(catch, activations.padding_mask)
            with suppress(Stop), overridden(forwards):
                block.module(*call.args, **call.kwargs)
        exchange.tokens.sort()
        exchange.tokens.open_outputs()
        for batch in bank.onloaded():
            exchange.run("original", batch, batch.up, batch.down)
        for number, outputs in zip(reached, exchange.outputs(["original"]), strict=True):
            store.put((bank.spec.name, number), outputs["original"])

    def _answers(
        self, banks: list[ExpertBank], number: int, fetch: Callable[[Any], Tensor]
    ) -> dict[nn.Module, Callable[..., Any]]:
        """A module's first call has its output ready. Any other loads the experts again."""

        def answer(bank: ExpertBank, ready: list[Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
            if not ready:
                return bank.forward(*args, **kwargs)
            if bank.on_call is not None:
                bank.on_call(*routing_of(bank.spec, args, kwargs))
            return ready.pop().clone().view((*args, *kwargs.values())[0].shape)

        keys = {bank: (bank.spec.name, number) for bank in banks}
        return {
            bank.module: partial(answer, bank, [fetch(key)])
            for bank, key in keys.items()
            if key in self.context.activations
        }

    def _call_for(self, activations: Activations) -> BlockCall:
        with self._model.trunk() as call_for:
            return call_for(activations)

    def _steps(self, block: BlockState) -> list[Step]:
        plan = block.plan
        experts = [ExpertsStep(block, bank) for bank in block.banks if bank.spec in plan.experts]
        return [*self.preparing_steps(block), ProjectionsStep(block, plan.projections), *experts]
