"""The thin actor around a `Worker`, and the form in which calls travel to it."""

import traceback
from typing import Any

import ray
from ray import cloudpickle

from orchestrator.cluster.imports import import_heavy
from workers.errors import InputError, OutOfMemory, RunError, WorkerCrashed, is_out_of_memory
from workers.memory import keep_freed_memory
from workers.remote.depot import DepotAddress, DepotLink
from workers.remote.pulse import Pulse
from workers.runtime.gpus import hide_unusable_gpus, require_gpu

Message = tuple[bytes, list[Any]]


class Host:
    def __init__(self, address: str, depot: DepotAddress, rank: int) -> None:
        keep_freed_memory()
        self._address, self._depot = address, DepotLink(depot)
        self._worker: Any = None
        Pulse(self._depot, rank, self._is_advancing)

    def load(self) -> None:
        self._depot.ask("blank", 0)
        try:
            import_heavy(own_process=True)
        except ImportError as error:
            raise InputError(
                f"the node {self._address} lacks a library: {error}; see `shardline doctor`"
            ) from None
        from workers.worker import Worker

        if ray.get_runtime_context().get_assigned_resources().get("GPU"):
            require_gpu(self._address)
        else:
            hide_unusable_gpus()
        self._worker = Worker(self._address, self._depot)

    def call(self, method: str, message: Message) -> Message:
        try:
            return pack(getattr(self._worker, method)(*unpack(message)))
        except (InputError, RunError):
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise OutOfMemory.of(error) from None
            trace = "".join(traceback.format_exception(error))
            raise WorkerCrashed(f"a worker failed with {error!r}\n{trace}") from None

    def _is_advancing(self, computing: bool) -> bool:
        return computing if self._worker is None else self._worker.is_advancing(computing)


def pack(value: Any) -> Message:
    """Ray would copy each tensor's whole storage, and cannot carry FP8; plain bytes it can."""
    from workers.wire import TensorsApart, freeze

    class Pickler(TensorsApart, cloudpickle.Pickler):
        pass

    frozen = freeze(value, Pickler)
    return frozen.header(), [buffer.numpy() for buffer in frozen.buffers()]


def unpack(message: Message) -> Any:
    from workers.wire import Frozen

    frozen = Frozen.blank(message[0])
    for buffer, data in zip(frozen.buffers(), message[1], strict=True):
        buffer.numpy()[:] = data
    return frozen.thaw()
