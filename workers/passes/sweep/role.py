"""A worker's side of a sweep: one forward and one backward through the whole model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

from workers.comm.group import Group
from workers.context import WorkerContext
from workers.errors import GuidanceLost, SnapshotLost
from workers.model.backward import Found, GradientMeter
from workers.model.local import LocalModel, ModelSpec
from workers.passes.expert_stream import DifferentiableStream
from workers.passes.runner import BlockRun, Key, Route, Runner
from workers.passes.snapshots.saver import Pace, Saver, load
from workers.steps.finite import require_finite_block
from workers.storage.saved import Saved

_MOST_HEADS = 8
# A block's inputs are kept for its backward, or else only pass through it.
_KEPT = "kept"
_PASSING = "passing"


def heads_of(owners: list[int]) -> list[int]:
    """The last blocks' owners share the head's work, by micro-batch."""
    return list(dict.fromkeys(owners[::-1][:_MOST_HEADS]))


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """What every worker needs to know of a sweep."""

    model: ModelSpec
    owners: list[int]  # the rank of each block
    batches: int
    tokens: int  # of all rows, without padding
    seed: int
    run: str  # a name that is the same for all of a run's attempts
    device_activations: int

    @property
    def route(self) -> Route:
        return Route(self.owners, heads_of(self.owners), has_backward=True)

    def load_model(self, context: WorkerContext) -> LocalModel:
        """Load the model on a worker, which keeps what it fetches for the calibration to come."""
        context.keep_on_device(self.device_activations)
        model = context.load(self.model)
        model.replay.omits_mask = not self.model.traits.needs_mask
        context.source_reader(self.model.listing).keep_fetched(self.run)
        return model


class SweepPass(ABC, Generic[Found]):
    """A subclass says what to measure in each block's backward.

    In each method, `upcoming` is this worker's next block, to prefetch.
    """

    def __init__(self, context: WorkerContext, group: Group, sweep: Sweep) -> None:
        self._context = context
        self._sweep = sweep
        self._numbers = range(sweep.batches)
        self._model = sweep.load_model(context)
        self._runner = Runner(context, group, sweep.route)

    @abstractmethod
    def _meter(self, index: int) -> GradientMeter[Found]:
        """Return the meter for this block's backward."""

    def feed(self, number: int, inputs: dict[str, Any], kept: bool) -> None:
        self._runner.feed(self._model, _tag(kept), number, inputs)

    def forward(self, index: int, kept: bool, next_kept: bool, upcoming: int | None) -> None:
        """`kept` and `next_kept` say whether the block's inputs and outputs await a backward."""
        with self._opened("forward", index, kept, upcoming) as block:
            block.forward(keep_inputs=kept, next_tag=_tag(next_kept))

    def backward_from_head(self) -> None:
        """Take this worker's share of the micro-batches through the head and back."""
        sweep = self._sweep
        with self._context.timeline.phase("backward"):
            self._runner.backward_from_head(
                self._model, _KEPT, self._numbers, sweep.tokens, sweep.seed
            )

    def backward(self, index: int, pass_on: bool, upcoming: int | None) -> Found | None:
        """Return what the block's meter finds. With `pass_on`, the block before has a backward."""
        with self._opened("backward", index, True, upcoming) as block:
            meter = self._meter(index)
            block.backward(meter, pass_on)
            return meter.finish()

    def enable_snapshots(self, pace: Pace) -> None:
        self._saver = Saver(self._context, pace, "guidance")

    def save(self, block: int) -> dict[int, Saved] | None:
        """Save the gradients at a block's input if that is due, on the earlier block's owner."""
        if not self._saver.is_due:
            return None
        keys = [Key(_KEPT, block - 1, number, "gradients") for number in self._numbers]
        return self._saver.save(block, self._runner.on_host(keys))

    def restore(self, block: int, number: int, folder: Path, saved: Saved) -> None:
        try:
            gradients = load(self._context, folder, saved)
        except SnapshotLost as error:
            raise GuidanceLost(str(error)) from None
        self._runner.send(Key(_KEPT, block - 1, number, "gradients"), gradients)

    def finish(self) -> None:
        self._runner.close()

    @contextmanager
    def _opened(
        self, phase: str, index: int, kept: bool, upcoming: int | None
    ) -> Iterator[BlockRun]:
        model = self._model
        upcoming = None if upcoming == index else upcoming
        with model.onloaded(index, upcoming), self._context.timeline.phase(phase):
            require_finite_block(model, index)
            with self._runner.block(
                model, index, _tag(kept), self._numbers, DifferentiableStream
            ) as block:
                yield block


def _tag(kept: bool) -> str:
    return _KEPT if kept else _PASSING
