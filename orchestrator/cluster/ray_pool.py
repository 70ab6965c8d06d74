"""A `WorkerPool` of Ray actors: placing, calling and watching them."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import ray
from ray import cloudpickle

from orchestrator.base.settings import Resources
from orchestrator.cluster import autoscaler, nodes
from orchestrator.cluster.actor import Message, WorkerActor, pack, unpack
from orchestrator.cluster.membership import Membership
from orchestrator.cluster.placement import Placement, place_workers
from orchestrator.cluster.pool import WorkerPool, WorkerSlot
from orchestrator.cluster.remote import Label, Ticket
from orchestrator.cluster.watchdog import Watchdog
from workers.errors import InputError, RunError, WorkerCrashed, WorkerLost
from workers.runtime.call import Call, Result
from workers.storage.credentials import Credentials, scheme_of
from workers.storage.durable import Stamp
from workers.storage.file_server import FileServer

if TYPE_CHECKING:
    from workers.worker import Worker

_START_S = 600
_CLOSE_S = 5
_POLL_S = 0.05  # the longest that a worker's report waits for the driver
_CAUSE_S = 2  # to wait for the death behind a broken link, which is noticed first


class RayPool(WorkerPool):
    """With an `address`, each worker reserves its cores, and waits until they are free.

    On the job's own cluster, or one that the caller started, workers share the cores.
    """

    def __init__(
        self, resources: Resources, say: Callable[[str], None], membership: Membership
    ) -> None:
        super().__init__()
        self._membership = membership
        self._resources = resources
        self._say = say
        self._reserves = resources.address is not None
        self._request = nodes.request_for(resources)
        if (
            not self._reserves
        ):  # nothing can join, and `start` refuses CPUs where GPUs are asked for
            has_gpus = bool(ray.cluster_resources().get("GPU"))
            self._request = replace(self._request, gpus=self._request.gpus and has_gpus)
        elif resources.device == "auto" and not self._request.gpus and autoscaler.is_hidden():
            self._request = replace(self._request, gpus=autoscaler.adds_gpus_when_asked(say))
        self._timeout = resources.hang_timeout
        self.actors: list[Any] = []
        self._queues: list[deque[Any]] = []
        self._server: FileServer | None = None
        self._packed: WeakKeyDictionary[Call[Any, Any], Message] = WeakKeyDictionary()
        self.broken = False
        if (placement := self._place(nodes.list_nodes())) is not None:
            self._launch(placement)

    def slots(self) -> list[WorkerSlot]:
        if not self.actors:
            wait = partial(nodes.wait_for_room, self._request, self._resources.wait, self._say)
            self._launch(wait(takes_gpus=self._resources.device == "auto"))
        deadline = time.monotonic() + _START_S
        while self._loading.keys() & self._pending():
            self._arrivals(watched=len(self._watchdog) == self.size)
            if time.monotonic() > deadline:
                raise WorkerLost(f"some of the {self.size} workers did not start in {_START_S} s")
        threads = self._placement.threads if self._reserves else None
        return [WorkerSlot(node.id, node.host, threads) for node in self._placement.nodes]

    def send(self, rank: int, call: Call["Worker", Result]) -> Ticket[Result]:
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
        from workers.worker import Worker

        self.files.bucket_schemes.add(scheme_of(url))
        self.call_all(Worker.take_credentials, Credentials.here(self.files.bucket_schemes))

    def start_hashing(self, stamps: dict[Path, Stamp], readers: dict[Path, list[int]]) -> None:
        """A file that no worker sees is read by the driver, sooner than cross the network."""
        from workers.worker import Worker

        assert self._server is not None
        seen = self.call_all(Worker.sees, stamps)
        shares: list[dict[Path, Stamp]] = [{} for _ in seen]
        unseen: dict[Path, Stamp] = {}
        for path, stamp in stamps.items():
            able = [rank for rank, paths in enumerate(seen) if path in paths]
            near = [rank for rank in able if rank in readers.get(path, ())]
            min((shares[rank] for rank in near or able), key=len, default=unseen)[path] = stamp
        self.gather([self.submit(r, Worker.start_hashing, each) for r, each in enumerate(shares)])
        self.checksums.take_here(unseen, self._server.service.hashed, self._store_of)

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

    def close(self) -> None:
        if self.actors and not (self._pending() or self.broken or self._membership.is_lost):
            from workers.worker import Worker

            with suppress(ray.exceptions.RayError):  # idle workers remove their own scratch files
                closing = [self.submit(rank, Worker.close).handle for rank in self._live_ranks]
                ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_S)
        self._kill_actors()

    def _place(self, found: list[nodes.Node], most: int | None = None) -> Placement | None:
        if self._reserves:
            return place_workers(
                found, replace(self._request, workers=most or self._request.workers)
            )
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
        self.broken = False
        self.given_back = set()
        if self._reserves:  # a restart keeps these threads and devices, so results do not change
            workers = self._request.workers or self.size
            self._request = replace(
                self._request, workers=workers, threads=placement.threads, gpus=placement.gpus
            )
        self._watchdog = Watchdog(self._timeout)
        host = ray.util.get_node_ip_address()
        self._server = FileServer(host, self._watchdog.beat, self.files, self.checksums.add)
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

    def _kill_actors(self) -> None:
        self.checksums.stop()
        for actor in () if self._membership.is_lost else self.actors:
            ray.kill(actor)
        if self._server is not None:
            self._server.close()
        self.actors = []
        self._queues = []

    def _pending(self) -> dict[Any, int]:
        """Each busy worker's oldest call, with its rank."""
        return {queue[0]: rank for rank, queue in enumerate(self._queues) if queue}

    def _arrivals(self, watched: bool = True) -> list[tuple[Any, Any]]:
        """Poll for results. All workers are polled, as one's failure can block the others."""
        self._membership.require_head()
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
                raise WorkerDied(f"{who}: {symptom}")
        except RunError as error:
            self.broken = True
            raise self._cause(error) from None
        except InputError:
            self.broken = True
            raise
        return []

    def _take(self, rank: int) -> Any:
        try:
            return ray.get(self._queues[rank].popleft())
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, InputError | RunError):
                raise error.cause from None
            raise WorkerCrashed(f"{self._name(rank)} failed: {error}") from None
        except ray.exceptions.RuntimeEnvSetupError as error:
            raise RunError(f"{self._name(rank)} cannot get its code: {error}") from None
        except ray.exceptions.RayError as error:
            cause = " ".join(str(error).strip().splitlines()[-1].split()[:60])
            raise WorkerDied(f"{self._name(rank)} died: {cause}") from None

    def _cause(self, error: RunError) -> RunError:
        if type(error) is WorkerLost:
            oldest = self._pending()
            for ticket in ray.wait(list(oldest), num_returns=len(oldest), timeout=_CAUSE_S)[0]:
                try:
                    self._take(oldest[ticket])
                except RunError as other:
                    error = other if type(other) is not WorkerLost else error
        return error

    def _name(self, rank: int) -> str:
        return f"worker {rank} on {self._placement.nodes[rank].host}"


class WorkerDied(WorkerLost):
    """A worker died or hangs. A plain `WorkerLost` may be just a broken link to that worker."""
