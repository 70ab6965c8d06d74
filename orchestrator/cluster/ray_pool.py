"""Workers as Ray actors: placing, calling and watching them, and replacing them during a run.

Nodes may leave or join, and GPUs may fail or fall idle. Every such change takes the same way: all
workers end, and new ones are placed on what there is.
"""

import sys
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import ray
from ray import cloudpickle
from ray.util.placement_group import remove_placement_group

import workers
from orchestrator.base.settings import Resources
from orchestrator.cluster import nodes
from orchestrator.cluster.actor import Message, WorkerActor, pack, unpack
from orchestrator.cluster.health import Quarantine, Watchdog, is_device_fault
from orchestrator.cluster.placement import Node, Placement, place_workers, room
from orchestrator.cluster.pool import Blame, Label, Ticket, WorkerPool, WorkersChange, WorkerSlot
from workers.errors import InputError, RunError, WorkerCrashed, WorkerLost, some
from workers.io.credentials import Credentials, scheme_of
from workers.io.file_server import FileServer
from workers.runtime.call import Call, Result

_START_S = 600
_CLOSE_S = 5
_POLL_S = 0.05  # the longest that a worker's report waits for the driver
_CAUSE_S = 2  # to wait for the death behind a broken link, which is noticed first
_FINISHING_S = 10  # after a node's notice, for a block that is nearly done
_MOST_FINISHING_S = 60
_HANDING_BACK_S = 10
_PROBE_S = 30


class RayPool(WorkerPool):
    """A pool of Ray actors.

    With an `address`, each worker reserves its cores, and waits until they are free. On the job's
    own cluster, or one that the caller started, workers share the cores.
    """

    def __init__(
        self, resources: Resources, say: Callable[[str], None], membership: nodes.Membership
    ) -> None:
        super().__init__()
        self._membership = membership
        self._resources = resources
        self._say = say
        self._reserves = resources.address is not None
        self._request = nodes.request_for(resources)
        if not self._reserves:  # nothing can join, and `start` refuses CPUs in place of GPUs
            has_gpus = bool(ray.cluster_resources().get("GPU"))
            self._request = replace(self._request, gpus=self._request.gpus and has_gpus)
        elif (
            resources.device == "auto" and not self._request.gpus and nodes.has_hidden_autoscaler()
        ):
            self._request = replace(self._request, gpus=nodes.adds_gpus_when_asked(say))
        self._timeout = resources.hang_timeout
        self.actors: list[Any] = []
        self._queues: list[deque[Any]] = []
        self._server: FileServer | None = None
        self._packed: WeakKeyDictionary[Call[Any, Any], Message] = WeakKeyDictionary()
        self._has_failed = False  # the present workers cannot be asked to close
        self._quarantine = Quarantine()
        self._signalled: set[str] = set()  # nodes whose workers have had a SIGTERM
        self._demand: Any = None  # the placement group that asks an autoscaler for nodes
        self._may_grow = self._reserves
        self._launches = 0
        self._change: WorkersChange | None = None  # raised once all that is finished has arrived
        if (placement := self._place(nodes.list_nodes())) is not None:
            self._launch(placement)

    def slots(self) -> list[WorkerSlot]:
        if not self.actors:
            wait, is_auto = self._resources.wait, self._resources.device == "auto"
            self._launch(nodes.wait_for_room(self._request, wait, self._say, takes_gpus=is_auto))
        deadline = time.monotonic() + _START_S
        while self._loading.keys() & self._pending():
            self._arrivals(watched=len(self._watchdog) == self.size)
            if time.monotonic() > deadline:
                raise WorkerLost(f"some of the {self.size} workers did not start in {_START_S} s")
        threads = self._placement.threads if self._reserves else None
        return [WorkerSlot(node.id, node.host, threads) for node in self._placement.nodes]

    def send(self, rank: int, call: Call["workers.Worker", Result]) -> Ticket[Result]:
        if call not in self._packed:  # a large model's listing takes a second to pack
            self._packed[call] = pack(call)
        self._queues[rank].append(self.actors[rank].call.remote(self._packed[call]))
        return Ticket(self._queues[rank][-1])

    def as_completed(
        self, tickets: Mapping[Ticket[Result], Label]
    ) -> Iterator[tuple[Label, Result]]:
        waiting = {ticket.handle: label for ticket, label in tickets.items()}
        while waiting:
            for handle, result in self._arrivals():
                if handle in waiting:
                    yield waiting.pop(handle), unpack(result)

    def lend_credentials(self, url: str) -> None:
        self.files.bucket_schemes.add(scheme_of(url))
        self.call_all(workers.Worker.take_credentials, Credentials.here(self.files.bucket_schemes))

    @contextmanager
    def shipping(self, function: Any) -> Iterator[None]:
        inner = getattr(function, "func", function)
        module = sys.modules.get(getattr(inner, "__module__", None) or "")
        file = getattr(module, "__file__", None) or ""
        with ExitStack() as stack:
            if file and not file.startswith((sys.prefix, sys.base_prefix)):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
            try:
                pack(function)
            except Exception as error:  # pickling raises whatever the objects do
                raise InputError(f"{function!r} cannot be sent to a worker: {error}") from error
            yield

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

    def blame(self) -> Blame:
        if self._suspect is None:
            return Blame()
        node = self._placement.nodes[self._suspect]
        gpu = None
        with suppress(ray.exceptions.RayError):
            gpu = ray.get(self._gpus[self._suspect], timeout=1)
        if not self._quarantine.has_room_without(node, gpu, self._request):
            return Blame()
        return Blame(True, self._quarantine.blame(node, gpu, self._request))

    def between_blocks(self, helps: Callable[[Sequence[str]], bool]) -> None:
        if leaving := self._leaving():
            self._change = _taken_away(leaving)
        if self._change is not None or not self._may_grow:
            return
        known = self._nodes_at_launch
        joined = self._quarantine.usable([n for n in self._membership.nodes if n.id not in known])
        slots = [node.id for node in joined for _ in range(self._room(node))]
        most = self._resources.workers or (None if self._request.gpus else 1)
        grown = [*self.nodes, *slots][:most]
        if len(grown) > self.size and helps(grown):
            self._request = replace(self._request, workers=most or len(grown))
            names = some(node.name for node in joined)
            self._change = WorkersChange(f"the node {names} has joined, and takes work")
        # Ask for the workers that were lost, as if on nodes like the first, if they would help.
        each = self.nodes.count(self.nodes[0])
        lost = [f"lost {at // each}" for at in range((self._request.workers or 0) - self.size)]
        self._ask_for(len(lost) if lost and helps([*self.nodes, *lost]) else 0)

    def give_back(self, ranks: Collection[int]) -> bool:
        if not self._reserves:
            return False
        asked = {rank: self.submit(rank, workers.Worker.summary).handle for rank in ranks}
        self._close_workers(ranks, _HANDING_BACK_S)
        for rank in ranks:
            self.given_back[rank] = {}  # if it does not answer, the report lacks this worker
            with suppress(ray.exceptions.RayError):
                self.given_back[rank] = unpack(ray.get(asked[rank], timeout=0.1))
            self._queues[rank].clear()
            self._watchdog.forget(rank)
            ray.kill(self.actors[rank])
        self._may_grow = False
        self._ask_for(0)
        self._request = replace(self._request, workers=self.size - len(self.given_back))
        return True

    def close(self) -> None:
        if self.actors and not (self._pending() or self._has_failed or self._membership.is_lost):
            self._close_workers(range(self.size) - self.given_back.keys(), _CLOSE_S)
        self._kill_actors()
        if not self._membership.is_lost:
            self._quarantine.close()

    def _place(self, found: list[Node], most: int | None = None) -> Placement | None:
        """Place the workers, or after a loss `most` of them. Returns None if there is no room."""
        if self._reserves:
            request = replace(self._request, workers=most or self._request.workers)
            return place_workers(found, request)
        count = self._request.workers or 1
        gpus = sum(node.all_gpus for node in found) if self._request.gpus else 0
        if 0 < gpus < count and most is None:
            raise InputError(f"{count} workers need a GPU each, and there are {gpus}")
        count = min(count, gpus or count)
        cores = sum(node.all_cpus for node in found)
        overcommit = count if gpus or not cores else -(-count // cores)
        shared = [
            replace(node, cpus=(node.all_cpus if cores else 1) * overcommit, gpus=node.all_gpus)
            for node in found
        ]
        return place_workers(shared, replace(self._request, workers=count, threads=None))

    def _launch(self, placement: Placement) -> None:
        self._placement = placement
        self.size = len(placement.nodes)
        self._has_failed = False
        self.given_back = {}
        if self._reserves:  # a restart keeps these threads and devices, so results do not change
            count = self._request.workers or self.size
            self._request = replace(
                self._request, workers=count, threads=placement.threads, gpus=placement.gpus
            )
        self._watchdog = Watchdog(self._timeout)
        host = ray.util.get_node_ip_address()
        self._server = FileServer(host, self._watchdog.beat, self.files)
        actor = ray.remote(
            num_cpus=placement.threads if self._reserves else 0,
            num_gpus=int(placement.gpus),
            max_restarts=0,
        )(WorkerActor)
        self.actors = [
            actor.options(scheduling_strategy=nodes.on_node(node)).remote(
                node.host, self._server.address, rank, self._resources.device == "cpu"
            )
            for rank, node in enumerate(placement.nodes)
        ]
        self._gpus = [each.gpu.remote() for each in self.actors]
        self._queues = [deque([each.load.remote()]) for each in self.actors]
        self._loading = self._pending()
        self._launches += 1
        self._suspect: int | None = None  # the first rank whose device has failed
        self._change = None
        self._leave_at: float | None = None
        self._nodes_at_launch = {node["NodeID"] for node in ray.nodes()}

    def _close_workers(self, ranks: Collection[int], timeout: float) -> None:
        """Let idle workers remove their own scratch files."""
        with suppress(ray.exceptions.RayError):
            closing = [self.submit(rank, workers.Worker.close).handle for rank in ranks]
            ray.wait(closing, num_returns=len(closing), timeout=timeout)

    def _kill_actors(self) -> None:
        if not self._membership.is_lost:  # or these calls would never return
            self._ask_for(0)
            for actor in self.actors:
                ray.kill(actor)
        if self._server is not None:
            self._server.close()
        self.actors = []
        self._queues = []

    def _pending(self) -> dict[Any, int]:
        """Return each busy worker's oldest call, with its rank."""
        return {queue[0]: rank for rank, queue in enumerate(self._queues) if queue}

    def _arrivals(self, watched: bool = True) -> list[tuple[Any, Any]]:
        """Poll for results. All workers are polled, as one's failure can block the others."""
        self._membership.require_head()
        if self.can_restart and (leaving := self._leaving()):
            self._leave_at = self._leave_at or time.time() + _finishing_seconds(leaving.values())
            if time.time() >= self._leave_at:
                self._change = _taken_away(leaving)
        oldest = self._pending()
        ready, _ = ray.wait(list(oldest), timeout=_POLL_S)
        assert self._server is not None
        reports = self._server.service.reports
        if ready or reports or self._server.is_working or not watched:
            self._watchdog.progress()
        while reports and self._on_report is not None:  # first, as a failure would lose them
            self._on_report(reports.popleft())
        try:
            if ready:
                return [(ticket, self._take(oldest[ticket])) for ticket in ready]
            if (verdict := self._watchdog.verdict(oldest.values())) is not None:
                rank, symptom = verdict
                self._timeout = 2 * (self._timeout or 0)  # in case it was only a slow disk
                who = "the workers hang" if rank is None else f"{self._name(rank)} hangs"
                raise _WorkerDied(f"{who}: {symptom}")
            if self._change is not None:
                raise self._change
        except (RunError, InputError) as error:
            self._has_failed = True
            raise self._cause(error) from None
        return []

    def _take(self, rank: int) -> Any:
        """Return the result of this worker's oldest call, or raise its failure as one of ours."""
        name = self._name(rank)
        error: Exception
        try:
            return ray.get(self._queues[rank].popleft())
        except ray.exceptions.RayTaskError as failure:
            is_ours = isinstance(failure.cause, InputError | RunError)
            error = failure.cause if is_ours else WorkerCrashed(f"{name} failed: {failure}")
        except ray.exceptions.RuntimeEnvSetupError as failure:
            error = RunError(f"{name} cannot get its code: {failure}")
        except ray.exceptions.RayError as failure:
            cause = " ".join(str(failure).strip().splitlines()[-1].split()[:60])
            error = _WorkerDied(f"{name} died: {cause}")
        # A GPU that cannot be used at the start is a mistake, and later a fault.
        if is_device_fault(error) and not (isinstance(error, InputError) and self._launches == 1):
            self._suspect = rank if self._suspect is None else self._suspect
            raise WorkerCrashed(f"{name}: {error}")
        raise error

    def _cause(self, error: Exception) -> Exception:
        """Return what lies behind a lost worker: another's failure, or a node's notice."""
        if type(error) is WorkerLost:
            oldest = self._pending()
            for ticket in ray.wait(list(oldest), num_returns=len(oldest), timeout=_CAUSE_S)[0]:
                try:
                    self._take(oldest[ticket])
                except RunError as other:
                    error = other if type(other) is not WorkerLost else error
        if self.can_restart and isinstance(error, WorkerLost):
            self._membership.refresh()
            if leaving := self._leaving():
                return _taken_away(leaving)
        return error

    def _leaving(self) -> dict[Node, float | None]:
        """Return the workers' nodes that are about to end, with the time if it is known."""
        assert self._server is not None
        ours = {at: n for at, n in enumerate(self._placement.nodes) if at not in self.given_back}
        known = self._membership.leaving
        signalled = [ours[rank] for rank in list(self._server.service.leaving) if rank in ours]
        self._signalled |= {node.id for node in signalled}
        return dict.fromkeys(signalled) | {n: known[n.id] for n in ours.values() if n.id in known}

    def _usable(self) -> list[Node]:
        """Return the nodes for a restart. One that had a SIGTERM serves only if no other can."""
        found = self._quarantine.usable()
        others = [node for node in found if node.id not in self._signalled]
        return others if any(map(self._room, others)) else found

    def _room(self, node: Node) -> int:
        return room(node.emptied(), self._request.gpus, self._request.threads or 1)

    def _ask_for(self, count: int) -> None:
        """Ask the autoscaler for so many workers. Their room is held until they can take work."""
        if count and self._demand is None:
            missing = replace(self._request, workers=count)
            self._demand = nodes.has_autoscaler() and nodes.request_workers(missing)
        elif not count:
            if self._demand:
                remove_placement_group(self._demand)
            self._demand = None

    def _name(self, rank: int) -> str:
        return f"worker {rank} on {self._placement.nodes[rank].host}"


class _WorkerDied(WorkerLost):
    """A worker died or hangs. A plain `WorkerLost` may be just a broken link to that worker."""


def _taken_away(leaving: Collection[Node]) -> WorkersChange:
    names = some(node.name for node in leaving)
    return WorkersChange(f"the node {names} is being taken away; the run goes on without it")


def _finishing_seconds(ends: Collection[float | None]) -> float:
    """Return how long a block may go on, when nodes end at these times."""
    now = time.time()
    return min(
        _FINISHING_S if at is None else min((at - now) / 2, _MOST_FINISHING_S) for at in ends
    )
