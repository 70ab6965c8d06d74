"""Asking a Ray cluster what it has, and waiting for it to have room."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.base.progress import duration
from orchestrator.cluster.placement import (
    Node,
    Placement,
    ResourceRequest,
    capacity,
    count_of,
    place_workers,
    shortage,
)
from orchestrator.cluster.ray_compat import free_resources, largest_size
from workers.errors import InputError

WAIT_S = 20
AUTOSCALING_WAIT_S = 1800
_SETTLE_S = 15  # for Ray to take back what ended actors held
_POLL_S = 0.2
_REMIND_S = 15


def list_nodes() -> list[Node]:
    free = free_resources()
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
        if node["Alive"]
    ]


def on_node(node: Node) -> Any:
    return NodeAffinitySchedulingStrategy(node.id, soft=False)


def request_for(workers: int | None, threads: int | None) -> ResourceRequest:
    gpus = ray.cluster_resources().get("GPU", 0) or largest_size().get("GPU", 0)
    return ResourceRequest(workers=workers, threads=threads, gpus=bool(gpus))


def wait_for_room(
    request: ResourceRequest, deadline: float | None, say: Callable[[str], None]
) -> Placement:
    started = time.monotonic()
    reminded = -float("inf")
    with ExitStack() as stack:
        demand = _demand(replace(request, workers=count_of(list_nodes(), request)))
        stack.callback(remove_placement_group, demand)
        while True:
            if demand is not None and demand.wait(1):
                stack.close()  # free the reservation: `place_workers` chooses the nodes
                demand = None
            time.sleep(_POLL_S)
            nodes = list_nodes()
            # The nodes that join may be the first with GPUs.
            request = replace(request, gpus=request.gpus or any(node.all_gpus for node in nodes))
            if (placement := place_workers(nodes, request)) is not None:
                return placement
            growing = _can_grow(nodes, request)
            waited = time.monotonic() - started
            limit = (AUTOSCALING_WAIT_S if growing else WAIT_S) if deadline is None else deadline
            if waited > limit:
                raise InputError(
                    f"{shortage(nodes, request)}. After {duration(waited)} there is no more; lower "
                    "--workers or --threads, add nodes, or give a longer --wait"
                )
            if waited - reminded > _REMIND_S and waited > 1:
                whom = "the autoscaler" if growing else "room"
                left = duration(limit - waited)
                say(f"waiting up to {left} for {whom}: {shortage(nodes, request)}")
                reminded = waited


def what_is_left(request: ResourceRequest, timeout: float) -> tuple[list[Node], ResourceRequest]:
    """The nodes that still answer, and as many of the workers as those can take."""
    alive = {node.id for node in _answering(list_nodes(), timeout)}
    deadline = time.monotonic() + _SETTLE_S
    while True:
        nodes = [node for node in list_nodes() if node.id in alive]
        emptied = [replace(node, cpus=node.all_cpus, gpus=node.all_gpus) for node in nodes]
        most = min(count_of(nodes, request), capacity(emptied, request))
        free = capacity(nodes, request)
        if free >= most or time.monotonic() > deadline:
            return nodes, replace(request, workers=max(1, min(most, free)))
        time.sleep(_POLL_S)


def _answering(nodes: list[Node], timeout: float) -> list[Node]:
    """Ray takes a minute to give up on a frozen node, and would place actors on it meanwhile."""
    probe = ray.remote(num_cpus=0, max_retries=0)(lambda: None)
    others = [node for node in nodes if not node.is_drivers]
    tickets = {probe.options(scheduling_strategy=on_node(n)).remote(): n for n in others}
    found = [node for node in nodes if node.is_drivers]
    for ticket in ray.wait(list(tickets), num_returns=len(tickets), timeout=timeout)[0]:
        try:
            ray.get(ticket)
        except ray.exceptions.RayError:
            continue
        found.append(tickets[ticket])
    return found


def _demand(request: ResourceRequest) -> Any:
    """A placement group, which makes an autoscaler add nodes and ends with this job."""
    bundle = {"CPU": request.threads or 1} | ({"GPU": 1} if request.gpus else {})
    return placement_group([bundle] * (request.workers or 1), strategy="PACK")


def _can_grow(nodes: list[Node], request: ResourceRequest) -> bool:
    """Whether an autoscaler may add nodes, and enough of them for the request."""
    count = request.workers or 1
    if request.gpus:
        return largest_size().get("GPU", 0) >= max(count, sum(n.all_gpus for n in nodes) + 1)
    now = sum(node.all_cpus for node in nodes)
    return largest_size().get("CPU", 0) >= max(count * (request.threads or 1), now + 1)
