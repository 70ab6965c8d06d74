"""A stretch of blocks that a schedule takes in one go, from the start or from a snapshot."""

from dataclasses import dataclass

from orchestrator.cluster.crew import Crew
from orchestrator.data.samples import Inputs
from orchestrator.snapshots import Snapshots


@dataclass(frozen=True)
class Stretch:
    start: int = 0  # the block whose inputs are known
    snapshots: Snapshots | None = None
    saves_end: bool = False  # a later run goes on from the block after the last

    @property
    def saves(self) -> bool:
        return self.snapshots is not None and self.snapshots.pace is not None

    def feed(self, crew: Crew, rank: int, number: int, inputs: Inputs | None) -> None:
        if self.start and self.snapshots is not None:
            saved = self.snapshots.by_block[self.start][number]
            crew.submit(rank, "act", "restore", number, self.snapshots.folder, saved)
        elif inputs is not None:
            crew.submit(rank, "act", "feed", number, inputs)

    def set_pace(self, crew: Crew) -> None:
        if self.snapshots is not None and self.saves:
            crew.everyone("act", "pace", self.snapshots.pace)
