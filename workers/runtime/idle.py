"""The time for which a worker's device has nothing to compute."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from workers.cuda.streams import CudaStreams


class IdleMeter:
    """A GPU works on while its host waits, so there a wait is timed on the compute stream."""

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
        """A wait inside another, or on another thread, does not count."""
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
