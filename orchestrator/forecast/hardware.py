"""The workers that a forecast is for, their assumed rates, and how busy some work keeps them."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

from orchestrator.base.gpus import GPUS, Rates, gpu_like
from workers.runtime.budget import Budget

LINK_BYTES_PER_S = 3e9  # between nodes, unless told: 25 Gbit/s
DISK_BYTES_PER_S = 1e9  # of a node, unless told, as is the next
DOWNLOAD_BYTES_PER_S = 5e8
Ranks = tuple[int, ...]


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

    def nodes_of(self, ranks: Ranks) -> set[str]:
        return {self.places[rank].node for rank in ranks}

    @cached_property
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


class Usage:
    """Adds up what one phase of a job takes of each resource.

    The resources work side by side, so the phase takes as long as the busiest one. Each method
    takes the `ranks` that share the work evenly, and the bytes of all of them together.
    """

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self.moved: defaultdict[str, float] = defaultdict(float)  # bytes, by the plan's keys
        # Seconds, by the resource and by the node or the group of workers that it belongs to.
        self._busy: defaultdict[tuple[str, str | Ranks], float] = defaultdict(float)

    def compute(self, ranks: Ranks, seconds: float, launches: int = 0) -> None:
        """Each of the workers computes for so many `seconds`, and launches so many kernels."""
        self._busy["compute", ranks] += seconds
        self._busy["kernel launches", ranks] += launches / self._hardware.rates.launches

    def copy(self, ranks: Ranks, nbytes: float) -> None:
        """Count copies between host and GPU memory."""
        self.moved["bus_bytes"] += 0 if self._hardware.is_cpu else nbytes
        self._busy["the bus", ranks] += nbytes / len(ranks) / self._hardware.bus

    def send(self, ranks: Ranks, nbytes: float, to: Ranks = ()) -> None:
        """Count what the workers send each other, or `to` others."""
        if to == ranks:
            return
        hardware = self._hardware
        self.moved["network_bytes"] += nbytes
        each = nbytes / len(ranks)
        if len(hardware.nodes_of(ranks + to)) == 1:
            self._busy["the links inside a node", ranks] += each / hardware.rates.local_bytes
        else:  # in a collective, one worker's share leaves each node; else all that it has
            self._busy["the link between nodes", ranks] += (nbytes if to else each) / hardware.link

    def disk(self, ranks: Ranks, read: float = 0, written: float = 0, cached: float = 0) -> None:
        """`cached` are further reads, which the page cache serves and which take no time."""
        self.moved["disk_read_bytes"] += read + cached
        self.moved["disk_write_bytes"] += written
        nodes = self._hardware.nodes_of(ranks)
        for node in nodes:
            self._busy["the disk", node] += (read + written) / len(nodes) / self._hardware.disk

    def download(self, ranks: Ranks, nbytes: float) -> None:
        """Each node downloads the whole of the files that it has a part in."""
        for node in self._hardware.nodes_of(ranks):
            self._busy["the download", node] += nbytes / self._hardware.download

    def seconds(self, doubled: str | None = None) -> float:
        """Return the phase's time, or what it would be with the resource `doubled` in speed."""
        times = (seconds / (1 + (name == doubled)) for (name, _), seconds in self._busy.items())
        return max(times, default=0.0)

    @property
    def resources(self) -> set[str]:
        return {name for name, _ in self._busy}
