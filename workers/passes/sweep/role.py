"""What the driver calls on each worker in a sweep."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic

from workers.comm.group import Group
from workers.comm.mailbox import Mailbox
from workers.context import WorkerContext
from workers.errors import GuidanceLost, SnapshotLost
from workers.model.backward import Gradients
from workers.model.local import ModelSpec
from workers.passes.snapshots.saver import Pace, Saved, Saver, load
from workers.passes.sweep.block import Inputs, SweptBlock
from workers.passes.sweep.head import draws_for, head_gradients
from workers.passes.sweep.meter import Found, Meter
from workers.steps.finite import require_finite_block

_MOST_HEADS = 8
_GRADIENT = "gradient"  # at a block's input


def heads_of(owners: list[int]) -> list[int]:
    """The last blocks' owners share the head's work, by micro-batch."""
    return list(dict.fromkeys(owners[::-1][:_MOST_HEADS]))


@dataclass(frozen=True, kw_only=True)
class Sweep:
    model: ModelSpec
    owners: list[int]  # the rank of each block
    batches: int
    tokens: int  # of all rows, without padding
    seed: int
    run: str  # a name that is the same for all of a run's attempts
    device_activations: int

    @property
    def heads(self) -> list[int]:
        return heads_of(self.owners)

    def rank_of(self, block: int, number: int) -> int:
        """Who takes a micro-batch at this block. The head comes after the last."""
        heads = self.heads
        return self.owners[block] if block < len(self.owners) else heads[number % len(heads)]

    def neighbours(self, rank: int) -> set[int]:
        pairs = {*zip(self.owners, self.owners[1:], strict=False)}
        pairs |= {(self.owners[-1], head) for head in self.heads}
        return {other for pair in pairs if rank in pair for other in pair}


class SweepPass(ABC, Generic[Found]):
    """A block's inputs are `kept` for its backward, or else only pass through it."""

    def __init__(self, context: WorkerContext, group: Group, sweep: Sweep) -> None:
        self._context = context
        self._sweep = sweep
        self._rank = group.rank
        self._alone = group.alone()
        self._store = context.activations
        self._phase = context.timeline.phase
        context.keep_on_device(sweep.device_activations)
        self._model = context.load(sweep.model)
        self._model.replay.omits_mask = not sweep.model.traits.needs_mask
        assert sweep.model.listing is not None
        context.source_reader(sweep.model.listing).keep_fetched(sweep.run)
        neighbours = sweep.neighbours(group.rank)
        self._mailbox = Mailbox(context, group, neighbours, neighbours)

    @abstractmethod
    def _meter(self, index: int) -> Meter[Found]:
        """For this block's backward."""

    def feed(self, number: int, inputs: dict[str, Any], kept: bool) -> None:
        self._store.put((kept, 0, number), self._sweep.model.traits.activations_of(inputs))

    def forward(self, index: int, kept: bool, next_kept: bool, upcoming: int | None) -> None:
        """`upcoming` is this worker's next block, to prefetch."""
        with self._opened(index, upcoming) as block, self._phase("forward"):
            block.run_streamed_experts(partial(self._inputs, index, kept))
            for number, activations in self._inputs(index, kept):
                after = block.forward(number, activations)
                if not kept:
                    self._store.discard((kept, index, number))
                to = self._sweep.rank_of(index + 1, number)
                self._mailbox.post(to, (next_kept, index + 1, number), after)

    def turn(self) -> None:
        """Take this worker's share of the micro-batches through the head and back."""
        sweep = self._sweep
        end = len(sweep.owners)
        draws = draws_for(sweep.tokens, sweep.seed).to(self._context.device)
        with self._phase("backward"), self._model.head() as finish:
            for number in (n for n in range(sweep.batches) if sweep.rank_of(end, n) == self._rank):
                key = (False, end, number)
                found = head_gradients(self._model.module, finish, self._arrived(key), draws)
                self._store.discard(key)
                self._mailbox.post(sweep.owners[-1], (_GRADIENT, end, number), found)

    def backward(self, index: int, goes_on: bool, upcoming: int | None) -> Found:
        inputs = partial(self._inputs, index, True)
        given = partial(self._gradients, index + 1)
        with self._opened(index, upcoming) as block, self._phase("backward"):
            meter = self._meter(index)
            block.run_streamed_experts(inputs)
            block.backward_streamed_experts(inputs, given, meter)
            for number, activations in inputs():
                found = block.backward(number, activations, given(number), meter)
                self._store.discard((True, index, number))
                self._store.discard((_GRADIENT, index + 1, number))
                if goes_on:
                    to = self._sweep.owners[index - 1]
                    self._mailbox.post(to, (_GRADIENT, index, number), list(found))
            return meter.finish()

    def enable_snapshots(self, pace: Pace) -> None:
        self._saver = Saver(self._context, pace, "guidance")

    def save(self, block: int) -> dict[int, Saved] | None:
        """Save the gradients at a block's input if that is due, on the earlier block's owner."""
        if not self._saver.is_due:
            return None
        keys = [(_GRADIENT, block, number) for number in range(self._sweep.batches)]
        for key in keys:
            self._mailbox.wait_for(key)
        return self._saver.save(block, enumerate(map(self._store.on_host, keys)))

    def restore(self, block: int, number: int, folder: Path, saved: Saved) -> None:
        try:
            self._store.put((_GRADIENT, block, number), load(self._context, folder, saved))
        except SnapshotLost as error:
            raise GuidanceLost(str(error)) from None

    def finish(self) -> None:
        self._mailbox.close()

    @contextmanager
    def _opened(self, index: int, upcoming: int | None) -> Iterator[SweptBlock]:
        model = self._model
        upcoming = None if upcoming == index else upcoming
        with model.onloaded(index, upcoming), model.trunk() as call_for:
            require_finite_block(model, index)
            yield SweptBlock(self._context, self._alone, model, index, call_for)

    def _inputs(self, index: int, kept: bool) -> Inputs:
        """Each micro-batch in turn, while the next is on its way to the device."""
        for number in range(self._sweep.batches):
            activations = self._arrived((kept, index, number))
            self._store.prefetch([(kept, index, number + 1)])
            yield number, activations

    def _gradients(self, block: int, number: int) -> Gradients:
        gradients = self._arrived((_GRADIENT, block, number))
        self._store.prefetch([(_GRADIENT, block, number + 1)])
        return gradients

    def _arrived(self, key: Hashable) -> Any:
        self._mailbox.wait_for(key)
        return self._store.get(key)
