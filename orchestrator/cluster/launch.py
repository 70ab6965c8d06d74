"""Launching a job's workers: one in this process, which needs no Ray, or else Ray actors."""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar

from orchestrator.base.progress import Progress
from orchestrator.base.settings import Resources
from orchestrator.cluster.pool import InProcessPool, WorkerPool
from workers.errors import InputError
from workers.runtime.machine import (
    machine_has_gpus,
    total_host_bytes,
    usable_cores,
    usable_gpus,
    why_gpus_are_idle,
)

_LEAST_WORKER_BYTES = 512 << 20  # a process that has imported torch, transformers and Ray
_make_pool: ContextVar[Callable[[], InProcessPool] | None] = ContextVar("make_pool", default=None)


@contextmanager
def pools_from(make: Callable[[], InProcessPool]) -> Iterator[None]:
    """Jobs that start meanwhile run on pools from `make`, as the rehearsal's do."""
    token = _make_pool.set(make)
    try:
        yield
    finally:
        _make_pool.reset(token)


@contextmanager
def open_pool(
    resources: Resources, say: Callable[[str], None] | None = None
) -> Iterator[WorkerPool]:
    """Yield the pool at once, so that the caller can plan while workers import. Close it after."""
    if (make := _make_pool.get()) is not None:
        with closing(make()) as given:
            yield given
        return
    # The driver's own GPUs, sound or not, mean nothing to a cluster that the job is sent to.
    if resources.address is None:
        resources = _for_this_machine(resources)
    if resources.address is not None or resources.workers != 1:
        from orchestrator.cluster.ray_session import ray_pool

        say = say or Progress(resources.quiet).say
        with ray_pool(resources, max(resources.workers or 1, usable_cores()), say) as pool:
            yield pool
        return
    with closing(InProcessPool(on_cpu=resources.device == "cpu")) as alone:
        yield alone


def _for_this_machine(resources: Resources) -> Resources:
    """With the number of its workers, unless it needs the GPUs of the caller's own cluster."""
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
