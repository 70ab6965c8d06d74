"""This process's time in a Ray cluster, and the workers that it has there."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import ray

from orchestrator.base.settings import Resources
from orchestrator.cluster.embedded import embedded_ray
from orchestrator.cluster.imports import importing_in_background
from orchestrator.cluster.joining import joined_ray
from orchestrator.cluster.membership import Membership
from orchestrator.cluster.ray_pool import RayPool


@contextmanager
def on_ray(address: str | None, cpus: int) -> Iterator[None]:
    """The cluster that this process has already joined, else the one named, else its own."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.enter_context(embedded_ray(cpus) if address is None else joined_ray(address))
        yield


@contextmanager
def ray_pool(resources: Resources, cpus: int, say: Callable[[str], None]) -> Iterator[RayPool]:
    membership = Membership()
    with membership.guarding(), ExitStack() as stack:
        with importing_in_background():
            stack.enter_context(on_ray(resources.address, cpus))
            stack.enter_context(membership.polling())
            pool = RayPool(resources, say, membership)
            stack.callback(pool.close)
        yield pool
