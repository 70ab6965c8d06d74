"""Copies to and from a device that run beside its compute, and the time that compute waits."""

import threading
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workers.cuda.device import CudaStreams
from workers.runtime.pinned_pool import HostPool
from workers.runtime.pinning import Pinner
from workers.runtime.tensors import TensorInfo


@dataclass(frozen=True)
class Transfer:
    """A copy that has been started. The tensors hold their values only after the event."""

    tensors: list[Tensor]
    event: Any


class Copier:
    """Copies tensors to and from a device on streams of their own, ordered by events."""

    def __init__(self, streams: CudaStreams, pinner: Pinner) -> None:
        self.streams = streams
        self.pinner = pinner
        self.pool = HostPool(pinner)
        self._in_flight: list[tuple[Any, object]] = []
        self._lock = threading.Lock()
        self.moved: Counter[str] = Counter()  # bytes, as "to_device" and "to_host"

    def to_device(
        self, sources: Sequence[Tensor], into: Sequence[Tensor] | None = None
    ) -> Transfer:
        """Start copying host tensors, which must not change until the event.

        `into` must be memory from `CudaStreams.empty`, which only the `in` stream is using.
        """
        streams = self.streams
        copies = [streams.empty(each) for each in sources] if into is None else list(into)
        for copy, source in zip(copies, sources, strict=True):
            streams.copy("in", copy, source)
        event = streams.mark("in")
        self._count("to_device", sources)
        self.hold(event, list(sources))
        return Transfer(copies, event)

    def use(self, transfer: Transfer, purpose: str) -> list[Tensor]:
        """Make the compute stream wait for a `to_device`, and return its tensors."""
        self.streams.wait("compute", transfer.event, purpose)
        for tensor in transfer.tensors:
            self.streams.keep(tensor, "compute")
        return transfer.tensors

    def to_host(self, sources: Sequence[Tensor], into: Sequence[Tensor] | None = None) -> Transfer:
        """Start copying device tensors, once the compute that is queued has made them."""
        streams = self.streams
        sources = [each.detach().contiguous() for each in sources]
        copies = [self.buffer(TensorInfo.of(s)) for s in sources] if into is None else list(into)
        streams.wait("out", streams.mark("compute"))
        for copy, source in zip(copies, sources, strict=True):
            streams.copy("out", copy, source)
        event = streams.mark("out")
        self._count("to_host", sources)
        self.hold(event, (sources, copies))
        return Transfer(copies, event)

    def buffer(self, info: TensorInfo) -> Tensor:
        """Return pinned memory, which goes back to the pool with the last view of it."""
        self._let_go()
        return self.pool.buffer(info)

    def pinned(self, tensor: Tensor) -> Tensor:
        """Return the tensor in pinned memory, as a copy from pageable memory would block."""
        if self.streams.is_pinned(tensor):
            return tensor
        return self.buffer(TensorInfo.of(tensor)).copy_(tensor)

    def settle(self, event: Any) -> None:
        """Wait on the host for one transfer, and for nothing else."""
        if event is not None:
            self.streams.block(event)
            self._let_go()

    def hold(self, event: Any, memory: object) -> None:
        """Keep `memory` alive until the event, so that its pool cannot reuse it too early."""
        with self._lock:
            self._in_flight.append((event, memory))
        self._let_go()

    def _let_go(self) -> None:
        with self._lock:
            self._in_flight = [
                each for each in self._in_flight if not self.streams.is_done(each[0])
            ]

    def _count(self, way: str, tensors: Sequence[Tensor]) -> None:
        with self._lock:
            self.moved[way] += sum(tensor.nbytes for tensor in tensors)


def copier_for(device: torch.device, pinned_cap: int | None = None) -> Copier | None:
    """Return a copier for a GPU, or None where the device's memory is the host's."""
    return Copier(CudaStreams(device), Pinner(pinned_cap)) if device.type == "cuda" else None


class IdleMeter:
    """Measures the time for which a worker's device has nothing to compute.

    A GPU works on while its host waits, so there a wait is timed on the compute stream.
    """

    def __init__(self, streams: CudaStreams | None = None) -> None:
        self._streams = streams
        self._thread: int | None = None  # the one that feeds the device, while it is measured
        self._pending: deque[tuple[Any, Any]] = deque()
        self._seconds = 0.0

    @contextmanager
    def measuring(self) -> Iterator[None]:
        self._thread = threading.get_ident()
        try:
            yield
        finally:
            self._thread = None

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Count this time as idle, unless it is inside another wait or on another thread."""
        thread = threading.get_ident()
        if thread != self._thread:
            yield
            return
        self._thread = None
        start = self._now()
        try:
            yield
        finally:
            self._thread = thread
        self._pending.append((start, self._now()))
        self._accumulate()

    @property
    def seconds(self) -> float:
        self._accumulate()
        return self._seconds

    def _now(self) -> Any:
        return time.perf_counter() if self._streams is None else self._streams.mark("compute")

    def _accumulate(self) -> None:
        streams = self._streams
        while self._pending and (streams is None or streams.is_done(self._pending[0][1])):
            start, end = self._pending.popleft()
            self._seconds += end - start if streams is None else start.elapsed_time(end) / 1000
