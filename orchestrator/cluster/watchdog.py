"""Telling a pool that hangs from one that is only slow."""

import time
from collections.abc import Callable, Collection

_LONGEST_STEP_S = 2.0


class Watchdog:
    """A worker hangs if its heartbeat stops. The pool hangs if no busy worker makes progress.

    Each poll counts for at most `_LONGEST_STEP_S`, so a paused driver does not report a hang.
    """

    def __init__(self, limit: float | None, clock: Callable[[], float] = time.monotonic) -> None:
        self.limit = limit
        self._clock = clock
        self._polled_at = clock()
        self._silent: dict[int, float] = {}
        self._advanced: set[int] = set()
        self._ended: set[int] = set()
        self._stalled = 0.0

    def __len__(self) -> int:
        """The workers that have been heard from."""
        return len(self._silent)

    def beat(self, rank: int, advancing: bool) -> None:
        if rank in self._ended:
            return
        self._silent[rank] = 0.0
        if advancing:
            self._advanced.add(rank)

    def forget(self, rank: int) -> None:
        self._ended.add(rank)
        self._silent.pop(rank, None)

    def progress(self) -> None:
        self._stalled = 0.0

    def verdict(self, busy: Collection[int]) -> tuple[int | None, str] | None:
        """None if all is well. Else the rank that hangs, if it is known, and the symptom."""
        now = self._clock()
        step = min(now - self._polled_at, _LONGEST_STEP_S)
        self._polled_at = now
        advanced = self._advanced
        self._advanced = set()
        self._stalled = 0.0 if advanced.intersection(busy) else self._stalled + step
        for rank in list(self._silent):
            self._silent[rank] += step
        if self.limit is None:
            return None
        quietest = max(list(self._silent), key=self._silent.__getitem__, default=None)
        silence = 0.0 if quietest is None else self._silent[quietest]
        if silence > self.limit:
            return quietest, f"no heartbeat for {self.limit:.0f} s"
        # A frozen worker stalls the others too, and is the better thing to report.
        if self._stalled > self.limit and silence < self.limit / 2:
            return None, f"none has advanced for {self.limit:.0f} s"
        return None
