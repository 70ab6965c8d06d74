"""Host buffers of any size and lifetime, cut from slabs that are pinned once and reused."""

import threading
import weakref
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Sequence
from itertools import accumulate, count
from typing import NamedTuple

import numpy as np
from torch import Tensor

from workers.runtime.pinning import PAGE, Pinner, aligned, host_slab
from workers.runtime.slabs import as_tensor
from workers.runtime.tensors import TensorInfo

_SLACK = 1.15  # slabs over the live peak, beyond which idle slabs make way for a new one
_SIMILAR = 1.5  # buffers up to this many times as large are taken to be of the same kind
_GROWTH = 6  # small buffers share a new slab of this fraction of the live peak
_LEAST = 8 * PAGE  # a smaller slab would lose much of its last page


class _Span(NamedTuple):
    """Part of a slab. They sort by size, so that a search finds the best fit."""

    nbytes: int
    slab: int
    start: int


class HostPool:
    """A best-fit allocator that joins neighbouring holes.

    A buffer lies in one slab, since CUDA cannot copy across two registered ranges. Pinning is
    slow, so an idle slab stays until its room is wanted for another slab, or until `trim`.

    One small buffer can make a large slab useless to a large one. Where a budget matters more than
    the cost of new slabs, a `frugal` pool gives each buffer a slab of about its own size.

    A buffer comes back when its last view is gone. That may be on any thread, and inside this
    class if the garbage collector runs there, so it only joins a queue that the next call empties.
    """

    def __init__(self, pinner: Pinner | None) -> None:
        self._pinner = pinner
        self.frugal = pinner is None  # a pageable slab costs little to replace
        self._slabs: dict[int, np.ndarray] = {}
        self._numbers = count()
        self._holes: list[_Span] = []
        self._hole_at: dict[tuple[int, int], _Span] = {}  # by slab, and either end
        self._returned: deque[_Span] = deque()
        self._lock = threading.Lock()
        self._recent: deque[int] = deque(maxlen=256)  # sizes that were asked for
        self._live_bytes = 0
        self._peak_live_bytes = 0
        self.peak_bytes = 0  # of the slabs
        if pinner is not None:
            pinner.reclaim_from(self)

    @property
    def nbytes(self) -> int:
        return sum(slab.nbytes for slab in list(self._slabs.values()))

    def buffer(self, info: TensorInfo) -> Tensor:
        return as_tensor(self._lease(aligned(info.nbytes)), info)

    def stage(self, infos: Sequence[TensorInfo]) -> list[Tensor]:
        """Return tensors that are used together, in one buffer that comes back with the last."""
        sizes = [aligned(info.nbytes) for info in infos]
        lease = self._lease(aligned(sum(sizes)))
        return [
            as_tensor(lease[end - nbytes : end], info)
            for info, nbytes, end in zip(infos, sizes, accumulate(sizes), strict=True)
        ]

    def trim(self) -> None:
        """Give back every idle slab. A pool that is busy is left alone, as it may be the caller."""
        if self._lock.acquire(blocking=False):
            try:
                self._collect()
                self._release_idle(down_to=0)
            finally:
                self._lock.release()

    def _lease(self, nbytes: int) -> np.ndarray:
        with self._lock:
            self._collect()
            self._peak_live_bytes = max(self._peak_live_bytes, self._live_bytes + nbytes)
            self._recent.append(nbytes)
            span = self._cut(nbytes)
            if span is None:  # it stays out of the pool, so that it is not used again
                return host_slab(nbytes, None)
            self._live_bytes += span.nbytes
            room = self._slabs[span.slab].data[span.start : span.start + nbytes]
        # Slices of a slice would refer to the slab itself; this array is the base of its own.
        lease = np.frombuffer(room, np.uint8)
        weakref.finalize(lease, self._returned.append, span).atexit = False
        if self._pinner is not None:
            self._pinner.count_live(lease)
        return lease

    def _cut(self, nbytes: int) -> _Span | None:
        """Take room from the smallest hole that has it. None if no more can be pinned."""
        at = bisect_left(self._holes, (nbytes,))
        hole = self._holes[at] if at < len(self._holes) else None
        if hole is None or (self.frugal and hole.nbytes > nbytes + nbytes // 8 + PAGE):
            hole = self._grow(nbytes)
        if hole is None:
            return None
        self._remove(hole)
        if self.frugal:
            return hole
        if hole.nbytes > nbytes:
            self._add(_Span(hole.nbytes - nbytes, hole.slab, hole.start + nbytes))
        return _Span(nbytes, hole.slab, hole.start)

    def _grow(self, nbytes: int) -> _Span | None:
        """Add a slab that has room for this buffer, and give it as one hole."""
        if self.frugal:
            self._release_idle(down_to=max(self.peak_bytes, self._peak_live_bytes) - nbytes)
        slab = host_slab(nbytes if self.frugal else self._shared_slab_bytes(nbytes), None)
        if self._pinner is not None and not self._pinner.pin(slab, needed=nbytes):
            return None
        hole = _Span(slab.nbytes, next(self._numbers), 0)
        self._slabs[hole.slab] = slab
        self._add(hole)
        self.peak_bytes = max(self.peak_bytes, self.nbytes)
        return hole

    def _shared_slab_bytes(self, nbytes: int) -> int:
        """Choose a new slab's size. Idle ones make way if the pool would grow too far."""
        assert self._pinner is not None
        limit = min(int(_SLACK * self._peak_live_bytes), self.nbytes + self._pinner.room)
        # What is left at a slab's end is lost, so it has room for a whole number of such buffers.
        slot = max(each for each in self._recent if each <= _SIMILAR * nbytes)
        wanted = max(slot, self._peak_live_bytes // _GROWTH)
        # It takes over the room of the slabs that go, so that it can do their work too.
        wanted += self._release_idle(down_to=limit - wanted)
        slots = max(-(-_LEAST // slot), min(wanted, limit - self.nbytes) // slot)
        return slots * slot if aligned(slots * slot, PAGE) <= self._pinner.room else nbytes

    def _release_idle(self, down_to: int) -> int:
        """Give back idle slabs, the smallest first, and return their bytes."""
        before = left = self.nbytes
        for hole in list(self._holes):
            if left > down_to and hole.nbytes == self._slabs[hole.slab].nbytes:
                self._remove(hole)
                del self._slabs[hole.slab]
                left -= hole.nbytes
        return before - left

    def _collect(self) -> None:
        while self._returned:
            nbytes, slab, start = self._returned.popleft()
            self._live_bytes -= nbytes
            for edge in (start, start + nbytes):
                if (neighbour := self._hole_at.get((slab, edge))) is not None:
                    self._remove(neighbour)
                    start = min(start, neighbour.start)
                    nbytes += neighbour.nbytes
            self._add(_Span(nbytes, slab, start))

    def _add(self, hole: _Span) -> None:
        insort(self._holes, hole)
        self._hole_at[hole.slab, hole.start] = hole
        self._hole_at[hole.slab, hole.start + hole.nbytes] = hole

    def _remove(self, hole: _Span) -> None:
        del self._holes[bisect_left(self._holes, hole)]
        del self._hole_at[hole.slab, hole.start]
        del self._hole_at[hole.slab, hole.start + hole.nbytes]
