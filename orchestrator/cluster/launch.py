"""Launching a job's workers: one in this process, which needs no Ray, or else Ray actors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from orchestrator.base.progress import Progress
from orchestrator.base.settings import Resources
from orchestrator.cluster.pool import InProcessPool, WorkerPool
from workers.runtime.gpus import machine_has_gpus, usable_gpus
from workers.runtime.memory import usable_cores


@contextmanager
def open_pool(
    resources: Resources, say: Callable[[str], None] | None = None
) -> Iterator[WorkerPool]:
    """Yield the pool at once, so that the caller can plan while workers import. Close it after."""
    # The driver's own GPUs, sound or not, mean nothing to a cluster that the job is sent to.
    counts_gpus = resources.address is None and machine_has_gpus()
    size = resources.workers or (counts_gpus and usable_gpus()) or 1
    if size > 1 or resources.address is not None:
        from orchestrator.cluster.ray_pool import ray_pool

        if resources.address is None:
            resources = resources.model_copy(update={"workers": size})
        say = say or Progress(resources.quiet).say
        with ray_pool(resources, max(size, usable_cores()), say) as pool:
            yield pool
        return
    alone = InProcessPool()
    try:
        yield alone
    finally:
        alone.close()
