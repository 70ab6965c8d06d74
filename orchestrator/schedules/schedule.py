"""What every schedule offers a run: its loop over the blocks, and its costs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch

from orchestrator.cluster.pool import WorkerPool
from orchestrator.cluster.remote import Remote
from orchestrator.data.samples import Inputs
from orchestrator.forecast.costs import CostModel
from orchestrator.forecast.hardware import Hardware
from orchestrator.forecast.workload import Workload, workload_of
from orchestrator.planning.plan import Plan
from workers.passes.calibration import CalibrationPass
from workers.passes.snapshots.saver import Pace, Saved
from workers.protocol import BlockResult, Task

SnapshotFiles = dict[int, Saved]  # by the number of the micro-batch


class Snapshot(NamedTuple):
    """A block's inputs, as each worker saved them. A part is None if it was not written."""

    block: int
    parts: list[SnapshotFiles | None]


class Idle(NamedTuple):
    """A group that has done all of its work, while others may not have."""

    ranks: list[int]


@dataclass(frozen=True)
class BlockRange:
    """Consecutive blocks that are taken in one go, from a cut or from a snapshot."""

    start: int
    wanted: list[int]  # the others are committed, and are run only for their outputs
    saves_end: bool  # a later run goes on from `end`

    @property
    def end(self) -> int:
        return self.wanted[-1] + 1

    def drops_outputs(self, index: int) -> bool:
        return index == self.end - 1 and not self.saves_end


@dataclass(frozen=True, kw_only=True)
class RemainingWork:
    """What an attempt is to do, and what earlier ones left for it."""

    run: str  # a random name, the same for all of a run's attempts
    ranges: list[BlockRange]
    committed: Mapping[int, BlockResult]
    snapshots: Mapping[int, SnapshotFiles]  # by the block whose inputs they are
    folder: Path  # of the snapshots
    pace: Pace | None  # None: no more are taken

    def lacks_inputs(self, block: int) -> bool:
        return block > 0 and block not in self.snapshots

    def enable_snapshots(self, role: Remote[CalibrationPass]) -> None:
        if self.pace is not None:
            role.call_all(CalibrationPass.enable_snapshots, self.pace)

    def load(
        self,
        role: Remote[CalibrationPass],
        rank: int,
        block: int,
        number: int,
        inputs: Inputs | None,
    ) -> None:
        """Give a worker a micro-batch at this block. One with no `inputs` is only in snapshots."""
        if block > 0:
            saved = self.snapshots[block][number]
            role.submit(rank, CalibrationPass.restore, block, number, self.folder, saved)
        elif inputs is not None:
            role.submit(rank, CalibrationPass.feed, number, inputs)


class Schedule(ABC):
    """Block `i` is owned by member `i % size` of its group, which reads and writes it."""

    name: ClassVar[str]
    extra_snapshot_files: ClassVar[tuple[int, ...]] = ()  # beside those of the micro-batches
    cuts: tuple[int, ...] = (0,)  # the first block of each segment

    def segmented(self, workload: Workload, nodes: int, count: int | None) -> "Schedule":
        """This schedule with `count` segments, or as many as suit so many nodes."""
        return self

    def groups(self, nodes: Sequence[str]) -> list[list[int]]:
        """The ranks that work together, given each rank's node."""
        return [list(range(len(nodes)))]

    def readers(self, blocks: int, nodes: Sequence[str]) -> list[list[int]]:
        """The ranks that load each block, in a run that starts from the first."""
        return [[index % len(nodes)] for index in range(blocks)]

    def owners(self, blocks: int, nodes: Sequence[str]) -> list[int]:
        """The rank that owns each block, in such a run."""
        readers = self.readers(blocks, nodes)
        return [ranks[index % len(ranks)] for index, ranks in enumerate(readers)]

    def batch_tokens(self, fitting: int, tokens: int, nodes: Sequence[str]) -> int:
        """The micro-batch for so many calibration `tokens`, if memory has room for `fitting`."""
        return fitting

    @abstractmethod
    def variants(self, plan: Plan) -> int:
        """2 if the original model's activations are kept beside the compressed one's."""

    @abstractmethod
    def rounds(self, blocks: Sequence[int], nodes: Sequence[str]) -> int:
        """These blocks take as long as so many of them one after another."""

    @abstractmethod
    def run(
        self, pool: WorkerPool, plan: Plan, task: Task, batches: list[Inputs], work: RemainingWork
    ) -> Iterator[BlockResult | Snapshot | Idle]:
        """Yield each wanted block's result, and each snapshot, once it is written."""

    @abstractmethod
    def costs(self, workload: Workload, hardware: Hardware) -> CostModel:
        """Its memory and time."""

    def workload(self, plan: Plan, dtype: torch.dtype, shapes: list[tuple[int, int]]) -> Workload:
        """`shapes` are the rows and length of each micro-batch."""
        return workload_of(plan, self.variants(plan), dtype, shapes)
