"""What every schedule's calibration pass does: snapshots, and saving a block beside the next."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from workers.context import WorkerContext
from workers.passes.snapshots.saver import Pace, Saved, Saver
from workers.protocol import BlockResult, Task
from workers.steps.block import BlockState
from workers.steps.smoothing import SmoothingStep
from workers.steps.step import Step, StepPlan

# The work on one block. It yields wherever it can pause, and ends with its result, if it has one.
BlockRun = Generator[None, None, Future[BlockResult] | None]


class CalibrationPass(ABC):
    """A worker takes one call at a time, yet a block should be committed as soon as it is on disk.

    So the call that starts a block returns the result of the one before, at the first pause after
    that is ready. The driver always queues `resume` behind it, and `collect` behind the last.
    """

    def __init__(self, context: WorkerContext, task: Task, steps: Sequence[StepPlan]) -> None:
        self._context = context
        self._task = task
        self._step_plans = steps
        self._phase = context.timeline.phase
        self._saving: Future[BlockResult] | None = None
        self._running: BlockRun | None = None
        self._error: Exception | None = None
        context.keep_on_device(task.device_activations)

    @abstractmethod
    def feed(self, number: int, inputs: dict[str, Any]) -> None:
        """Take a micro-batch's tokens, to start from the first block."""

    @abstractmethod
    def restore(self, block: int, number: int, folder: Path, saved: Saved) -> None:
        """Take a micro-batch's activations from a snapshot."""

    @abstractmethod
    def save(self, block: int, always: bool) -> dict[int, Saved] | None:
        """Save this worker's part of a block's inputs, if a snapshot is due."""

    def enable_snapshots(self, pace: Pace) -> None:
        self._saver = Saver(self._context, pace)

    def resume(self) -> None:
        if self._error is not None:
            raise self._error
        while self._advance():
            pass

    def collect(self) -> BlockResult | None:
        saving = self._saving
        self._saving = None
        return self._result(saving)

    def _preparing_steps(self, block: BlockState) -> list[Step]:
        """The steps that come before any of the block's weights is rounded, in their order."""
        steps = [step for plan in self._step_plans for step in plan.steps_for(block)]
        return [*steps, SmoothingStep(block)] if block.plan.folds else steps

    def _start(self, run: BlockRun) -> BlockResult | None:
        saving = self._saving
        self._saving = None
        self._running = run
        try:
            while saving is not None and not saving.done() and self._advance():
                pass
        except Exception as error:  # the block before is whole, so it is still committed
            self._error = error
        return self._result(saving)

    def _advance(self) -> bool:
        """Run to the next pause. False once the block is done."""
        if self._running is not None:
            try:
                next(self._running)
            except StopIteration as end:
                self._running = None
                self._saving = end.value
        return self._running is not None

    def _result(self, saving: Future[BlockResult] | None) -> BlockResult | None:
        with self._phase("write"):
            return None if saving is None else saving.result()
