"""The worker pool: the driver's typed calls to Ray actors, or to one worker in its own process.

`workers.Worker` imports torch on first use. That takes seconds, so it is not named until the actors
are starting.
"""

import gc
import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, Generic, NamedTuple, TypeVar

import workers
from orchestrator.base.settings import Resources
from workers.errors import (
    InputError,
    OutOfMemory,
    RunError,
    WorkerCrashed,
    WorkerLost,
    first_line,
    is_out_of_memory,
)
from workers.io.bucket import Bucket
from workers.io.file_server import JobFiles
from workers.io.store import READ_TOGETHER, checksums, stamp_of
from workers.runtime.call import Args, Call, Result

if TYPE_CHECKING:
    import torch

    from workers.comm.group import Group
    from workers.context import WorkerContext
    from workers.formats.source_reader import Listing
    from workers.worker import Worker

Role = TypeVar("Role", covariant=True)
Label = TypeVar("Label")
Answer = TypeVar("Answer", covariant=True)
OnReport = Callable[[Any], None]
GroupsOf = Callable[[Sequence[str]], list[list[int]]]  # from each rank's node to groups of ranks


class Ticket(Generic[Answer]):
    """A call that has been queued. Its pool knows it by `handle`."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle


class Remote(ABC, Generic[Role]):
    """One object on each worker. A worker runs the calls that are submitted to it in order."""

    size: int

    @abstractmethod
    def send(self, rank: int, call: Call[Role, Result]) -> Ticket[Result]:
        """Queue a call."""

    @abstractmethod
    def as_completed(
        self, tickets: Mapping[Ticket[Result], Label]
    ) -> Iterator[tuple[Label, Result]]:
        """Yield each ticket's label and result on arrival. Raises if any call or worker fails."""

    def gather(self, tickets: Iterable[Ticket[Result]]) -> list[Result]:
        results = dict(self.as_completed({ticket: at for at, ticket in enumerate(tickets)}))
        return [results[at] for at in range(len(results))]

    def submit(
        self,
        rank: int,
        method: Callable[Concatenate[Role, Args], Result],
        /,
        *args: Args.args,
        **kwargs: Args.kwargs,
    ) -> Ticket[Result]:
        return self.send(rank, Call(method, *args, **kwargs))

    def call(
        self,
        rank: int,
        method: Callable[Concatenate[Role, Args], Result],
        /,
        *args: Args.args,
        **kwargs: Args.kwargs,
    ) -> Result:
        return self.gather([self.submit(rank, method, *args, **kwargs)])[0]

    def call_all(
        self,
        method: Callable[Concatenate[Role, Args], Result],
        /,
        *args: Args.args,
        **kwargs: Args.kwargs,
    ) -> list[Result]:
        """Make a call on every worker, and return the results by rank."""
        call = Call(method, *args, **kwargs)
        return self.gather([self.send(rank, call) for rank in range(self.size)])


class WorkerSlot(NamedTuple):
    """Where a worker runs."""

    node: str
    host: str
    threads: int | None  # None: a share of the cores that the worker finds


class WorkersChange(RunError):
    """Nothing has failed, but the run should go on with other workers."""


class Blame(NamedTuple):
    """What a pool has found out about a worker's failure."""

    is_one_device: bool = False  # whether it was a GPU's or a node's that the run could do without
    left_out: str | None = None  # its name, once it has failed too often


class WorkerPool(Remote["Worker"]):
    """A job's workers. Once started, it has their `budgets`, `facts`, `device` and `notices`."""

    def __init__(self) -> None:
        self.can_restart = False  # whether its user answers `WorkersChange` with a restart
        self.given_back: dict[int, dict[str, Any]] = {}  # the summaries of ranks that ended early
        self._nccl_failures: dict[str, str] = {}  # a notice for each scope that stays on gloo
        self.files = JobFiles()
        self._on_report: OnReport | None = None

    @abstractmethod
    def slots(self) -> list[WorkerSlot]:
        """Wait until all workers are there, and return where each rank runs."""

    @abstractmethod
    def restart(self) -> None:
        """End the workers, and launch new ones on what is left. They have yet to be started."""

    def blame(self) -> Blame:
        """Count the last failure against the GPU that caused it. Call it before the restart."""
        return Blame()

    def between_blocks(self, helps: Callable[[Sequence[str]], bool]) -> None:
        """Check after a commit whether a node is leaving, or one has joined that `helps`.

        If so, a call soon raises `WorkersChange`. `helps` is given each rank's node as it would be.
        """

    def give_back(self, ranks: Collection[int]) -> bool:
        """End these idle workers, if others could use their room. The rest must then restart."""
        return False

    def lend_credentials(self, url: str) -> None:
        """Let the workers use this bucket as the driver can."""

    def summaries(self) -> dict[int, dict[str, Any]]:
        """Return each worker's part of the report, by rank."""
        live = [rank for rank in range(self.size) if rank not in self.given_back]
        asked = {self.submit(rank, workers.Worker.summary): rank for rank in live}
        found = dict(self.as_completed(asked)) | self.given_back
        return {rank: found[rank] for rank in sorted(found) if found[rank]}

    @property
    def nodes(self) -> list[str]:
        """Each rank's node."""
        return [slot.node for slot in self.slots()]

    @contextmanager
    def shipping(self, function: Any) -> Iterator[None]:
        """Meanwhile, send a user's function with its module's code, which workers may lack."""
        yield

    @contextmanager
    def listening(self, on_report: OnReport) -> Iterator[None]:
        """Pass the workers' reports to `on_report`, one at a time, while calls are waited for.

        A call's reports come before its result or its failure. What `on_report` raises ends the
        wait, and the workers must then be restarted or closed.
        """
        self._on_report = on_report
        try:
            yield
        finally:
            self._on_report = None

    def start(self, resources: Resources, scratch: Path, groups_of: GroupsOf | None = None) -> None:
        """Give the workers their ranks and budgets, and connect them.

        `scratch` is a folder of the driver's, which nodes that do not see it replace by their own.
        `groups_of` gives the groups that will run collectives of their own, as segments do. Their
        NCCL communicators are made here, so that the budgets leave out that memory.
        """
        slots = self.slots()
        rendezvous = self.call(0, workers.Worker.open_rendezvous) if self.size > 1 else None
        has_gpus = self.gather(
            self.submit(rank, workers.Worker.connect, rank, self.size, rendezvous)
            for rank in range(self.size)
        )
        if all(has_gpus) and resources.nccl == "on" and not self._probe_nccl(groups_of):
            self.restart()
            return self.start(resources, scratch, groups_of)
        self.budgets = self.gather(
            self.submit(
                rank,
                workers.Worker.start,
                neighbours=sum(other.host == slot.host for other in slots),
                threads=resources.threads or slot.threads,
                most_threads=_thread_limit() if resources.address is None else None,
                device_memory=resources.device_memory,
                host_memory=resources.host_memory,
                scratch=resources.scratch_dir,
                drivers_scratch=scratch,
            )
            for rank, slot in enumerate(slots)
        )
        self.facts = self.call_all(workers.Worker.facts)
        self.device = self.facts[0].device
        if resources.device == "cuda" and self.device == "cpu":
            raise InputError("--device cuda was given, and the workers have no GPU")
        notices = chain(self._nccl_failures.values(), *self.call_all(workers.Worker.take_notices))
        self.notices = list(dict.fromkeys(notices))

    def serve(self, listing: "Listing") -> None:
        """Let the workers read this checkpoint through the driver."""
        self.files.sources.update(listing.stamps)
        if (origin := listing.repo) is not None:
            absent = (path for path, stamp in listing.stamps.items() if stamp is None)
            self.files.remote |= dict.fromkeys(absent, origin)
            if origin.kind == "bucket":
                self.lend_credentials(origin.name)

    def open_output(self, folder: Path, inbox: Path, bucket: Bucket | None = None) -> list[bool]:
        """Let the workers read `folder` and write to `inbox`. Returns which do so directly."""
        self.files.results = folder
        self.files.inbox = inbox
        if bucket is not None:
            self.lend_credentials(bucket.url)
        return self.call_all(workers.Worker.open_uploader, inbox, bucket)

    def checksums(self, paths: list[Path]) -> list[str]:
        """Return the SHA-256 of each file, of the driver's or in the output's bucket.

        The workers that see a file share the work. The driver reads one that none of them sees,
        sooner than send it over the network. The workers need not have been started.
        """
        if not paths:
            return []
        self.slots()  # waits for the workers
        seen = self.call_all(workers.Worker.sees, {path: stamp_of(path) for path in paths})
        shares: list[list[Path]] = [[] for _ in seen]
        unseen: list[Path] = []
        for path in paths:
            able = (share for share, each in zip(shares, seen, strict=True) if path in each)
            min(able, key=len, default=unseen).append(path)
        tickets = [  # a few files at a time, so that the watchdog sees progress
            self.submit(rank, workers.Worker.checksums, share[at : at + READ_TOGETHER])
            for rank, share in enumerate(shares)
            for at in range(0, len(share), READ_TOGETHER)
        ]
        taken = chain(checksums(unseen), *self.gather(tickets))
        found = dict(zip(chain(unseen, *shares), taken, strict=True))
        return [found[path] for path in paths]

    def assign(
        self,
        role: Callable[Concatenate["WorkerContext", "Group", Args], Role],
        rank: int | None = None,
    ) -> Callable[Args, Remote[Role]]:
        """Return a function that makes a role on every worker, or only on `rank`.

        The role replaces the one that they had. Call it as `pool.assign(Role)(arguments)`.
        """

        def make(*args: Args.args, **kwargs: Args.kwargs) -> Remote[Role]:
            ranks = range(self.size) if rank is None else [rank]
            call = Call(workers.Worker.assign, role, args, kwargs)
            self.gather([self.send(each, call) for each in ranks])
            return _RemoteRole(self)

        return make

    def fastest_dtype(self, source: "torch.dtype") -> "torch.dtype":
        """Return the compute type that all workers prefer for this source, or else float32."""
        import torch

        choices = set(self.call_all(workers.Worker.fastest_dtype, source))
        return choices.pop() if len(choices) == 1 else torch.float32

    def evaluation_dtype(self, resources: Resources, source: "torch.dtype") -> "torch.dtype":
        """Return the type in which a loss is measured: on CPUs float32, so all kinds agree."""
        import torch

        if resources.dtype is not None:
            return getattr(torch, resources.dtype)
        return torch.float32 if self.device == "cpu" else self.fastest_dtype(source)

    def _probe_nccl(self, groups_of: GroupsOf | None) -> bool:
        """Make the NCCL communicators. Returns False if that ended a worker, so all must restart.

        torch ends the process on an asynchronous NCCL error, so only the driver can fall back.
        That may also happen some time after a failed probe, so such a probe is never repeated.
        Groups are probed separately, as NCCL may work within a node and not between nodes.
        """
        scopes = {"among all workers": [list(range(self.size))]}
        if groups_of is not None and len(groups := groups_of(self.nodes)) > 1:
            scopes["within a segment's group"] = groups
        for scope, groups in scopes.items():
            if scope in self._nccl_failures:
                continue
            notice = f"tensors travel through gloo, which is slower, as NCCL fails {scope}"
            members = [(rank, ranks) for ranks in groups if len(ranks) > 1 for rank in ranks]
            try:
                obstacles = self.gather(
                    self.submit(r, workers.Worker.use_nccl, g) for r, g in members
                )
            except (WorkerLost, WorkerCrashed) as error:
                cause = f"the workers were restarted after its probe, in which {first_line(error)}"
                self._nccl_failures[scope] = f"{notice}: {cause}"
                return False
            if obstacle := next(filter(None, obstacles), None):
                self._nccl_failures[scope] = f"{notice}: {obstacle}"
        return True


class InProcessPool(WorkerPool):
    """One worker in the driver's process. A call runs when its result is asked for."""

    size = 1

    def __init__(self, on_cpu: bool = False) -> None:
        super().__init__()
        self.worker = workers.Worker(on_cpu=on_cpu)
        self._queue: deque[Ticket[Any]] = deque()

    def send(self, rank: int, call: Call["Worker", Result]) -> Ticket[Result]:
        self._queue.append(Ticket(call))
        return self._queue[-1]

    def as_completed(
        self, tickets: Mapping[Ticket[Result], Label]
    ) -> Iterator[tuple[Label, Result]]:
        waiting = dict(tickets)
        try:
            while waiting:
                ticket = self._queue.popleft()
                result = ticket.handle.on(self.worker)
                ticket.handle = None  # its arguments may be large
                if ticket in waiting:
                    yield waiting.pop(ticket), result
        except BaseException as error:
            self._queue.clear()
            if is_out_of_memory(error):
                raise OutOfMemory.of(error) from None
            raise

    @contextmanager
    def listening(self, on_report: OnReport) -> Iterator[None]:
        """Have the worker call `on_report` itself, from its writing thread.

        If that raises, the worker stops at its next commit. The driver then gets its own error
        back, and not the worker's account of it.
        """
        failures: list[Exception] = []

        def deliver(message: Any) -> None:
            try:
                on_report(message)
            except Exception as error:
                failures.append(error)
                raise

        self.worker.context.on_report = deliver
        try:
            yield
        except Exception as error:
            if failures and failures[0] is not error:
                raise failures.pop() from None
            raise
        finally:
            failures.clear()  # a traceback would keep the failed call's tensors
            del self.worker.context.on_report

    def slots(self) -> list[WorkerSlot]:
        return [WorkerSlot("", self.worker.host, None)]

    def close(self) -> None:
        self.worker.close()

    def restart(self) -> None:
        self._queue.clear()
        self.close()
        self.worker = type(self.worker)(on_cpu=self.worker.on_cpu)
        gc.collect()  # the failed call's tensors


class _RemoteRole(Remote[Role]):
    """The role that each of a pool's workers has now."""

    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self.size = pool.size

    def send(self, rank: int, call: Call[Role, Result]) -> Ticket[Result]:
        return self._pool.submit(rank, workers.Worker.act, call)

    def as_completed(
        self, tickets: Mapping[Ticket[Result], Label]
    ) -> Iterator[tuple[Label, Result]]:
        return self._pool.as_completed(tickets)


def _thread_limit() -> int | None:
    """Return the user's OMP_NUM_THREADS. On a cluster it means nothing, as Ray always sets it."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return (int(outermost) or None) if outermost.isdecimal() else None
