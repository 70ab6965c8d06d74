"""Launching a job's workers: one in this process, which needs no Ray, or else Ray actors."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, closing

from orchestrator.base.progress import Progress
from orchestrator.base.settings import Resources
from orchestrator.cluster.pool import InProcessPool, WorkerPool
from workers.errors import InputError
from workers.runtime.machine import (
    machine_has_gpus,
    total_host_bytes,
    usable_gpus,
    why_gpus_are_idle,
)

_LEAST_WORKER_BYTES = 512 << 20  # a process that has imported torch, transformers and Ray


def open_pool(
    resources: Resources, say: Callable[[str], None] | None = None
) -> AbstractContextManager[WorkerPool]:
    """Return a context for the pool. It does not wait, so the caller plans while workers import."""
    # The driver's own GPUs, sound or not, mean nothing to a cluster that the job is sent to.
    if resources.address is None:
        resources = _for_this_machine(resources)
    if resources.address is None and resources.workers == 1:
        return closing(InProcessPool(on_cpu=resources.device == "cpu"))
    from orchestrator.cluster.ray_session import ray_pool

    return ray_pool(resources, say or Progress(resources.quiet).say)


def _for_this_machine(resources: Resources) -> Resources:
    """Fill in the number of workers, or the caller's cluster's address if only that has GPUs."""
    ray = sys.modules.get("ray")
    has_joined = ray is not None and ray.is_initialized()
    most = max(1, total_host_bytes() // _LEAST_WORKER_BYTES)
    if not has_joined and (resources.workers or 0) > most:
        raise InputError(
            f"--workers {resources.workers} is more than this machine's memory can start, which is "
            f"at most {most}; give fewer, or --address for a cluster"
        )
    counts_gpus = resources.device == "auto" and not resources.workers and machine_has_gpus()
    gpus = usable_gpus() if counts_gpus or resources.device == "cuda" else 0
    if resources.device == "cuda" and not gpus:
        if ray is not None and has_joined:
            return resources.model_copy(update={"address": ray.get_runtime_context().gcs_address})
        reason = why_gpus_are_idle() or "give --address for a cluster that has or can add some"
        raise InputError(f"--device cuda was given, and this machine has no usable GPU: {reason}")
    return resources.model_copy(update={"workers": resources.workers or gpus or 1})
