"""The thin Ray actor around a `Worker`, and the form in which calls travel to it."""

import gc
import importlib
import os
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray import cloudpickle

from orchestrator.cluster.health import own_gpu
from workers.comm.heartbeat import Heartbeat
from workers.errors import (
    InputError,
    OutOfMemory,
    RunError,
    WorkerCrashed,
    WorkerLost,
    is_out_of_memory,
)
from workers.io.file_server import FileClient, FileServerAddress, FileService
from workers.runtime.machine import hide_unusable_gpus, keep_freed_memory, require_gpu

Message = tuple[bytes, list[Any]]
_LEAVING_S = 20


def import_heavy(own_process: bool = False) -> None:
    """Imports make many objects and little garbage, so the collector would only slow them."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        importlib.import_module("workers.worker")
        importlib.import_module("transformers.modeling_layers")
    finally:
        if own_process:
            gc.freeze()
        if collecting:
            gc.enable()


@contextmanager
def importing_in_background() -> Iterator[None]:
    def run() -> None:
        with suppress(Exception):  # it is raised again by the import that needs the module
            import_heavy()

    thread = threading.Thread(target=run, name="imports", daemon=True)
    thread.start()
    try:
        yield
    finally:
        thread.join()


class WorkerActor:
    def __init__(self, host: str, server: FileServerAddress, rank: int, on_cpu: bool) -> None:
        keep_freed_memory()
        self._on_cpu = on_cpu
        self._rank = rank
        self._host = host
        self._file_client = FileClient(server)
        self._worker: Any = None
        Heartbeat(self._file_client, rank, self._is_advancing)
        signal.signal(signal.SIGTERM, self._on_sigterm)

    def gpu(self) -> str | None:
        return own_gpu()

    def load(self) -> None:
        self._file_client.call(FileService.zeros, 0)
        try:
            import_heavy(own_process=True)
        except ImportError as error:
            raise InputError(
                f"the node {self._host} lacks a library: {error}; see `shardline doctor`"
            ) from None
        from workers.worker import Worker

        if ray.get_runtime_context().get_assigned_resources().get("GPU"):
            require_gpu(self._host)
        else:
            hide_unusable_gpus()
        self._worker = Worker(self._host, self._file_client, self._on_cpu)

    def call(self, message: Message) -> Message:
        try:
            return pack(unpack(message).on(self._worker))
        except (InputError, RunError):
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise OutOfMemory.of(error) from None
            trace = "".join(traceback.format_exception(error))
            raise WorkerCrashed(f"a worker failed with {error!r}\n{trace}") from None

    def _on_sigterm(self, *_: object) -> None:
        """Work goes on for a while, so that the driver can commit what is finished."""
        threading.Thread(target=self._leave, daemon=True).start()

    def _leave(self) -> None:
        with suppress(WorkerLost):
            self._file_client.call(FileService.leave, self._rank)
            time.sleep(_LEAVING_S)
        os._exit(1)

    def _is_advancing(self, computing: bool) -> bool:
        return computing if self._worker is None else self._worker.is_advancing(computing)


def pack(value: Any) -> Message:
    """Serialize to plain bytes: Ray would copy a view's whole storage, and cannot send FP8."""
    from workers.runtime.serializing import TensorsApart, serialize

    class Pickler(TensorsApart, cloudpickle.Pickler):
        pass

    serialized = serialize(value, Pickler)
    return serialized.header(), [buffer.numpy() for buffer in serialized.buffers()]


def unpack(message: Message) -> Any:
    from workers.runtime.serializing import Serialized

    serialized = Serialized.blank(message[0])
    for buffer, data in zip(serialized.buffers(), message[1], strict=True):
        buffer.numpy()[:] = data
    return serialized.deserialize()
