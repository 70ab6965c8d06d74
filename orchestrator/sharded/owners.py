"""The driver's calls to the owners of a model's blocks, and its record of what they hold."""

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from orchestrator.cluster.pool import Ticket, WorkerPool
from orchestrator.export.finishing import GlobalWeightsMap, OnWorker
from orchestrator.source.model_info import ModelInfo
from workers.errors import InputError, RunError, WorkerLost
from workers.formats.decode import DecodedTensor
from workers.model.skeleton import float32_keys
from workers.owner.role import Aborted, Failure, Owner
from workers.owner.writing import Manifest
from workers.runtime.call import Call, Result
from workers.worker import Worker

log = logging.getLogger("shardline")


class BlockError(RunError):
    """A block, or a user's function on it, has raised an exception.

    Where Python allows, it is also an instance of the original exception's class.

    Attributes:
        block: The block's index, or None if the failure came after the last block.
    """

    block: int | None

    def __str__(self) -> str:
        return self.args[0]


class Owners(Mapping[str, Tensor]):
    """The workers that own a model's blocks, as the driver calls them.

    As a mapping, it is the model's current weights under the checkpoint's names.
    """

    def __init__(
        self,
        pool: WorkerPool,
        model_info: ModelInfo,
        dtype: torch.dtype | None,
        scratch_dir: Path | None,
    ) -> None:
        self.pool = pool
        self.scratch_dir = scratch_dir
        self.model_info = model_info
        self._dtype = dtype
        self._float32 = float32_keys(model_info.model, model_info.layout, dtype) if dtype else ()
        self.blocks = model_info.traits.blocks
        self.dtype = dtype or model_info.checkpoint.dtype
        self.ranks = range(min(pool.size, len(self.blocks) + 1))  # those with a block or the head
        self.head = len(self.blocks) % pool.size
        self._serial = itertools.count()
        self.manifests: dict[int, Manifest] = {}
        self._weights: GlobalWeightsMap | None = None
        self._ended: str | None = None
        self.listing = model_info.listing()  # the version of the source that the blocks are of
        pool.serve(self.listing)
        self._role = pool.assign(Owner)(model_info.spec(self.dtype))
        self._log_notices()

    def end(self) -> None:
        self._ended = "this ShardedModel is closed"

    def finish(self) -> None:
        """End, and leave the pool's workers free for another role."""
        self._role.call_all(Owner.finish)
        self.end()

    @contextmanager
    def alive(self) -> Iterator[None]:
        """Fail once an owner is lost: the source's weights must not stand in for its changes."""
        if self._ended is not None:
            raise RunError(self._ended)
        try:
            yield
        except WorkerLost as error:
            self._ended = f"{error} Its blocks' changes are lost, so this model cannot be used"
            raise WorkerLost(self._ended) from None

    def ask(self, calls: Mapping[int, Call[Owner, Result]]) -> dict[int, Result]:
        """Call the owners of these blocks. The first failure is raised once all have answered."""
        with self.alive():
            answers = self._role.gather([self._submit(at, call) for at, call in calls.items()])
        return self._results(calls, dict(zip(calls, answers, strict=True)))

    def ask_one(self, index: int, call: Call[Owner, Result]) -> Result:
        return self.ask({index: call})[index]

    def ask_all(self, call: Call[Owner, Result]) -> dict[int, Result]:
        return self.ask(dict.fromkeys(self.ranks, call))

    def ask_in_turn(self, calls: Sequence[Call[Owner, Result]], at_once: int) -> list[Result]:
        """Make a call for each block, each begun when the one `at_once` before it has succeeded.

        So a failure or an interrupt leaves no more than that many to finish.
        """
        running: dict[Ticket[Result | Failure], int] = {}
        answers: dict[int, Result | Failure] = {}

        def wait() -> None:  # on all of them, as a pool drops answers that no one waits for
            labelled = {ticket: ticket for ticket in running}
            ticket, answer = next(self._role.as_completed(labelled))
            answers[running.pop(ticket)] = answer

        with self.alive():
            for index, call in enumerate(calls):
                while index - at_once in running.values():
                    wait()
                if isinstance(answers.get(index - at_once), Failure):
                    break
                running[self._submit(index, call)] = index
            while running:
                wait()
        return list(self._results(dict(enumerate(calls)), dict(sorted(answers.items()))).values())

    @contextmanager
    def tagged(self) -> Iterator[str]:
        """Yield a name for one of the user's calls. What the owners keep for it goes at the end."""
        tag = f"call {next(self._serial)}"
        failed = True
        try:
            yield tag
            failed = False
        finally:
            with suppress(RunError), self.alive():  # the call that needed a lost worker reports it
                self._role.call_all(Owner.forget, tag, failed)

    @contextmanager
    def feeding(self, batches: list[dict[str, Any]]) -> Iterator[str]:
        """Send micro-batches to the first block, while each owner loads its first."""
        with self.tagged() as tag:
            self.ask_all(Call(Owner.prefetch))
            for number, inputs in enumerate(batches):
                self.ask_one(0, Call(Owner.feed, tag, number, inputs))
            yield tag

    @contextmanager
    def changing(self, fn: object) -> Iterator[None]:
        """Wrap the calls that take a user's function to the blocks, which it may change."""
        try:
            with self.pool.shipping(fn):
                yield
        finally:
            self._weights = None
        self._log_notices()

    def weights(self) -> GlobalWeightsMap:
        """Return where each tensor is, as that was found after the last change."""
        with self.alive():
            if self._weights is None:
                self._weights = self.locate_weights()
        return self._weights

    def locate_weights(self) -> GlobalWeightsMap:
        """Ask the owners what they have changed, and return a new map of where each tensor is."""
        with self.alive():
            parts = self._role.call_all(Owner.manifests)
        self.manifests = {index: each for part in parts for index, each in part.items()}
        weights = GlobalWeightsMap(self.model_info.checkpoint, self._dtype, self._float32)
        for index, manifest in self.manifests.items():
            weights.drop(manifest.deleted)
            for key, info in manifest.held.items():
                read = partial(self.ask_one, index, Call(Owner.read, index, key))
                weights.places[key] = OnWorker(info.shape, info.dtype, read)
        return weights

    def _submit(self, index: int, call: Call[Owner, Result]) -> Ticket[Result | Failure]:
        return self._role.submit(index % self._role.size, Owner.attempt, call)

    def _results(
        self, calls: Mapping[int, Call[Owner, Result]], answers: dict[int, Result | Failure]
    ) -> dict[int, Result]:
        failures = {at: each for at, each in answers.items() if isinstance(each, Failure)}
        if failures:
            self.locate_weights()  # if a neighbour's death is the cause, say so
            index = min(failures, key=lambda at: failures[at].kind is Aborted)
            raise self._error(calls[index], index, failures[index])
        return {at: each for at, each in answers.items() if not isinstance(each, Failure)}

    def _log_notices(self) -> None:
        with self.alive():
            for notice in itertools.chain(*self.pool.call_all(Worker.take_notices)):
                log.warning(notice)

    def _error(self, call: Call[Owner, Any], index: int, failure: Failure) -> Exception:
        """Return the exception to raise on the driver for an owner's failure."""
        kind = failure.kind
        if call.name == Owner.write.__name__ and kind in (InputError, RunError):
            return kind(failure.message)
        try:
            both = type(BlockError.__name__, (BlockError, kind), {"__module__": "orchestrator"})
            error: Any = kind.__new__(both)
        except TypeError:  # the two classes cannot be combined
            error = BlockError()
        index = index if failure.block is None else failure.block
        is_head = index >= len(self.blocks)
        where = "after the last block" if is_head else f"in block {index} ({self.blocks[index]})"
        error.args = (f"{kind.__name__} {where}: {failure.message}\n\n{failure.trace}",)
        error.block = None if is_head else index
        return error

    def __getitem__(self, name: str) -> Tensor:
        tensor = self.weights()[name]
        place = self.weights().places[name]
        if not isinstance(place, OnWorker):
            self.listing.require_unchanged(
                place.parts if isinstance(place, DecodedTensor) else [place]
            )
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self.weights()

    def __iter__(self) -> Iterator[str]:
        return iter(self.weights())

    def __len__(self) -> int:
        return len(self.weights())
