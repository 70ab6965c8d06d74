"""A stretch of blocks that a schedule takes in one go, from the start or from a snapshot."""

from dataclasses import dataclass

from orchestrator.cluster.pool import WorkerPool
from orchestrator.data.samples import Inputs
from orchestrator.run.snapshots import Snapshots


@dataclass(frozen=True)
class BlockRange:
    start: int = 0  # the block whose inputs are known
    snapshots: Snapshots | None = None
    saves_end: bool = False  # a later run goes on from the block after the last

    @property
    def saves(self) -> bool:
        return self.snapshots is not None and self.snapshots.pace is not None

    def feed(self, pool: WorkerPool, rank: int, number: int, inputs: Inputs | None) -> None:
        if self.start and self.snapshots is not None:
            saved = self.snapshots.by_block[self.start][number]
            pool.submit(rank, "act", "restore", number, self.snapshots.folder, saved)
        elif inputs is not None:
            pool.submit(rank, "act", "feed", number, inputs)

    def set_pace(self, pool: WorkerPool) -> None:
        if self.snapshots is not None and self.saves:
            pool.everyone("act", "pace", self.snapshots.pace)
