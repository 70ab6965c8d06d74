"""Saving the activations between two blocks, so that a resumed run starts there."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workers.context import WorkerContext
from workers.errors import SnapshotLost
from workers.passes.snapshots.format import Unsavable, decode, encode
from workers.storage.saved import Draft, Saved, Stored, read_range, snapshot_name
from workers.storage.uploader import StateFolder

TIME_SHARE = 0.03
# Snapshots this cheap come within a minute of each other even at a third of that share.
_CHEAP_SECONDS = 0.5
log = logging.getLogger("shardline.worker")


@dataclass(frozen=True)
class Pace:
    """What a worker goes by until it has timed a snapshot."""

    run_seconds: float
    cost_seconds: float


class Saver:
    """A snapshot is due when its cost would still be within a share of the run's time."""

    def __init__(
        self,
        context: WorkerContext,
        pace: Pace,
        folder: StateFolder = "activations",
        clock: Callable[[], float] = time.monotonic,
    ):
        self._folder = folder
        self._context = context
        self._clock = clock
        self._began = clock() - pace.run_seconds
        self._cost = pace.cost_seconds
        self._spent = 0.0

    @property
    def is_due(self) -> bool:
        share = TIME_SHARE / 3 if self._cost < _CHEAP_SECONDS else TIME_SHARE
        return self._spent + self._cost <= share * (self._clock() - self._began)

    def save(self, block: int, values: Iterable[tuple[int, Any]]) -> dict[int, Saved] | None:
        """None if it could not be written, which costs a later resume only time."""
        started = self._clock()
        saved = {}
        try:
            with self._context.timeline.phase("snapshot"):
                for number, value in values:
                    saved[number] = self._write(snapshot_name(block, number), value)
        except (OSError, Unsavable) as error:
            cause = getattr(error, "strerror", None) or error
            log.warning("activations are no longer saved for resuming: %s", cause)
            self._spent = float("inf")
            return None
        self._cost = self._clock() - started
        self._spent += self._cost
        return saved

    def _write(self, name: str, value: Any) -> Saved:
        draft = Draft()
        crc = draft.add(*encode(value)).crc
        name = self._context.uploader.put(name, draft.pieces, self._folder)
        self._context.moved["to_disk"] += draft.nbytes
        return Saved(name, draft.nbytes, crc)


def load(context: WorkerContext, folder: Path, saved: Saved) -> Any:
    """Return the value in a snapshot's file."""
    with context.timeline.phase("load"):
        whole = Stored(0, saved.nbytes, saved.crc)
        return decode(read_range(context.uploader.store, folder / saved.file, whole, SnapshotLost))
