"""The hardware that a job would get: described by flags, found here, or told by its workers."""

import shutil
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from orchestrator.base.gpus import GIB, GPUS, gpu_like
from orchestrator.base.settings import PlanRequest
from orchestrator.cluster.pool import WorkerPool
from orchestrator.forecast.hardware import Hardware, WorkerHardware
from workers.cuda.memory import free_bytes
from workers.errors import InputError
from workers.runtime.budget import Budget
from workers.runtime.gpus import usable_gpus
from workers.runtime.memory import free_host_bytes, usable_cores

_GPUS_PER_NODE = 8
_CORES_PER_GPU = 8
_HOST_PER_WORKER = 128 * GIB
_CROWDING = 2  # workers to a core, past which another machine must be meant


def of_pool(pool: WorkerPool) -> Hardware:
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


def asked_about(job: PlanRequest) -> tuple[Hardware, list[str]]:
    """The hardware, and why the workers could not be placed on it. No worker is started."""
    if job.gpu is not None or job.nodes is not None:
        return _described(job), []
    return (_this_machine(job), []) if job.address is None else _cluster(job)


def implied_gpu(job: PlanRequest) -> str | None:
    """The GPU to plan for, if the workers or their budgets are plainly not this machine's."""
    import torch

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


def _hardware(
    job: PlanRequest, device: str, threads: int, places: list[WorkerHardware]
) -> Hardware:
    hardware = Hardware.of(device, job.threads or threads, places)
    given = {"link": job.link, "disk": job.disk, "download": job.download}
    rates: dict[str, Any] = {name: rate for name, rate in given.items() if rate is not None}
    return replace(hardware, **rates)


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
    return _hardware(job, job.gpu or "cpu", _CORES_PER_GPU, places)


def _this_machine(job: PlanRequest) -> Hardware:
    import torch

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
    return _hardware(job, device, max(1, usable_cores() // workers), [place] * workers)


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
    return _hardware(job, name if request.gpus else "cpu", placed.threads, places), lacking


def free_disk(path: Path) -> int:
    """On the disk where this folder is or would be."""
    return shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists())).free
