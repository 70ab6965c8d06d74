"""The thin Ray actor around a `Worker`, with its heartbeat and the form in which calls travel."""

import gc
import importlib
import os
import signal
import threading
import time
import traceback
from collections import deque
from contextlib import suppress
from typing import Any

import psutil
import ray
from ray import cloudpickle

import workers
from orchestrator.cluster.health import own_gpu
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
_BEAT_S = 1.0
_WINDOW = 3  # beats
_LEAST_CPU_S = 0.015  # in a window; a thread that only wakes to sleep again uses less


class WorkerActor:
    """Runs the driver's calls on a `Worker`. Its heartbeat starts before torch is imported."""

    def __init__(self, host: str, server: FileServerAddress, rank: int, on_cpu: bool) -> None:
        keep_freed_memory()
        self._on_cpu = on_cpu
        self._rank = rank
        self._host = host
        self._file_client = FileClient(server)
        self._worker: Any = None
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()
        signal.signal(signal.SIGTERM, self._on_sigterm)

    def gpu(self) -> str | None:
        return own_gpu()

    def load(self) -> None:
        """Import the libraries, and make the worker."""
        self._file_client.call(FileService.zeros, 0)  # fails if the driver is out of reach
        try:
            import_heavy(own_process=True)
        except ImportError as error:
            raise InputError(
                f"the node {self._host} lacks a library: {error}; see `shardline doctor`"
            ) from None
        if ray.get_runtime_context().get_assigned_resources().get("GPU"):
            require_gpu(self._host)
        else:
            hide_unusable_gpus()
        self._worker = workers.Worker(self._host, self._file_client, self._on_cpu)

    def call(self, message: Message) -> Message:
        """Run a packed `Call`. Any failure is raised as one of Shardline's errors."""
        try:
            return pack(unpack(message).on(self._worker))
        except (InputError, RunError):
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise OutOfMemory.of(error) from None
            trace = "".join(traceback.format_exception(error))
            raise WorkerCrashed(f"a worker failed with {error!r}\n{trace}") from None

    def _beat(self) -> None:
        """Tell the driver each second that this process lives, and whether it is getting anywhere.

        Work shows as processor time of Python's threads; one that is blocked uses none.
        """
        history: deque[dict[int, float]] = deque([{}], _WINDOW + 1)
        process = psutil.Process()
        while True:
            ours = {each.native_id for each in threading.enumerate()} - {threading.get_native_id()}
            now = {t.id: t.user_time + t.system_time for t in process.threads() if t.id in ours}
            history.append(now)
            busy = any(spent - history[0].get(id_, 0) > _LEAST_CPU_S for id_, spent in now.items())
            advancing = busy if self._worker is None else self._worker.is_advancing(busy)
            with suppress(WorkerLost):  # the driver's watchdog notices the silence
                self._file_client.call(FileService.heartbeat, self._rank, advancing)
            time.sleep(_BEAT_S)

    def _on_sigterm(self, *_: object) -> None:
        threading.Thread(target=self._leave, daemon=True).start()

    def _leave(self) -> None:
        """Tell the driver, and exit after a while in which it can commit what is finished."""
        with suppress(WorkerLost):
            self._file_client.call(FileService.leave, self._rank)
            time.sleep(_LEAVING_S)
        os._exit(1)


def import_heavy(own_process: bool = False) -> None:
    """Import torch and transformers, with the garbage collector off, as it would slow them."""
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
