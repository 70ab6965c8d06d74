"""The driver's handle on its workers, whether they are Ray actors or one in its own process.

`Worker` imports torch, which takes seconds, so it is imported only once the actors are starting.
"""

import gc
from abc import abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple

from orchestrator.base.settings import Resources
from orchestrator.cluster.checksums import Checksums
from orchestrator.cluster.remote import Label, Remote, Role, Ticket
from workers.errors import OutOfMemory, is_out_of_memory
from workers.runtime.call import Args, Call, Result
from workers.storage.durable import Stamp
from workers.storage.job_files import JobFiles

if TYPE_CHECKING:
    import torch

    from workers.comm.group import Group
    from workers.context import WorkerContext
    from workers.storage.source_reader import Listing
    from workers.worker import Worker


class WorkerSlot(NamedTuple):
    """Where a worker runs."""

    node: str
    host: str
    threads: int | None  # None: a share of the cores that the worker finds


class WorkerPool(Remote["Worker"]):
    def __init__(self) -> None:
        self.files = JobFiles()
        self.checksums = Checksums()

    @abstractmethod
    def slots(self) -> list[WorkerSlot]:
        """By rank, once all workers are there."""

    @abstractmethod
    def restart(self) -> None:
        """End the workers, and launch new ones on what is left. They have yet to be started."""

    @property
    def nodes(self) -> list[str]:
        """By rank."""
        return [slot.node for slot in self.slots()]

    @contextmanager
    def shipping(self, function: Any) -> Iterator[None]:
        """A user's function goes with its module's code, which workers may be unable to import."""
        yield

    def start(self, resources: Resources, scratch: Path) -> None:
        """Give the workers their ranks and budgets, and connect them.

        `scratch` is a folder of the driver's, which nodes that do not see it replace by their own.
        """
        from workers.worker import Worker, WorkerSettings

        slots = self.slots()
        neighbours = Counter(slot.host for slot in slots)
        rendezvous = self.call(0, Worker.open_rendezvous) if self.size > 1 else None
        settings = [
            WorkerSettings(
                rank=rank,
                size=self.size,
                neighbours=neighbours[slot.host],
                threads=resources.threads or slot.threads,
                device_memory=resources.device_memory,
                host_memory=resources.host_memory,
                scratch=resources.scratch_dir or scratch,
                scratch_is_chosen=resources.scratch_dir is not None,
                rendezvous=rendezvous,
            )
            for rank, slot in enumerate(slots)
        ]
        self.budgets = self.gather([self.submit(s.rank, Worker.start, s) for s in settings])
        self.facts = self.call_all(Worker.facts)
        self.device = self.facts[0].device
        self.notices = list(dict.fromkeys(chain(*self.call_all(Worker.take_notices))))

    def serve(self, listing: "Listing") -> None:
        """Let the workers read this checkpoint through the driver."""
        self.files.sources.update(listing.stamps)
        if listing.repo is not None:
            self.files.on_hub |= {
                path: (listing.repo, listing.name(path)) for path in listing.stamps
            }

    def open_output(self, folder: Path, inbox: Path) -> list[bool]:
        """Let them read `folder` and write to `inbox`. Says which of them reach those directly."""
        from workers.worker import Worker

        self.files.results = folder
        self.files.inbox = inbox
        return self.call_all(Worker.open_uploader, inbox)

    def start_hashing(self, stamps: dict[Path, Stamp], readers: dict[Path, list[int]]) -> None:
        """Fill `checksums` with these files', in about this order, while other calls go on.

        A file goes to one of the ranks that load it, so that their page cache spares the disk.
        """
        self.checksums.take_here(stamps, self.checksums.add)

    def assign(
        self,
        role: Callable[Concatenate["WorkerContext", "Group", Args], Role],
        rank: int | None = None,
    ) -> Callable[Args, Remote[Role]]:
        """`pool.assign(Role)(arguments)` makes a role on every worker, or only on `rank`.

        It replaces the role that they had.
        """
        from workers.worker import Worker

        def make(*args: Args.args, **kwargs: Args.kwargs) -> Remote[Role]:
            ranks = range(self.size) if rank is None else [rank]
            call = Call(Worker.assign, role, args, kwargs)
            self.gather([self.send(each, call) for each in ranks])
            return _RemoteRole(self)

        return make

    def compute_dtype(self, resources: Resources, source: "torch.dtype") -> "torch.dtype":
        import torch

        from workers.worker import Worker

        if resources.dtype is not None:
            return getattr(torch, resources.dtype)
        choices = set(self.call_all(Worker.fastest_dtype, source))
        return choices.pop() if len(choices) == 1 else torch.float32


class _RemoteRole(Remote[Role]):
    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self.size = pool.size

    def send(self, rank: int, call: Call[Role, Result]) -> Ticket[Result]:
        from workers.worker import Worker

        return self._pool.submit(rank, Worker.act, call)

    def as_completed(
        self, tickets: Mapping[Ticket[Result], Label]
    ) -> Iterator[tuple[Label, Result]]:
        return self._pool.as_completed(tickets)


class InProcessPool(WorkerPool):
    """One worker in the driver's process. A call runs when its result is asked for."""

    size = 1

    def __init__(self) -> None:
        from workers.worker import Worker

        super().__init__()
        self.worker = Worker()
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

    def slots(self) -> list[WorkerSlot]:
        return [WorkerSlot("", self.worker.host, None)]

    def close(self) -> None:
        self.checksums.stop()
        self.worker.close()

    def restart(self) -> None:
        self._queue.clear()
        self.close()
        self.worker = type(self.worker)()
        gc.collect()  # the failed call's tensors
