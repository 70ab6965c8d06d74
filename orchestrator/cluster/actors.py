"""Workers as Ray actors."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import ray
from ray import cloudpickle

from orchestrator.cluster.crew import Crew, Label
from orchestrator.cluster.embedded import embedded_ray
from orchestrator.cluster.imports import import_heavy, importing_in_background
from workers.errors import InputError, RunError, WorkerLost
from workers.memory import keep_freed_memory

_START_S = 600
_GOODBYE_S = 5


class Host:
    """The thin actor around a `Worker`."""

    def __init__(self) -> None:
        keep_freed_memory()
        import_heavy(own_process=True)
        from workers.worker import Worker

        self._worker = Worker(ray.util.get_node_ip_address())

    def address(self) -> str:
        return self._worker.host

    def call(self, method: str, message: Any) -> Any:
        try:
            return _pack(getattr(self._worker, method)(*_unpack(message)))
        except (InputError, RunError):
            raise
        except Exception as error:
            trace = "".join(traceback.format_exception(error))
            raise RunError(f"a worker failed with {error!r}\n{trace}") from None


class RayCrew(Crew):
    def __init__(self, size: int) -> None:
        self.size = size
        gpus = int(ray.cluster_resources().get("GPU", 0))
        if 0 < gpus < size:
            raise InputError(f"{size} workers need a GPU each, and there are {gpus}")
        actor = ray.remote(Host).options(num_cpus=0, num_gpus=1 if gpus else 0)
        self.actors = [actor.remote() for _ in range(size)]
        self._addresses = [each.address.remote() for each in self.actors]
        self._ranks = {ticket: rank for rank, ticket in enumerate(self._addresses)}
        self.broken = False

    def submit(self, rank: int, method: str, *args: Any) -> Any:
        ticket = self.actors[rank].call.remote(method, _pack(args))
        self._ranks[ticket] = rank
        return ticket

    def as_completed(self, tickets: dict[Any, Label]) -> Iterator[tuple[Label, Any]]:
        waiting = dict(tickets)
        while waiting:
            # Calls that no one waits for are watched too: others may be blocked on their success.
            ready, _ = ray.wait(list(self._ranks), timeout=1)
            for ticket in ready:
                result = self._get(ticket)
                if ticket in waiting:
                    yield waiting.pop(ticket), _unpack(result)

    def hosts(self) -> list[str]:
        _, late = ray.wait(self._addresses, num_returns=self.size, timeout=_START_S)
        if late:
            raise RunError(f"{len(late)} of {self.size} workers did not start in {_START_S} s")
        return [self._get(ticket) for ticket in self._addresses]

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
                _pack(function)
            except Exception as error:  # pickling raises whatever the objects do
                raise InputError(f"{function!r} cannot be sent to a worker: {error}") from error
            yield

    def close(self) -> None:
        if not self._ranks and not self.broken:  # idle workers remove their own scratch files
            with suppress(ray.exceptions.RayError):
                goodbyes = [actor.call.remote("close", _pack(())) for actor in self.actors]
                ray.wait(goodbyes, num_returns=self.size, timeout=_GOODBYE_S)
        for actor in self.actors:
            ray.kill(actor)

    def _get(self, ticket: Any) -> Any:
        rank = self._ranks.pop(ticket, None)
        try:
            return ray.get(ticket)
        except ray.exceptions.RayTaskError as error:
            self.broken = True
            if isinstance(error.cause, InputError | RunError):
                raise error.cause from None
            raise RunError(f"worker {rank} failed: {error}") from None
        except ray.exceptions.RayError as error:
            self.broken = True
            cause = " ".join(str(error).strip().splitlines()[-1].split()[:60])
            raise WorkerLost(f"worker {rank} died: {cause}") from None


@contextmanager
def ray_crew(size: int, cpus: int) -> Iterator[RayCrew]:
    """Actors on the cluster that this process has already joined, or else on one of their own."""
    with ExitStack() as stack:
        with importing_in_background():
            if not ray.is_initialized():
                stack.enter_context(embedded_ray(cpus))
            crew = RayCrew(size)
            stack.callback(crew.close)
        yield crew


def _pack(value: Any) -> tuple[bytes, list[Any]]:
    """Ray would copy each tensor's whole storage, and cannot carry FP8; plain bytes it can."""
    from workers.wire import TensorsApart, freeze

    class Pickler(TensorsApart, cloudpickle.Pickler):
        pass

    frozen = freeze(value, Pickler)
    return frozen.header(), [buffer.numpy() for buffer in frozen.buffers()]


def _unpack(message: tuple[bytes, list[Any]]) -> Any:
    from workers.wire import Frozen

    frozen = Frozen.blank(message[0])
    for buffer, data in zip(frozen.buffers(), message[1], strict=True):
        buffer.numpy()[:] = data
    return frozen.thaw()
