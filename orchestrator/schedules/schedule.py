"""What every schedule offers a run: which workers take which blocks, and what that costs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

import torch

from orchestrator.cluster.pool import WorkerPool
from orchestrator.cluster.remote import Remote
from orchestrator.data.samples import Inputs
from orchestrator.forecast.costs import CostModel
from orchestrator.forecast.hardware import Hardware
from orchestrator.forecast.workload import Workload, workload_of
from orchestrator.planning.plan import Plan
from workers.passes.loop import BlockLoop, Work
from workers.protocol import Task
from workers.storage.saved import Saved

SnapshotFiles = dict[int, Saved]  # by the number of the micro-batch


class Snapshot(NamedTuple):
    """A block's inputs, as each worker saved them. A part is None if it was not written."""

    block: int
    parts: list[SnapshotFiles | None]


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
    def assign(
        self, pool: WorkerPool, task: Task, work: Work, batches: list[Inputs]
    ) -> tuple[Remote[BlockLoop], Mapping[int, Sequence[int]]]:
        """Make the block loop on every worker.

        Returns it, and by rank the micro-batches whose tokens are fed to the first block.
        """

    @abstractmethod
    def costs(self, workload: Workload, hardware: Hardware) -> CostModel:
        """Its memory and time."""

    def workload(self, plan: Plan, dtype: torch.dtype, shapes: list[tuple[int, int]]) -> Workload:
        """`shapes` are the rows and length of each micro-batch."""
        return workload_of(plan, self.variants(plan), dtype, shapes)
