"""The driver's handle on its workers, wherever they run."""

import gc
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from orchestrator.base.progress import Progress
from orchestrator.base.settings import Resources
from workers.errors import OutOfMemory, is_out_of_memory
from workers.runtime.gpus import machine_has_gpus, usable_gpus
from workers.runtime.memory import usable_cores

Label = TypeVar("Label")


class WorkerSlot(NamedTuple):
    node: str
    host: str
    threads: int | None  # None: a share of the cores that the worker finds


class WorkerPool(ABC):
    """Each worker runs the calls submitted to it in order."""

    size: int

    @abstractmethod
    def submit(self, rank: int, method: str, *args: Any) -> Any:
        """Queue a call of a `Worker` method, and return a ticket for it."""

    @abstractmethod
    def as_completed(self, tickets: dict[Any, Label]) -> Iterator[tuple[Label, Any]]:
        """Each ticket's label and result as it arrives. Raises if a call fails or a worker dies."""

    @abstractmethod
    def slots(self) -> list[WorkerSlot]:
        """Where each worker is, once all are there."""

    @abstractmethod
    def restart(self) -> None:
        """End the workers, and begin new ones on what is left. They have yet to be started."""

    def hosts(self) -> list[str]:
        return [slot.host for slot in self.slots()]

    @contextmanager
    def shipping(self, function: Any) -> Iterator[None]:
        """A user's function goes with its module's code, which workers may be unable to import."""
        yield

    def gather(self, tickets: Iterable[Any]) -> list[Any]:
        results = dict(self.as_completed({ticket: at for at, ticket in enumerate(tickets)}))
        return [results[at] for at in range(len(results))]

    def call(self, rank: int, method: str, *args: Any) -> Any:
        return self.gather([self.submit(rank, method, *args)])[0]

    def everyone(self, method: str, *args: Any) -> list[Any]:
        return self.gather([self.submit(rank, method, *args) for rank in range(self.size)])

    def start(self, resources: Resources, scratch: Path) -> None:
        """Give the workers their ranks and budgets, and connect them.

        `scratch` is a folder of the driver's, which nodes that do not see it replace by their own.
        """
        from workers.worker import WorkerSettings

        slots = self.slots()
        neighbours = Counter(slot.host for slot in slots)
        rendezvous = self.call(0, "open_rendezvous") if self.size > 1 else None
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
        self.budgets = self.gather([self.submit(s.rank, "start", s) for s in settings])
        self.facts = self.everyone("facts")
        self.device = self.facts[0].device
        self.notices = list(dict.fromkeys(chain(*self.everyone("take_notices"))))

    def compute_dtype(self, resources: Resources, source: Any) -> Any:
        import torch

        if resources.dtype is not None:
            return getattr(torch, resources.dtype)
        choices = set(self.everyone("fastest_dtype", source))
        return choices.pop() if len(choices) == 1 else torch.float32


class InProcessPool(WorkerPool):
    """One worker in the driver's process. A call runs when its result is asked for."""

    size = 1

    def __init__(self) -> None:
        from workers.worker import Worker

        self.worker = Worker()
        self._queue: deque[tuple[object, str, tuple[Any, ...]]] = deque()

    def submit(self, rank: int, method: str, *args: Any) -> object:
        self._queue.append((ticket := object(), method, args))
        return ticket

    def as_completed(self, tickets: dict[Any, Label]) -> Iterator[tuple[Label, Any]]:
        waiting = dict(tickets)
        try:
            while waiting:
                ticket, method, args = self._queue.popleft()
                result = getattr(self.worker, method)(*args)
                if ticket in waiting:
                    yield waiting.pop(ticket), result
        except BaseException as error:
            self._queue.clear()
            if is_out_of_memory(error):
                raise OutOfMemory.of(error) from None
            raise

    def slots(self) -> list[WorkerSlot]:
        return [WorkerSlot("", self.worker.host, None)]

    def restart(self) -> None:
        self._queue.clear()
        self.worker.close()
        self.worker = type(self.worker)()
        gc.collect()  # the failed call's tensors


@contextmanager
def open_pool(
    resources: Resources, say: Callable[[str], None] | None = None
) -> Iterator[WorkerPool]:
    """Workers that are still importing while the caller plans. They end with the context."""
    # The driver's own GPUs, sound or not, mean nothing to a cluster that the job is sent to.
    counts_gpus = resources.address is None and machine_has_gpus()
    size = resources.workers or (counts_gpus and usable_gpus()) or 1
    if size > 1 or resources.address is not None:
        from orchestrator.cluster.ray_pool import ray_pool

        if resources.address is None:
            resources = resources.model_copy(update={"workers": size})
        tell = say or Progress(resources.quiet).say
        with ray_pool(resources, max(size, usable_cores()), tell) as pool:
            yield pool
        return
    alone = InProcessPool()
    try:
        yield alone
    finally:
        alone.worker.close()
