"""What every schedule offers a run: its loop over the blocks, and its costs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch

from orchestrator.cluster.pool import WorkerPool
from orchestrator.cluster.remote import Remote
from orchestrator.data.samples import Inputs
from orchestrator.forecast.costs import CostModel
from orchestrator.forecast.hardware import Hardware
from orchestrator.forecast.workload import workload_of
from orchestrator.planning.plan import Plan
from workers.passes.calibration import CalibrationPass
from workers.passes.snapshots.saver import Pace, Saved
from workers.protocol import BlockResult, Task

SnapshotFiles = dict[int, Saved]  # by the number of the micro-batch


class Snapshot(NamedTuple):
    """A block's inputs, as each worker saved them. A part is None if it was not written."""

    block: int
    parts: list[SnapshotFiles | None]


@dataclass(frozen=True, kw_only=True)
class BlockRange:
    """Consecutive blocks that are taken in one go, from the first block or from a snapshot."""

    start: int  # the block whose inputs are known
    wanted: list[int]  # the others are committed, and are run only for their outputs
    committed: Mapping[int, BlockResult]
    folder: Path  # of snapshots
    inputs: SnapshotFiles | None  # of `start`; None for the first block
    pace: Pace | None  # None: no snapshots are taken
    saves_end: bool  # a later run goes on from `end`

    @property
    def end(self) -> int:
        return self.wanted[-1] + 1

    def saves_before(self, index: int) -> bool:
        return self.pace is not None and index > self.start

    def drops_outputs(self, index: int) -> bool:
        return index == self.end - 1 and not self.saves_end

    def begin(self, role: Remote[Any], shares: Mapping[int, Mapping[int, Inputs | None]]) -> None:
        """Give each rank its micro-batches, by number. One that is None is only in snapshots."""
        if self.pace is not None:
            role.call_all(CalibrationPass.enable_snapshots, self.pace)
        for rank, share in shares.items():
            for number, inputs in share.items():
                if self.inputs is not None:
                    saved = self.inputs[number]
                    role.submit(rank, CalibrationPass.restore, number, self.folder, saved)
                elif inputs is not None:
                    role.submit(rank, CalibrationPass.feed, number, inputs)


class Schedule(ABC):
    """Block `i` is owned by worker `i % workers`, which reads and writes it."""

    name: ClassVar[str]
    cost_model: ClassVar[type[CostModel]]
    extra_snapshot_files: ClassVar[tuple[int, ...]] = ()  # beside those of the micro-batches

    @abstractmethod
    def variants(self, plan: Plan) -> int:
        """2 if the original model's activations are kept beside the compressed one's."""

    @abstractmethod
    def blocks_at_once(self, workers: int) -> int:
        """How many blocks are being solved at the same time."""

    @abstractmethod
    def run(
        self, pool: WorkerPool, plan: Plan, task: Task, batches: list[Inputs], blocks: BlockRange
    ) -> Iterator[BlockResult | Snapshot]:
        """Yield each wanted block's result, and each snapshot, once it is written."""

    def costs(
        self, plan: Plan, dtype: torch.dtype, shapes: list[tuple[int, int]], hardware: Hardware
    ) -> CostModel:
        """`shapes` are the rows and length of each micro-batch."""
        return self.cost_model(workload_of(plan, self.variants(plan), dtype, shapes), hardware)
