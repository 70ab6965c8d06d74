"""The workers that a forecast is for, and the rates that it assumes of them."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from workers.errors import InputError
from workers.runtime.budget import Budget

GIB = 1 << 30
LINK_BYTES_PER_S = 3e9  # between nodes, unless told: 25 Gbit/s
DISK_BYTES_PER_S = 1e9  # of a node, unless told, as is the next
DOWNLOAD_BYTES_PER_S = 5e8


class Rates(NamedTuple):
    """Per second, as sustained."""

    products: float  # operations in the compute type
    solver: float  # operations in float32
    searched: float  # weights whose scales are searched
    columns: float  # that the solver rounds one after another
    local_bytes: float  # between two workers of a node


class Gpu(NamedTuple):
    memory: int
    tensor_tflops: float  # dense bfloat16, from the maker's data sheet, as are the next
    float32_tflops: float
    bus_gigabytes: float = 32  # a second and each way: PCIe 4 by 16

    @property
    def rates(self) -> Rates:
        """Half of the sheet's figures. These have not been measured."""
        return Rates(self.tensor_tflops * 5e11, self.float32_tflops * 5e11, 1e10, 2e5, 2e10)


GPUS = {
    "a10": Gpu(22 * GIB, 125, 31),
    "a100-40": Gpu(39 * GIB, 312, 19.5),
    "a100": Gpu(79 * GIB, 312, 19.5),
    "b200": Gpu(178 * GIB, 2250, 75, 64),
    "h100": Gpu(79 * GIB, 989, 67, 64),
    "h200": Gpu(139 * GIB, 989, 67, 64),
    "l4": Gpu(22 * GIB, 121, 30),
    "l40s": Gpu(44 * GIB, 362, 91),
}


def gpu_like(device: str) -> str:
    """The known GPU that a device's name means. An unknown one is taken for an A100."""
    name = max((name for name in GPUS if name in device.lower()), key=len, default="a100")
    return "a100-40" if name == "a100" and "40" in device else name


def known_gpu(name: str) -> Gpu:
    if name not in GPUS:
        raise InputError(f"no GPU is called {name!r}; the plan knows {', '.join(GPUS)}")
    return GPUS[name]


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
