"""Finding unhealthy workers: a pool that hangs, and GPUs that keep failing."""

import re
import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import ray

from orchestrator.cluster.nodes import list_nodes, on_node
from orchestrator.cluster.placement import Node, ResourceRequest, capacity

_LONGEST_STEP_S = 2.0
_DEVICE_FAULT = re.compile(
    r"CUDA (driver )?error|cudaError|AcceleratorError|CU(BLAS|SOLVER|DNN)_STATUS|\bECC\b"
    r"|GPU that torch cannot use",
    re.IGNORECASE,
)
_GPU_FAILURES = 2
_NODE_FAILURES = 4  # of any of its GPUs
_HOLDING_S = 20


class Watchdog:
    """Finds a worker whose heartbeat has stopped, or a pool in which no busy worker makes progress.

    Each poll counts for at most `_LONGEST_STEP_S`, so a paused driver does not report a hang.
    """

    def __init__(self, limit: float | None, clock: Callable[[], float] = time.monotonic) -> None:
        self.limit = limit
        self._clock = clock
        self._polled_at = clock()
        self._silent: dict[int, float] = {}
        self._advanced: set[int] = set()
        self._ended: set[int] = set()
        self._stalled = 0.0

    def __len__(self) -> int:
        """Return the number of workers that have been heard from."""
        return len(self._silent)

    def beat(self, rank: int, advancing: bool) -> None:
        if rank in self._ended:
            return
        self._silent[rank] = 0.0
        if advancing:
            self._advanced.add(rank)

    def forget(self, rank: int) -> None:
        self._ended.add(rank)
        self._silent.pop(rank, None)

    def progress(self) -> None:
        self._stalled = 0.0

    def verdict(self, busy: Collection[int]) -> tuple[int | None, str] | None:
        """Return the rank that hangs, if it is known, and the symptom; or None if all is well."""
        now = self._clock()
        step = min(now - self._polled_at, _LONGEST_STEP_S)
        self._polled_at = now
        advanced, self._advanced = self._advanced, set()  # heartbeats come on other threads
        self._stalled = 0.0 if advanced.intersection(busy) else self._stalled + step
        for rank in list(self._silent):
            self._silent[rank] += step
        if self.limit is None:
            return None
        quietest = max(list(self._silent), key=self._silent.__getitem__, default=None)
        silence = 0.0 if quietest is None else self._silent[quietest]
        if silence > self.limit:
            return quietest, f"no heartbeat for {self.limit:.0f} s"
        # A frozen worker stalls the others too, and is the better thing to report.
        if self._stalled > self.limit and silence < self.limit / 2:
            return None, f"none has advanced for {self.limit:.0f} s"
        return None


class Quarantine:
    """Counts the failures of GPUs and nodes, and leaves out those that keep failing.

    Ray chooses each actor's GPU, so a bad one is kept from the workers by an idle actor.
    """

    def __init__(self) -> None:
        self._failures: Counter[tuple[str, str | None]] = Counter()  # by node, and by its GPU
        self._nodes: set[str] = set()
        self._holders: dict[tuple[str, str], Any] = {}  # None until the GPU is held

    def usable(self, nodes: list[Node] | None = None) -> list[Node]:
        """Return these nodes, by default the cluster's, without what has been left out."""
        held = Counter(node for node, _ in self._holders)
        return [
            replace(node, all_gpus=node.all_gpus - held[node.id])
            for node in (list_nodes() if nodes is None else nodes)
            if node.id not in self._nodes
        ]

    def has_room_without(self, node: Node, gpu: str | None, request: ResourceRequest) -> bool:
        """Whether a worker could run elsewhere than on this GPU or, with no `gpu`, this node."""
        others = [
            replace(each, gpus=each.gpus - (each.id == node.id))
            for each in map(Node.emptied, self.usable())
            if gpu is not None or each.id != node.id
        ]
        return capacity(others, request) > 0

    def blame(self, node: Node, gpu: str | None, request: ResourceRequest) -> str | None:
        """Count a failure. Returns the name of what is left out from now on, if anything is."""
        self._failures.update({(node.id, gpu), (node.id, None)})
        name = f"the node {node.name}"
        most = _GPU_FAILURES if gpu is None else _NODE_FAILURES
        if self._failures[node.id, None] >= most and self.has_room_without(node, None, request):
            self._nodes.add(node.id)
            return name
        if gpu is not None and self._failures[node.id, gpu] >= _GPU_FAILURES:
            self._holders[node.id, gpu] = None
            return f"GPU {gpu} of {name}"
        return None

    def hold(self) -> None:
        """Occupy the bad GPUs, once the workers have ended. It takes all, and frees the others."""
        wanted = {key for key, holder in self._holders.items() if holder is None}
        holder = ray.remote(num_cpus=0, num_gpus=1, max_restarts=0)(_Holder)
        for node in (each for each in list_nodes() if any(each.id == key[0] for key in wanted)):
            start = holder.options(scheduling_strategy=on_node(node)).remote
            actors = {
                actor.gpu.remote(): actor for actor in (start() for _ in range(node.all_gpus))
            }
            left = list(actors)
            while left and any(self._holders[key] is None for key in wanted if key[0] == node.id):
                ready, left = ray.wait(left, timeout=_HOLDING_S)
                if not ready:
                    break
                try:
                    key = (node.id, ray.get(ready[0]))
                except ray.exceptions.RayError:
                    continue
                if key in wanted:
                    self._holders[key] = actors.pop(ready[0])
            for actor in actors.values():
                ray.kill(actor)

    def close(self) -> None:
        for holder in filter(None, self._holders.values()):
            ray.kill(holder)


def is_device_fault(error: BaseException) -> bool:
    return _DEVICE_FAULT.search(str(error)) is not None


def own_gpu() -> str | None:
    """Return the GPU that Ray has given this actor."""
    return next(map(str, ray.get_gpu_ids()), None)


class _Holder:
    def gpu(self) -> str | None:
        return own_gpu()
