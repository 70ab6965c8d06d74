"""The hardware that a job would get: described by flags, found here, or told by its workers."""

import shutil
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import psutil

from orchestrator.cluster.crew import Crew
from orchestrator.forecast.hardware import (
    GIB,
    GPUS,
    LINK_BYTES_PER_S,
    Hardware,
    Place,
    gpu_like,
    known_gpu,
)
from orchestrator.settings import Inquiry
from workers.device import Budget
from workers.errors import InputError
from workers.memory import free_host_bytes, usable_cores
from workers.runtime.gpus import usable_gpus

_GPUS_PER_NODE, _CORES_PER_GPU, _HOST_PER_WORKER = 8, 8, 128 * GIB
_CROWDING = 2  # workers to a core, past which another machine must be meant


def of_crew(crew: Crew) -> Hardware:
    places = [
        Place(
            node=seat.host if seat.node else "",
            budget=budget,
            device_free=facts.device_bytes,
            host_free=facts.host_bytes,
            scratch_free=facts.scratch_bytes,
        )
        for seat, budget, facts in zip(crew.seats(), crew.budgets, crew.facts, strict=True)
    ]
    return Hardware(device=crew.device, threads=crew.facts[0].threads, places=places)


def asked_about(job: Inquiry) -> tuple[Hardware, list[str]]:
    """The hardware, and why the workers could not be placed on it. No worker is started."""
    if job.gpu is not None or job.nodes is not None:
        return _described(job), []
    return (_this_machine(job), []) if job.address is None else _cluster(job)


def implied_gpu(job: Inquiry) -> str | None:
    """The GPU to plan for, if the workers or their budgets are plainly not this machine's."""
    import torch

    if job.gpu or job.nodes or job.address:
        return None
    workers, gpus = job.workers or 1, usable_gpus()
    if gpus:
        return gpu_like(torch.cuda.get_device_name(0)) if workers > gpus else None
    asked = workers * (job.device_memory or 0)
    if workers <= _CROWDING * usable_cores() and asked <= psutil.virtual_memory().total:
        return None
    wanted = job.device_memory or GPUS["h100"].memory
    return min(GPUS, key=lambda name: (abs(GPUS[name].memory - wanted), -GPUS[name].tensor_tflops))


def _hardware(job: Inquiry, device: str, threads: int, places: list[Place]) -> Hardware:
    link = job.link or LINK_BYTES_PER_S
    return Hardware(device=device, threads=job.threads or threads, places=places, link=link)


def _budget(job: Inquiry, gpu: int | None, share: int) -> Budget:
    return Budget.within(gpu, share, job.device_memory, job.host_memory)


def _described(job: Inquiry) -> Hardware:
    gpu = None if job.gpu is None else max(known_gpu(job.gpu).memory, job.device_memory or 0)
    workers = job.workers or (job.nodes or 1) * (_GPUS_PER_NODE if gpu else 1)
    nodes = job.nodes or -(-workers // _GPUS_PER_NODE)
    if nodes > workers:
        raise InputError(f"{workers} workers cannot fill {nodes} nodes")
    budget = _budget(job, gpu, _HOST_PER_WORKER)
    places = [
        Place(node=f"node {rank * nodes // workers}", budget=budget, device_free=gpu)
        for rank in range(workers)
    ]
    return _hardware(job, job.gpu or "cpu", _CORES_PER_GPU, places)


def _this_machine(job: Inquiry) -> Hardware:
    import torch

    gpus = usable_gpus()
    workers, free = job.workers or gpus or 1, free_host_bytes()
    gpu = torch.cuda.mem_get_info(0)[0] if gpus else None
    place = Place(
        node="",
        budget=_budget(job, gpu, free // workers),
        device_free=gpu,
        host_free=free,
        scratch_free=free_disk(job.scratch_dir or job.out or Path(tempfile.gettempdir())),
    )
    device = torch.cuda.get_device_name(0) if gpus else "cpu"
    return _hardware(job, device, max(1, usable_cores() // workers), [place] * workers)


def _cluster(job: Inquiry) -> tuple[Hardware, list[str]]:
    from orchestrator.cluster import nodes, placement
    from orchestrator.cluster.actors import on_ray

    with on_ray(job.address, 0):
        found, wish = nodes.list_nodes(), nodes.wish_for(job.workers, job.threads)
    layout, lacking = placement.lay_out(found, wish), []
    if layout is None:  # plan for more nodes like the largest
        lacking, count = [placement.shortage(found, wish)], placement.count_of(found, wish)
        like = max(found, key=lambda node: (node.all_gpus, node.all_cpus))
        each = max(1, like.all_gpus or like.all_cpus // (job.threads or 1))
        layout = placement.Layout([replace(like, id=str(at // each)) for at in range(count)], 1)
    name = gpu_like(layout.nodes[0].accelerator or "")
    gpu, neighbours = GPUS[name].memory if wish.gpus else None, Counter(layout.nodes)
    places = [
        Place(node=node.id[:8], budget=_budget(job, gpu, node.memory // neighbours[node]))
        for node in layout.nodes
    ]
    return _hardware(job, name if wish.gpus else "cpu", layout.threads, places), lacking


def free_disk(path: Path) -> int:
    """On the disk where this folder is or would be."""
    return shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists())).free
