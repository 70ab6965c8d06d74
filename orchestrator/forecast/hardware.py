"""The hardware that a job would get, described or discovered, and its assumed rates."""

import math
import shutil
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import psutil
import torch

from orchestrator.base.gpus import GIB, GPUS, Rates, gpu_like
from orchestrator.base.settings import PlanRequest
from orchestrator.cluster.pool import WorkerPool
from workers.cuda.device import free_bytes
from workers.errors import InputError
from workers.runtime.device import Budget
from workers.runtime.machine import free_host_bytes, usable_cores, usable_gpus

DOWNLOAD_BYTES_PER_S = 5e8  # of a node, unless told
Ranks = tuple[int, ...]
_GPUS_PER_NODE = 8
_CORES_PER_GPU = 8
_HOST_PER_WORKER = 128 * GIB
_CROWDING = 2  # workers to a core, past which another machine must be meant


@dataclass(frozen=True, kw_only=True)
class WorkerHardware:
    """One worker's node and memory. What is free is None where it is not known."""

    node: str
    budget: Budget
    device_free: int | None = None
    host_free: int | None = None  # on its node, as is the next
    scratch_free: int | None = None


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The workers of a job, and the rates at which they compute and move bytes."""

    device: str
    places: list[WorkerHardware]
    rates: Rates
    # In bytes a second. A node's workers share all but the bus.
    bus: float
    link: float = 3e9  # between nodes: 25 Gbit/s
    disk: float = 1e9
    download: float = math.inf  # infinite if the model is on the nodes' disks

    @staticmethod
    def of(device: str, threads: int, places: list[WorkerHardware]) -> "Hardware":
        """Give workers the assumed rates of a GPU's name, or of "cpu" with so many `threads`."""
        if device == "cpu":  # measured on one AVX2 core
            rates = Rates(6.5e10 * threads, 5e10 * threads, 2.5e7 * threads, 4e4, 1.5e9)
            return Hardware(device=device, places=places, rates=rates, bus=math.inf)
        gpu = GPUS[gpu_like(device)]
        return Hardware(device=device, places=places, rates=gpu.rates, bus=gpu.bus_gigabytes * 5e8)

    def resized(self, workers: int) -> "Hardware":
        """Return hardware with so many workers, on nodes like these."""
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
        """The smallest budgets that any worker has."""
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
        """Count so many `seconds` of compute and so many kernel launches on each worker."""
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
        """Count disk traffic. `cached` are further reads, which the page cache serves at once."""
        self.moved["disk_read_bytes"] += read + cached
        self.moved["disk_write_bytes"] += written
        nodes = self._hardware.nodes_of(ranks)
        for node in nodes:
            self._busy["the disk", node] += (read + written) / len(nodes) / self._hardware.disk

    def download(self, ranks: Ranks, nbytes: float) -> None:
        """Count a download. Each node fetches the whole of the files that it has a part in."""
        for node in self._hardware.nodes_of(ranks):
            self._busy["the download", node] += nbytes / self._hardware.download

    def seconds(self, doubled: str | None = None) -> float:
        """Return the phase's time, or what it would be with the resource `doubled` in speed."""
        times = (seconds / (1 + (name == doubled)) for (name, _), seconds in self._busy.items())
        return max(times, default=0.0)

    @property
    def resources(self) -> set[str]:
        return {name for name, _ in self._busy}


def pool_hardware(pool: WorkerPool) -> Hardware:
    """Return the hardware that running workers have reported."""
    places = [
        WorkerHardware(
            node=slot.host if slot.node else "",
            budget=budget,
            device_free=facts.device_bytes,
            host_free=facts.host_bytes,
            scratch_free=facts.scratch_bytes,
        )
        for slot, budget, facts in zip(pool.slots(), pool.budgets, pool.facts, strict=True)
    ]
    return Hardware.of(pool.device, pool.facts[0].threads, places)


def planned_hardware(job: PlanRequest) -> tuple[Hardware, list[str]]:
    """Return the hardware to plan for, and why the workers could not be placed on it.

    It is described by flags, or is the cluster at the address, or this machine. No worker starts.
    """
    problems: list[str] = []
    if job.gpu is not None or job.nodes is not None:
        hardware = _described(job)
    elif job.address is None:
        hardware = _this_machine(job)
    else:
        hardware, problems = _cluster(job)
    rates = job.model_dump(include={"link", "disk", "download"}, exclude_none=True)
    return replace(hardware, **rates), problems


def implied_gpu(job: PlanRequest) -> str | None:
    """Name the GPU to plan for, if the workers or their budgets are plainly not this machine's."""
    if job.gpu or job.address or job.device == "cpu" or (job.nodes and job.device == "auto"):
        return None
    workers = job.workers or 1
    gpus = usable_gpus()
    if gpus:
        return gpu_like(torch.cuda.get_device_name(0)) if workers > gpus else None
    asked = workers * (job.device_memory or 0)
    fits = workers <= _CROWDING * usable_cores() and asked <= psutil.virtual_memory().total
    if fits and job.device == "auto":
        return None
    wanted = job.device_memory or GPUS["h100"].memory
    return min(GPUS, key=lambda name: (abs(GPUS[name].memory - wanted), -GPUS[name].tensor_tflops))


def free_disk(path: Path) -> int:
    """Return the free bytes of the disk where this folder is or would be."""
    return shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists())).free


def _budget(job: PlanRequest, gpu: int | None, share: int) -> Budget:
    return Budget.within(gpu, share, job.device_memory, job.host_memory)


def _described(job: PlanRequest) -> Hardware:
    gpu = None if job.gpu is None else max(GPUS[job.gpu].memory, job.device_memory or 0)
    workers = job.workers or (job.nodes or 1) * (_GPUS_PER_NODE if gpu else 1)
    nodes = job.nodes or -(-workers // _GPUS_PER_NODE)
    if nodes > workers:
        raise InputError(f"{workers} workers cannot fill {nodes} nodes")
    budget = _budget(job, gpu, _HOST_PER_WORKER)
    places = [
        WorkerHardware(node=f"node {rank * nodes // workers}", budget=budget, device_free=gpu)
        for rank in range(workers)
    ]
    return Hardware.of(job.gpu or "cpu", job.threads or _CORES_PER_GPU, places)


def _this_machine(job: PlanRequest) -> Hardware:
    gpus = 0 if job.device == "cpu" else usable_gpus()
    out = job.out if isinstance(job.out, Path) else None
    workers = job.workers or gpus or 1
    free = free_host_bytes()
    gpu = free_bytes(torch.device("cuda", 0)) if gpus else None
    place = WorkerHardware(
        node="",
        budget=_budget(job, gpu, free // workers),
        device_free=gpu,
        host_free=free,
        scratch_free=free_disk(job.scratch_dir or out or Path(tempfile.gettempdir())),
    )
    device = torch.cuda.get_device_name(0) if gpus else "cpu"
    return Hardware.of(device, job.threads or max(1, usable_cores() // workers), [place] * workers)


def _cluster(job: PlanRequest) -> tuple[Hardware, list[str]]:
    from orchestrator.cluster import nodes, placement
    from orchestrator.cluster.ray_session import on_ray

    with on_ray(job.address, 0):
        found = nodes.list_nodes()
        request = nodes.request_for(job)
    placed = placement.place_workers(found, request)
    lacking = []
    if placed is None:  # plan for more nodes like the largest
        lacking = [placement.shortage(found, request)]
        count = placement.count_of(found, request)
        like = max(found, key=lambda node: (node.all_gpus, node.all_cpus))
        each = max(1, like.all_gpus or like.all_cpus // (job.threads or 1))
        placed = placement.Placement([replace(like, id=str(at // each)) for at in range(count)], 1)
    name = gpu_like(placed.nodes[0].accelerator or "")
    gpu = GPUS[name].memory if request.gpus else None
    neighbours = Counter(placed.nodes)
    places = [
        WorkerHardware(node=node.id[:8], budget=_budget(job, gpu, node.memory // neighbours[node]))
        for node in placed.nodes
    ]
    device = name if request.gpus else "cpu"
    return Hardware.of(device, job.threads or placed.threads, places), lacking
