"""Ray workers that change during a run: nodes leave or join, and GPUs fail or fall idle."""

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray.util.placement_group import remove_placement_group

from orchestrator.base.settings import Resources
from orchestrator.cluster import autoscaler, nodes
from orchestrator.cluster.actor import unpack
from orchestrator.cluster.membership import Membership
from orchestrator.cluster.placement import Node, Placement, room
from orchestrator.cluster.pool import Verdict, WorkersChange
from orchestrator.cluster.quarantine import Quarantine, is_device_fault
from orchestrator.cluster.ray_pool import RayPool
from workers.errors import InputError, RunError, WorkerCrashed, WorkerLost, some

_FINISHING_S = 10  # after a node's notice, for a block that is nearly done
_MOST_FINISHING_S = 60
_HANDING_BACK_S = 10
_PROBE_S = 30


class ElasticPool(RayPool):
    def __init__(
        self, resources: Resources, say: Callable[[str], None], membership: Membership
    ) -> None:
        self._quarantine = Quarantine()
        self._signalled: set[str] = set()  # nodes whose workers have had a SIGTERM
        self._demand: Any = None
        self._may_grow = resources.address is not None
        self._launches = 0
        self._change: WorkersChange | None = None
        super().__init__(resources, say, membership)

    def restart(self) -> None:
        self._membership.require_head()
        self._kill_actors()
        self._quarantine.hold()
        probe = min(self._timeout or _PROBE_S, _PROBE_S)
        while True:
            left, request = nodes.what_is_left(self._request, probe, self._usable)
            if (placement := self._place(left, request.workers)) is not None:
                return self._launch(placement)
            try:  # for one worker; the node that comes may have room for more
                nodes.wait_for_room(request, self._resources.wait, self._say, self._usable)
            except InputError as error:
                raise RunError(f"no worker can be started again: {error}") from None

    def blame(self) -> Verdict:
        if self._suspect is None:
            return Verdict()
        node = self._placement.nodes[self._suspect]
        gpu = None
        with suppress(ray.exceptions.RayError):
            gpu = ray.get(self._gpus[self._suspect], timeout=1)
        if not self._quarantine.has_room_without(node, gpu, self._request):
            return Verdict()
        return Verdict(True, self._quarantine.blame(node, gpu, self._request))

    def between_blocks(self, helps: Callable[[Sequence[str]], bool]) -> None:
        if leaving := self._leaving():
            self._change = _notice(leaving)
        if self._change is not None or not self._may_grow:
            return
        known = self._nodes_at_launch
        joined = self._quarantine.usable([n for n in self._membership.nodes if n.id not in known])
        slots = [node.id for node in joined for _ in range(self._room(node))]
        most = self._resources.workers or (None if self._request.gpus else 1)
        grown = [*self.nodes, *slots][:most]
        if len(grown) > self.size and helps(grown):
            self._request = replace(self._request, workers=most or len(grown))
            self._change = WorkersChange(f"the node {_names(joined)} has joined, and takes work")
        each = self.nodes.count(self.nodes[0])
        lost = [f"lost {at // each}" for at in range((self._request.workers or 0) - self.size)]
        self._ask_for(len(lost) if lost and helps([*self.nodes, *lost]) else 0)

    def give_back(self, ranks: Collection[int]) -> bool:
        from workers.worker import Worker

        if not self._reserves:
            return False
        asked = {rank: self.submit(rank, Worker.summary).handle for rank in ranks}
        closing = [self.submit(rank, Worker.close).handle for rank in ranks]
        ray.wait(closing, num_returns=len(closing), timeout=_HANDING_BACK_S)
        for rank in ranks:
            with suppress(ray.exceptions.RayError):  # the report then lacks this worker
                self._summaries[rank] = unpack(ray.get(asked[rank], timeout=0.1))
            self._queues[rank].clear()
            self._watchdog.forget(rank)
            ray.kill(self.actors[rank])
        self.given_back |= set(ranks)
        self._may_grow = False
        self._ask_for(0)
        self._request = replace(self._request, workers=self.size - len(self.given_back))
        return True

    def summaries(self) -> dict[int, dict[str, Any]]:
        return dict(sorted((super().summaries() | self._summaries).items()))

    def close(self) -> None:
        super().close()
        if not self._membership.is_lost:
            self._quarantine.close()

    def _launch(self, placement: Placement) -> None:
        super()._launch(placement)
        self._launches += 1
        self._suspect: int | None = None
        self._change = None
        self._leave_at: float | None = None
        self._summaries: dict[int, dict[str, Any]] = {}
        self._nodes_at_launch = {node["NodeID"] for node in ray.nodes()}

    def _kill_actors(self) -> None:
        if not self._membership.is_lost:
            self._ask_for(0)
        super()._kill_actors()

    def _arrivals(self, watched: bool = True) -> list[tuple[Any, Any]]:
        if self.can_restart and (leaving := self._leaving()):
            self._leave_at = self._leave_at or time.time() + _finishing_seconds(leaving.values())
            if time.time() >= self._leave_at:
                self._change = _notice(leaving)
        arrived = super()._arrivals(watched)
        if self._change is not None and not arrived:
            self.broken = True
            raise self._change  # only now that all that is finished has been handed over
        return arrived

    def _take(self, rank: int) -> Any:
        try:
            return super()._take(rank)
        except (RunError, InputError) as error:
            # A GPU that cannot be used at the start is a mistake, and later a fault.
            is_refusal = isinstance(error, InputError)
            if not is_device_fault(error) or (is_refusal and self._launches == 1):
                raise
            self._suspect = rank if self._suspect is None else self._suspect
            raise WorkerCrashed(f"{self._name(rank)}: {error}") from None

    def _cause(self, error: RunError) -> RunError:
        error = super()._cause(error)
        if self.can_restart and isinstance(error, WorkerLost):
            self._membership.refresh()
            if leaving := self._leaving():
                return _notice(leaving)
        return error

    def _leaving(self) -> dict[Node, float | None]:
        """The nodes of the present workers that are about to end."""
        assert self._server is not None
        ours = {at: n for at, n in enumerate(self._placement.nodes) if at not in self.given_back}
        known = self._membership.leaving
        signalled = [ours[rank] for rank in list(self._server.service.leaving) if rank in ours]
        self._signalled |= {node.id for node in signalled}
        return dict.fromkeys(signalled) | {n: known[n.id] for n in ours.values() if n.id in known}

    def _usable(self) -> list[Node]:
        """A SIGTERM may have been meant for one worker, so its node serves if no other can."""
        found = self._quarantine.usable()
        others = [node for node in found if node.id not in self._signalled]
        return others if any(map(self._room, others)) else found

    def _room(self, node: Node) -> int:
        emptied = replace(node, cpus=node.all_cpus, gpus=node.all_gpus)
        return room(emptied, self._request.gpus, self._request.threads or 1)

    def _ask_for(self, workers: int) -> None:
        """Have the autoscaler replace so many. What it brings is held until they can take work."""
        if workers and self._demand is None:
            self._demand = autoscaler.exists() and autoscaler.demand(
                replace(self._request, workers=workers)
            )
        elif not workers:
            if self._demand:
                remove_placement_group(self._demand)
            self._demand = None


def _notice(leaving: Collection[Node]) -> WorkersChange:
    return WorkersChange(
        f"the node {_names(leaving)} is being taken away; the run goes on without it"
    )


def _names(some_nodes: Collection[Node]) -> str:
    return some(f"{node.host} ({node.id[:8]})" for node in some_nodes)


def _finishing_seconds(ends: Collection[float | None]) -> float:
    now = time.time()
    return min(
        _FINISHING_S if at is None else min((at - now) / 2, _MOST_FINISHING_S) for at in ends
    )
