"""What the forecast asks of a schedule: the memory and time that follow from its order of work."""

from abc import ABC, abstractmethod
from functools import cache, partial
from typing import ClassVar

import torch

from orchestrator.forecast.hardware import DISK_BYTES_PER_S, Hardware, rates_of
from orchestrator.forecast.timing import block_cost
from orchestrator.forecast.workload import BlockWorkload, Workload
from workers.model.experts import ExpertsSpec

TRIANGLE = 0.56  # of a Hessian is stored
_START_ALONE_S = 6.0
_START_ON_RAY_S = 12.0
_NEAR_BEST = 1.1
_MOST_WORKERS = 1024


class CostModel(ABC):
    """One schedule's costs for a workload on some hardware. Bytes are of one worker."""

    # Of a CPU worker's heap that glibc keeps once it is freed: blocks of under 32 MiB.
    kept_heap_share: ClassVar[float]

    def __init__(self, workload: Workload, hardware: Hardware) -> None:
        self.workload = workload
        self.hardware = hardware
        self.workers = len(hardware.places)
        self.device = torch.device("cpu" if hardware.is_cpu else "cuda")
        self._rates = rates_of(hardware.device, hardware.threads)
        self._cost = cache(partial(block_cost, workload, rates=self._rates))

    @abstractmethod
    def share(self, count: int) -> int:
        """The most that one worker has of a block's micro-batches or experts."""

    @abstractmethod
    def blocks_onloaded(self) -> int:
        """2 if a worker has a next block to prefetch."""

    @abstractmethod
    def experts_onloaded(self, spec: ExpertsSpec) -> int:
        """How many experts a worker holds, those that it prefetches included."""

    @abstractmethod
    def hidden_states(self, block: BlockWorkload) -> float:
        """For each of a worker's tokens, how many must be kept between forwards."""

    @abstractmethod
    def recomputable_elements(self, block: BlockWorkload) -> int:
        """For each of a worker's tokens, what is kept too if memory has room."""

    @abstractmethod
    def statistics_bytes(self, block: BlockWorkload, hessians: list[int]) -> float:
        """What stays on the device while a block is solved, given its whole Hessians' bytes."""

    @abstractmethod
    def expert_token_bytes(self, spec: ExpertsSpec, count: int) -> int:
        """What would be kept of the tokens of `count` experts at a time, if there were room."""

    @abstractmethod
    def network_bytes(self) -> int:
        """Between all of two or more workers."""

    @abstractmethod
    def block_seconds(self, workers: int) -> float:
        """For all blocks, on nodes like the hardware's."""

    def blocks_per_worker(self) -> list[int]:
        blocks = len(self.workload.blocks)
        return [len(range(rank, blocks, self.workers)) for rank in range(self.workers)]

    def link_among(self, workers: int) -> float:
        """Bytes a second between two of so many workers."""
        link = self._rates.local_bytes if workers > 1 else float("inf")
        return min(link, self.hardware.link) if workers > self.hardware.per_node else link

    def seconds(self, workers: int) -> float:
        workload = self.workload
        written = sum(block.output_bytes for block in workload.blocks) + workload.rest_bytes
        export = (workload.rest_bytes + written) / DISK_BYTES_PER_S  # copying, and reading all back
        start = _START_ALONE_S if workers == 1 else _START_ON_RAY_S
        return start + self.block_seconds(workers) + export

    def useful_workers(self) -> int:
        """The fewest that come within a tenth of the best time that any number would."""
        counts = sorted({round(1.2**step) for step in range(39)} | {2**n for n in range(11)})
        times = {count: self.seconds(count) for count in counts if count <= _MOST_WORKERS}
        return min(count for count in times if times[count] <= _NEAR_BEST * min(times.values()))
