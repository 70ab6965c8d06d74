"""What a pass offers the driver's loop over the ring of block owners."""

from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

from workers.comm.group import Group
from workers.comm.ring import Ring
from workers.context import WorkerContext

PerBlock = TypeVar("PerBlock")
Score = TypeVar("Score")


class RingPass(ABC, Generic[PerBlock, Score]):
    """Micro-batches go from each block's owner to the next, and are scored at the head."""

    def __init__(self, context: WorkerContext, group: Group) -> None:
        self._ring = Ring(context, group)
        self._phase = context.timeline.phase

    @abstractmethod
    def feed(self, number: int, inputs: dict[str, Any]) -> None:
        """Called on the first block's owner, for each micro-batch."""

    @abstractmethod
    def run_block(self, index: int, upcoming: int | None) -> PerBlock:
        """`upcoming` is this worker's next block, to prefetch."""

    @abstractmethod
    def score(self) -> Score:
        """Called on the worker after the last block's owner."""

    def finish(self) -> None:
        self._ring.close()
