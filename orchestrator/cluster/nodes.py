"""Asking a Ray cluster what it has, and waiting for it to have room."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, TypeVar

import ray
from ray.util.placement_group import remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.base.progress import duration
from orchestrator.base.settings import Resources
from orchestrator.cluster import autoscaler
from orchestrator.cluster.placement import (
    Node,
    Placement,
    ResourceRequest,
    capacity,
    count_of,
    place_workers,
    shortage,
)
from orchestrator.cluster.ray_compat import draining_nodes, free_resources
from workers.errors import InputError, RunError

WAIT_S = 20
AUTOSCALING_WAIT_S = 1800
_SETTLE_S = 15  # for Ray to take back what ended actors held
_FREED_S = 3
_POLL_S = 0.2
_REMIND_S = 15
_FETCH_S = 0.1  # for a result that is ready
Key = TypeVar("Key")


def list_nodes() -> list[Node]:
    """Those that are alive, and not about to end."""
    free = free_resources()
    draining = draining_nodes()
    ours = ray.get_runtime_context().get_node_id()
    return [
        Node(
            id=(id_ := node["NodeID"]),
            host=node["NodeManagerAddress"],
            cpus=int(free.get(id_, {}).get("CPU", 0)),
            gpus=int(free.get(id_, {}).get("GPU", 0)),
            all_cpus=int(node["Resources"].get("CPU", 0)),
            all_gpus=int(node["Resources"].get("GPU", 0)),
            memory=int(node["Resources"].get("memory", 0)),
            accelerator=node["Labels"].get("ray.io/accelerator-type"),
            is_drivers=id_ == ours,
        )
        for node in ray.nodes()
        if node["Alive"] and node["NodeID"] not in draining
    ]


def on_node(node: Node) -> Any:
    return NodeAffinitySchedulingStrategy(node.id, soft=False)


def answers(calls: Mapping[Key, Any], timeout: float) -> dict[Key, Any]:
    """Wait for calls that run on several nodes at once, of which any may fail or hang.

    Args:
        calls: Ray's reference for each call.
        timeout: The seconds to wait for all of them together.

    Returns each call's result, or the exception that stands for it.
    """
    ray.wait(list(calls.values()), num_returns=len(calls), timeout=timeout)
    found = {}
    for key, call in calls.items():
        try:
            found[key] = ray.get(call, timeout=_FETCH_S)
        except (ray.exceptions.RayError, RunError) as error:
            found[key] = error
    return found


def request_for(resources: Resources) -> ResourceRequest:
    """GPUs, if the cluster has some or is known to be able to add them."""
    gpus = resources.device == "cuda"
    if resources.device == "auto":
        may_grow = resources.address is not None and autoscaler.largest_size()["GPU"]
        gpus = bool(ray.cluster_resources().get("GPU") or may_grow)
    return ResourceRequest(workers=resources.workers, threads=resources.threads, gpus=gpus)


def wait_for_room(
    request: ResourceRequest,
    deadline: float | None,
    say: Callable[[str], None],
    usable: Callable[[], list[Node]] = list_nodes,
    takes_gpus: bool = False,
) -> Placement:
    """If it `takes_gpus`, a request for CPUs becomes one for the GPUs of a node that joins."""
    started = time.monotonic()
    reminded = -float("inf")
    with ExitStack() as stack:
        demand = autoscaler.demand(replace(request, workers=count_of(usable(), request)))
        stack.callback(remove_placement_group, demand)
        growing = _can_grow(usable(), request)
        while True:
            nodes = usable()
            if takes_gpus and any(node.all_gpus for node in nodes):
                request = replace(request, gpus=True)
            if demand is not None and (place_workers(nodes, request) or demand.wait(_POLL_S)):
                stack.close()  # free the reservation: `place_workers` chooses the nodes
                demand = None
                nodes = _once_freed(usable)
            if (placement := place_workers(nodes, request)) is not None:
                return placement
            waited = time.monotonic() - started
            limit = (AUTOSCALING_WAIT_S if growing else WAIT_S) if deadline is None else deadline
            if waited > limit:
                raise InputError(
                    f"{shortage(nodes, request)}. After {duration(waited)} there is no more; lower "
                    "--workers or --threads, add nodes, or give a longer --wait"
                )
            if waited - reminded > _REMIND_S and (growing or waited > 1):
                whom = "the autoscaler" if growing else "room"
                left = duration(limit - waited)
                say(f"waiting up to {left} for {whom}: {shortage(nodes, request)}")
                reminded = waited
            time.sleep(_POLL_S)


def _once_freed(usable: Callable[[], list[Node]]) -> list[Node]:
    """Ray shows a reservation as taken for a moment more, and the job would start that short."""
    deadline = time.monotonic() + _FREED_S
    while True:
        time.sleep(_POLL_S)
        nodes = usable()
        if all(node == node.emptied() for node in nodes) or time.monotonic() > deadline:
            return nodes


def what_is_left(
    request: ResourceRequest, timeout: float, usable: Callable[[], list[Node]]
) -> tuple[list[Node], ResourceRequest]:
    """The nodes that still answer, and as many of the workers as those can take."""
    alive = {node.id for node in _answering(usable(), timeout)}
    deadline = time.monotonic() + _SETTLE_S
    while True:
        nodes = [node for node in usable() if node.id in alive]
        emptied = [node.emptied() for node in nodes]
        most = min(count_of(nodes, request), capacity(emptied, request))
        free = capacity(nodes, request)
        if free >= most or time.monotonic() > deadline:
            return nodes, replace(request, workers=max(1, min(most, free)))
        time.sleep(_POLL_S)


def _answering(nodes: list[Node], timeout: float) -> list[Node]:
    """Ray takes a minute to give up on a frozen node, and would place actors on it meanwhile."""
    probe = ray.remote(num_cpus=0, max_retries=0)(lambda: None)
    others = [node for node in nodes if not node.is_drivers]
    calls = {node: probe.options(scheduling_strategy=on_node(node)).remote() for node in others}
    found = answers(calls, timeout)
    return [node for node in nodes if not isinstance(found.get(node), Exception)]


def _can_grow(nodes: list[Node], request: ResourceRequest) -> bool:
    """Whether an autoscaler may add nodes, and enough of them for the request."""
    count = request.workers or 1
    if request.gpus:
        wanted = max(count, sum(node.all_gpus for node in nodes) + 1)
    else:
        wanted = max(count * (request.threads or 1), sum(node.all_cpus for node in nodes) + 1)
    largest = autoscaler.largest_size()["GPU" if request.gpus else "CPU"]
    return largest >= wanted or autoscaler.is_hidden()
