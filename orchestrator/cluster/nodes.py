"""A Ray cluster's nodes: what it has, what its autoscaler may add, and which come and go."""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import psutil
import ray
import yaml
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.base.progress import duration
from orchestrator.base.repeating import every
from orchestrator.base.settings import Resources
from orchestrator.cluster import ray_compat
from orchestrator.cluster.placement import (
    Node,
    Placement,
    ResourceRequest,
    capacity,
    count_of,
    place_workers,
    shortage,
)
from workers.errors import ClusterLost, InputError, RunError

Key = TypeVar("Key")
_LAUNCHERS_CONFIG = "~/ray_bootstrap_config.yaml"
_ASKING_S = 20  # an autoscaler looks at what is wanted every five seconds
_WAIT_S = 20
_AUTOSCALING_WAIT_S = 1800
_SETTLE_S = 15  # for Ray to take back what ended actors held
_FREED_S = 3
_POLL_S = 0.2
_REMIND_S = 15
_FETCH_S = 0.1  # for a result that is ready
_WATCH_EVERY_S = 1
_SILENT_POLLS = 30  # Ray itself ends the process after a minute, if it ends at all
_UNWINDING_POLLS = 10
_LOST = (
    "Ray's head (its GCS) no longer answers, so the run stops. Finished blocks are kept: on a new "
    "cluster, the same command resumes"
)


def list_nodes() -> list[Node]:
    """Return the nodes that are alive, and not about to end."""
    free = ray_compat.free_resources()
    draining = ray_compat.draining_nodes()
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
    """Return each call's result or exception, after waiting at most `timeout` for them all."""
    ray.wait(list(calls.values()), num_returns=len(calls), timeout=timeout)
    found = {}
    for key, call in calls.items():
        try:
            found[key] = ray.get(call, timeout=_FETCH_S)
        except (ray.exceptions.RayError, RunError) as error:
            found[key] = error
    return found


def request_for(resources: Resources) -> ResourceRequest:
    """Return what a job asks for: with GPUs if the cluster has some or is known to add them."""
    gpus = resources.device == "cuda"
    if resources.device == "auto":
        may_grow = resources.address is not None and _autoscaler_limits()["GPU"]
        gpus = bool(ray.cluster_resources().get("GPU") or may_grow)
    return ResourceRequest(workers=resources.workers, threads=resources.threads, gpus=gpus)


def wait_for_room(
    request: ResourceRequest,
    timeout: float | None,
    say: Callable[[str], None],
    usable: Callable[[], list[Node]] = list_nodes,
    takes_gpus: bool = False,
) -> Placement:
    """Wait until the `usable` nodes can take the workers, for at most `timeout` seconds.

    With `takes_gpus`, a request for CPUs becomes one for the GPUs of a node that joins.
    """
    started = time.monotonic()
    reminded = -float("inf")
    with ExitStack() as stack:
        demand = request_workers(replace(request, workers=count_of(usable(), request)))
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
            limit = (_AUTOSCALING_WAIT_S if growing else _WAIT_S) if timeout is None else timeout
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


def what_is_left(
    request: ResourceRequest, timeout: float, usable: Callable[[], list[Node]]
) -> tuple[list[Node], ResourceRequest]:
    """Return the nodes that still answer, and a request for as many workers as those can take."""
    # Ray takes a minute to give up on a frozen node, and would place actors on it meanwhile.
    probe = ray.remote(num_cpus=0, max_retries=0)(lambda: None)
    known = usable()
    others = [node for node in known if not node.is_drivers]
    calls = {node: probe.options(scheduling_strategy=on_node(node)).remote() for node in others}
    found = answers(calls, timeout)
    alive = {node.id for node in known if not isinstance(found.get(node), Exception)}
    deadline = time.monotonic() + _SETTLE_S
    while True:
        nodes = [node for node in usable() if node.id in alive]
        emptied = [node.emptied() for node in nodes]
        most = min(count_of(nodes, request), capacity(emptied, request))
        free = capacity(nodes, request)
        if free >= most or time.monotonic() > deadline:
            return nodes, replace(request, workers=max(1, min(most, free)))
        time.sleep(_POLL_S)


class Membership:
    """Watches a cluster beside a run: the nodes that come and go, and whether its head answers.

    Silence is counted in polls and not in time, so a driver that was paused blames no one.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.leaving: dict[str, float | None] = {}  # by node, the time of its end if that is known
        self._silent_polls = 0
        self._is_polling = False

    @property
    def is_lost(self) -> bool:
        return self._silent_polls >= _SILENT_POLLS

    def require_head(self) -> None:
        if self.is_lost:
            raise ClusterLost(_LOST)

    def refresh(self) -> None:
        """Ask the head for the nodes. If it is lost, this never returns."""
        gone = [node["NodeID"] for node in ray.nodes() if ray_compat.has_left_in_order(node)]
        self.leaving = dict.fromkeys(gone, 0.0) | ray_compat.draining_nodes()
        self.nodes = list_nodes()
        self._silent_polls = 0

    @contextmanager
    def polling(self) -> Iterator[None]:
        """Refresh on a thread. Enter this for as long as the process is in the cluster."""
        self._is_polling = True
        try:
            with every(_WATCH_EVERY_S, self._poll, patience=2 * _WATCH_EVERY_S):
                yield
        finally:
            self._is_polling = False

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """End the process if the head stays silent, as nothing else ends a call that waits for it.

        Enter this before connecting to Ray, and leave it after disconnecting.
        """
        with every(_WATCH_EVERY_S, self._count_silence):
            yield

    def _poll(self) -> None:
        with suppress(Exception):  # any error of Ray's is silence too
            self.refresh()

    def _count_silence(self) -> None:
        if self._is_polling or self.is_lost:
            self._silent_polls += 1
        if self._silent_polls > _SILENT_POLLS + _UNWINDING_POLLS:
            print(f"error: {_LOST}", file=sys.stderr, flush=True)
            os._exit(1)


def has_autoscaler() -> bool:
    return bool(_autoscaler_limits()) or has_hidden_autoscaler()


def has_hidden_autoscaler() -> bool:
    """Whether KubeRay runs an autoscaler, whose container and config the job cannot see."""
    return "--no-monitor" in os.environ.get("KUBERAY_GEN_RAY_START_CMD", "")


def adds_gpus_when_asked(say: Callable[[str], None]) -> bool:
    """Ask a hidden autoscaler for a GPU, and return whether it starts a node."""
    say(f"asking the autoscaler for up to {_ASKING_S} s whether it has GPU nodes")
    deadline = time.monotonic() + _ASKING_S
    asked = request_workers(ResourceRequest(workers=1, threads=1, gpus=True))
    try:
        while time.monotonic() < deadline:
            if asked.wait(1) or ray_compat.is_launching_nodes():
                return True
    finally:
        remove_placement_group(asked)
    return False


def request_workers(request: ResourceRequest) -> Any:
    """Return a placement group, which makes an autoscaler add nodes and ends with this job."""
    bundle = {"CPU": request.threads or 1} | ({"GPU": 1} if request.gpus else {})
    return placement_group([bundle] * (request.workers or 1), strategy="PACK")


def _can_grow(nodes: list[Node], request: ResourceRequest) -> bool:
    """Whether an autoscaler may add nodes, and enough of them for the request."""
    count = request.workers or 1
    if request.gpus:
        wanted = max(count, sum(node.all_gpus for node in nodes) + 1)
    else:
        wanted = max(count * (request.threads or 1), sum(node.all_cpus for node in nodes) + 1)
    largest = _autoscaler_limits()["GPU" if request.gpus else "CPU"]
    return largest >= wanted or has_hidden_autoscaler()


def _autoscaler_limits() -> Counter[str]:
    """Return the CPUs and GPUs of the largest cluster that the autoscaler's config allows.

    Ray has no call that tells. The result is empty if this node has no such config.
    """
    config = None
    with suppress(OSError, yaml.YAMLError):
        if (path := _autoscaler_config_path()) is not None:
            config = yaml.safe_load(path.expanduser().read_bytes())
    if not isinstance(config, dict):
        return Counter()
    most, head = config.get("max_workers"), config.get("head_node_type")
    total: Counter[str] = Counter()
    for resource in ("CPU", "GPU"):
        amounts: list[int] = []  # of each node that may be added
        for name, kind in (config.get("available_node_types") or {}).items():
            amount = int((kind.get("resources") or {}).get(resource, 0))
            total[resource] += amount if name == head else 0
            default = 0 if name == head else most or 0
            amounts += [amount] * min(kind.get("max_workers", default), 1 << 16)
        total[resource] += sum(sorted(amounts, reverse=True)[:most])
    return +total


def _autoscaler_config_path() -> Path | None:
    """Return the config that Ray's monitor was given, or the launcher's if no monitor is seen."""
    port = ray.get_runtime_context().gcs_address.rpartition(":")[2]
    for process in psutil.process_iter(["cmdline", "cwd"]):
        words = process.info["cmdline"] or ()
        flags = dict(word.split("=", 1) for word in words if word.startswith("--") and "=" in word)
        is_monitor = any(word.endswith("/monitor.py") for word in words)
        if is_monitor and flags.get("--gcs-address", "").endswith(f":{port}"):
            given = flags.get("--autoscaling-config")
            return Path(process.info["cwd"] or "", os.path.expanduser(given)) if given else None
    return Path(_LAUNCHERS_CONFIG)


def _once_freed(usable: Callable[[], list[Node]]) -> list[Node]:
    """Return the nodes once Ray shows a removed reservation as free, which takes a moment."""
    deadline = time.monotonic() + _FREED_S
    while True:
        time.sleep(_POLL_S)
        nodes = usable()
        if all(node == node.emptied() for node in nodes) or time.monotonic() > deadline:
            return nodes
