"""The pipeline schedule on one worker: observe a block, pass its outputs on, then solve it."""

from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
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
from workers.passes.calibration import BlockRun, CalibrationPass
from workers.passes.snapshots.saver import Saved, load
from workers.protocol import BlockResult, Task
from workers.steps.block import BlockState
from workers.steps.experts.exchange import ExpertExchange
from workers.steps.experts.step import ExpertsStep
from workers.steps.experts.tokens import Tokens, Variant, without_padding
from workers.steps.observer import Observer
from workers.steps.projections import ProjectionsStep
from workers.steps.step import Step, StepPlan
from workers.steps.tuning import BlockTuning, TuningRows

_TAG = "calibration"
_PAUSE_S = 0.1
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


class PipelinePass(CalibrationPass):
    """Also rounds plainly, which is this schedule with no micro-batches."""

    def __init__(
        self,
        context: WorkerContext,
        group: Group,
        task: Task,
        steps: Sequence[StepPlan],
        batches: int,
    ) -> None:
        super().__init__(context, task, steps)
        self._alone = group.alone()
        self._batches = batches
        self._model = context.load(task.model)
        self._model.replay.omits_mask = not task.model.traits.needs_mask
        self._ring = Ring(context, group)

    def feed(self, number: int, inputs: dict[str, Any]) -> None:
        self._ring.feed(_TAG, number, self._task.model.traits.activations_of(inputs))

    def restore(self, block: int, number: int, folder: Path, saved: Saved) -> None:
        self._ring.feed(_TAG, number, load(self._context, folder, saved))

    def save(self, block: int, always: bool) -> dict[int, Saved] | None:
        if not always and not self._saver.is_due:
            return None
        numbers = range(self._batches)
        with self._context.counting(block):
            for number in numbers:
                self._ring.wait_for(_TAG, block, number)
            values = ((number, self._ring.on_host(_TAG, block, number)) for number in numbers)
            return self._saver.save(block, values)

    def run_block(
        self, plan: BlockPlan, upcoming: int | None, last: bool, wanted: bool
    ) -> BlockResult | None:
        """Run a block on every micro-batch, and solve it if it is `wanted`, not yet committed."""
        return self._start(self._run_block(plan, upcoming, last, wanted))

    def finish(self) -> None:
        self._ring.close()

    def _run_block(
        self, plan: BlockPlan, upcoming: int | None, last: bool, wanted: bool
    ) -> BlockRun:
        model = self._model
        with self._context.counting(plan.index), model.onloaded(plan.index, upcoming):
            block = BlockState(self._context, self._alone, self._task, model, plan, in_order=False)
            steps = self._steps(block) if wanted else []
            rounding = block.matrices.coarse_rounding() if self._task.correction else None
            observer = Observer(block, steps, share=True, rounding=rounding)
            with self._phase("forward"):
                yield from self._observe(
                    block, observer, last, wanted and self._task.tune_steps > 0
                )
            if not wanted:
                return None
            observed = observer.finish()
            if upcoming is not None:  # behind this block's experts, which load once more
                streamed = [bank for bank in block.banks if not bank.is_resident]
                model.lookahead.expect((b for bank in streamed for b in bank.batches), first=True)
                model.prefetch(upcoming)
            while steps:
                with self._phase("solve"):
                    steps.pop(0).apply(observed)
                yield
            if block.untuned:
                with model.trunk() as call_for:
                    rows = _RingRows(self._ring, plan.index, self._batches, call_for)
                    BlockTuning(block, rows).apply()
            self._ring.discard(_TAG, plan.index, self._batches)
            return block.finish()

    def _observe(
        self, block: BlockState, observer: Observer, last: bool, keep: bool
    ) -> Generator[None, None, None]:
        index = block.plan.index
        while self._batches and not self._ring.wait_for(_TAG, index, 0, _PAUSE_S):
            yield
        with self._model.trunk() as call_for:
            known: list[ExpertBank] = []
            for bank in block.banks if self._batches else ():
                if not bank.is_resident:
                    yield from self._run_experts(block, bank, known, call_for)
                    known.append(bank)
            for number, activations in self._ring.arrivals(_TAG, index, self._batches, keep):
                call = call_for(activations)
                answers = self._answers(known, number, self._context.activations.take)
                with overridden(answers), observer.watching(activations.masks, not last):
                    output = block.module(*call.args, **call.kwargs)
                    if not last:
                        advanced = self._model.replay.advance(activations, call, output)
                        self._ring.pass_on(_TAG, number, advanced, keep)
                block.sample_call = partial(self._call_for, activations)
                yield

    def _run_experts(
        self, block: BlockState, bank: ExpertBank, known: list[ExpertBank], call_for: CallFor
    ) -> Generator[None, None, None]:
        """Experts that do not fit the device run on all tokens at once, so that each loads once.

        The forwards that follow take their outputs from the store.
        """
        store = self._context.activations
        exchange = ExpertExchange(self._context, self._alone, bank)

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
            yield
        exchange.tokens.sort()
        exchange.tokens.open_outputs()
        for batch in bank.onloaded():
            exchange.run("original", batch, batch.up, batch.down)
            yield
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
            if key in self._context.activations
        }

    def _call_for(self, activations: Activations) -> BlockCall:
        with self._model.trunk() as call_for:
            return call_for(activations)

    def _steps(self, block: BlockState) -> list[Step]:
        plan = block.plan
        experts = [ExpertsStep(block, bank) for bank in block.banks if bank.spec in plan.experts]
        return [*self._preparing_steps(block), ProjectionsStep(block, plan.projections), *experts]
