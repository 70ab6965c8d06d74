"""A stand-in for a GPU's streams: each stream runs late on a thread, and free memory is poisoned.

Like a real device, a stream keeps no tensor alive: it works on addresses.
"""

import ctypes
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workers.cuda.device import CudaStreams, StreamName
from workers.runtime.copies import Copier
from workers.runtime.pinning import Pinner
from workers.runtime.slabs import as_tensor
from workers.runtime.tensors import TensorInfo

POISON = 0xFF  # NaN in every float type
Event = Future  # which the stream completes when it gets there


class Registry(Pinner):
    """Keeps every slab mapped, so that a late copy finds poison or other values, not a fault."""

    def __init__(self) -> None:
        super().__init__()
        self.slabs: list[np.ndarray] = []

    def pin(self, slab: np.ndarray, needed: int | None = None) -> bool:
        self.slabs.append(slab)
        self.pinned_bytes += slab.nbytes
        slab.fill(POISON)
        return True

    def has(self, tensor: Tensor) -> bool:
        return any(0 <= tensor.data_ptr() - each.ctypes.data < each.nbytes for each in self.slabs)


class _StreamThread:
    """Runs work in order. Unlike a `ThreadPoolExecutor`, it takes no lock to queue some.

    Finalizers queue work, and the garbage collector may run one inside any executor's `submit`.
    """

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Event, Callable[[], Any]] | None] = SimpleQueue()
        threading.Thread(target=self._serve, args=(self._queue,), daemon=True).start()
        weakref.finalize(self, self._queue.put, None)

    def submit(self, work: Callable[[], Any]) -> Event:
        done: Event = Event()
        self._queue.put((done, work))
        return done

    @staticmethod
    def _serve(queue: SimpleQueue[tuple[Event, Callable[[], Any]] | None]) -> None:
        while (item := queue.get()) is not None:
            try:
                item[0].set_result(item[1]())
            except Exception as error:  # raised again in the thread that waits
                item[0].set_exception(error)
            del item  # an idle stream keeps no tensor alive


class LateStreams(CudaStreams):
    """A stream with no delay runs in the caller, as torch's own operations do here."""

    def __init__(self, delays: dict[StreamName, float]) -> None:
        self.device = torch.device("cpu")
        self.pinner = Registry()
        self._delays = delays
        self._threads = {stream: _StreamThread() for stream in delays}
        self._owned: dict[
            int, tuple[np.ndarray, set[StreamName]]
        ] = {}  # by address, with its keepers
        self._free: dict[int, list[tuple[np.ndarray, list[Event]]]] = defaultdict(list)
        self._lock = threading.RLock()
        self.copies: dict[StreamName, int] = defaultdict(int)

    def queue(self, stream: StreamName, work: Callable[..., Any], *tensors: Tensor) -> Event:
        """Queue the work and return at once, as a kernel launch does."""
        aliases = list(map(self._alias, tensors))

        def late() -> Any:
            time.sleep(self._delays.get(stream, 0))
            return work(*aliases)

        return self._submit(stream, late)

    def is_on_device(self, tensor: Tensor) -> bool:
        return not self.pinner.has(tensor)

    def is_pinned(self, tensor: Tensor) -> bool:
        return self.pinner.has(tensor)

    def empty(self, like: Tensor, stream: StreamName = "in") -> Tensor:
        with self._lock:
            free = self._free[like.nbytes]
            ready = next(
                (i for i, (_, marks) in enumerate(free) if all(map(Event.done, marks))), None
            )
            raw = (
                np.full(max(like.nbytes, 1), POISON, np.uint8)
                if ready is None
                else free.pop(ready)[0]
            )
            self._owned[raw.ctypes.data] = (raw, set())
        lease = np.frombuffer(raw.data, np.uint8)
        weakref.finalize(lease, self._release, raw, stream).atexit = False
        return as_tensor(lease, TensorInfo.of(like))

    def keep(self, tensor: Tensor, stream: StreamName) -> None:
        if tensor.numel():
            self._owned[tensor.data_ptr()][1].add(stream)

    def copy(self, stream: StreamName, out: Tensor, source: Tensor) -> None:
        self.copies[stream] += 1
        self.queue(stream, Tensor.copy_, out, source)

    def run(self, stream: StreamName, work: Callable[..., object], *tensors: Tensor) -> None:
        self.queue(stream, work, *tensors)

    def mark(self, stream: StreamName) -> Event:
        return self._submit(stream, lambda: None)

    def wait(self, stream: StreamName, event: Event, purpose: str | None = None) -> None:
        self._submit(stream, event.result)

    def block(self, event: Event) -> None:
        event.result()

    def is_done(self, event: Event) -> bool:
        return event.done()

    def stalled_seconds(self) -> dict[str, float]:
        return {}

    def close(self) -> None:
        for thread in self._threads.values():
            thread.submit(int).result()

    def _submit(self, stream: StreamName, work: Callable[[], Any]) -> Event:
        if stream in self._threads:
            return self._threads[stream].submit(work)
        done: Event = Event()
        done.set_result(work())
        return done

    def _release(self, raw: np.ndarray, stream: StreamName) -> None:
        """The stream that allocated it may reuse it at once, unless another was to keep it."""
        marks = list(map(self.mark, self._owned[raw.ctypes.data][1]))

        def poison() -> None:
            for mark in marks:
                mark.result()
            raw.fill(POISON)

        with self._lock:
            self._free[raw.nbytes].append((raw, [self._submit(stream, poison)]))

    def _alias(self, tensor: Tensor) -> Tensor:
        known = tensor.data_ptr() in self._owned or self.pinner.has(tensor)
        if not known or not tensor.numel() or not tensor.is_contiguous():
            return tensor.detach()
        memory = (ctypes.c_uint8 * tensor.nbytes).from_address(tensor.data_ptr())
        return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)


def late_copier(delays: dict[StreamName, float]) -> Copier:
    streams = LateStreams(delays)
    return Copier(streams, streams.pinner)
