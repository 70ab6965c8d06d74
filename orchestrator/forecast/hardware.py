"""The workers that a forecast is for, and the rates that it assumes of them."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

from orchestrator.base.gpus import GPUS, Rates, gpu_like
from workers.runtime.budget import Budget

LINK_BYTES_PER_S = 3e9  # between nodes, unless told: 25 Gbit/s
DISK_BYTES_PER_S = 1e9  # of a node, unless told, as is the next
DOWNLOAD_BYTES_PER_S = 5e8


@dataclass(frozen=True, kw_only=True)
class WorkerHardware:
    """One worker. What is free is None where it is not known."""

    node: str
    budget: Budget
    device_free: int | None = None
    host_free: int | None = None  # on its node, as is the next
    scratch_free: int | None = None


@dataclass(frozen=True, kw_only=True)
class Hardware:
    device: str
    places: list[WorkerHardware]
    rates: Rates
    # In bytes a second. A node's workers share all but the bus.
    bus: float
    link: float = LINK_BYTES_PER_S
    disk: float = DISK_BYTES_PER_S
    download: float = math.inf  # infinite if the model is on the nodes' disks

    @staticmethod
    def of(device: str, threads: int, places: list[WorkerHardware]) -> "Hardware":
        if device == "cpu":  # measured on one AVX2 core
            rates = Rates(6.5e10 * threads, 5e10 * threads, 2.5e7 * threads, 4e4, 1.5e9)
            return Hardware(device=device, places=places, rates=rates, bus=math.inf)
        gpu = GPUS[gpu_like(device)]
        return Hardware(device=device, places=places, rates=gpu.rates, bus=gpu.bus_gigabytes * 5e8)

    def resized(self, workers: int) -> "Hardware":
        """With so many workers, on nodes like these."""
        size = self.per_node
        like = replace(self.places[0], budget=self.budget)
        return replace(self, places=[replace(like, node=str(at // size)) for at in range(workers)])

    @property
    def nodes(self) -> int:
        return len({place.node for place in self.places})

    @property
    def is_cpu(self) -> bool:
        return self.device == "cpu"

    @cached_property
    def per_node(self) -> int:
        return max(Counter(place.node for place in self.places).values())

    @cached_property
    def budget(self) -> Budget:
        """The least that any worker has."""
        budgets = [place.budget for place in self.places]
        return Budget(min(each.device for each in budgets), min(each.host for each in budgets))
