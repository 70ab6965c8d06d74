"""Pinning host memory under a cap, and counting what is pinned, what is in use and what is not."""

import logging
import mmap
import threading
import weakref
from contextlib import suppress
from typing import ClassVar, Protocol

import numpy as np
import torch

from workers.errors import size
from workers.runtime.machine import total_host_bytes

PAGE = mmap.PAGESIZE
_ALIGNMENT = 64
# Held for arithmetic only. Finalizers take it, and the collector may run one while it is held.
_counting = threading.RLock()
log = logging.getLogger("shardline.worker")


def aligned(nbytes: int, alignment: int = _ALIGNMENT) -> int:
    return -(-max(nbytes, 1) // alignment) * alignment


class Trimmable(Protocol):
    def trim(self) -> None:
        """Give back pinned memory that is not in use."""


class Pinner:
    """Pins slabs at their true size until a cap is reached; later ones stay pageable.

    A cap that is given covers this pinner alone. The default, half of the node's memory, covers
    all that the process has pinned.
    """

    _process_bytes: ClassVar[int] = 0
    _pools: ClassVar[weakref.WeakSet[Trimmable]] = weakref.WeakSet()

    def __init__(self, cap: int | None = None) -> None:
        self.cap = total_host_bytes() // 2 if cap is None else cap
        self._covers_process = cap is None
        self.pinned_bytes = 0
        self.peak_pinned_bytes = 0
        self.live_bytes = 0  # the part of the slabs that tensors are using
        self.peak_live_bytes = 0
        self.pageable_bytes = 0  # all that was asked for and could not be pinned
        self._warned = False

    def share_node(self, workers: int) -> None:
        """Take an equal part of the default cap, as one of this many processes on the node."""
        self.cap = total_host_bytes() // 2 // workers

    @property
    def room(self) -> int:
        return self.cap - (Pinner._process_bytes if self._covers_process else self.pinned_bytes)

    def reclaim_from(self, pool: Trimmable) -> None:
        """Have this pool give back its idle slabs before anything is left pageable."""
        with _counting:
            Pinner._pools.add(pool)

    def pin(self, slab: np.ndarray, needed: int | None = None) -> bool:
        """Pin a new slab for as long as it lives. If that fails, `needed` bytes fall back."""
        if not self._reserve(slab.nbytes):
            reason = f"the cap of {size(self.cap)} is reached"
        elif not self.register(self.faulted_in(slab).ctypes.data, slab.nbytes):
            self._count_pinned(-slab.nbytes)
            reason = "the CUDA driver refused"
        else:
            self.peak_pinned_bytes = max(self.peak_pinned_bytes, self.pinned_bytes)
            weakref.finalize(slab, self._unpin, slab.ctypes.data, slab.nbytes).atexit = False
            return True
        with _counting:
            self.pageable_bytes += needed or slab.nbytes
        if not self._warned:
            log.warning("some host memory is not pinned, so it copies more slowly: %s", reason)
        self._warned = True
        return False

    def count_live(self, part: np.ndarray) -> None:
        """Count this part of a slab as in use, for as long as the array lives."""
        self._count_live(part.nbytes)
        weakref.finalize(part, self._count_live, -part.nbytes).atexit = False

    def faulted_in(self, slab: np.ndarray) -> np.ndarray:
        """Write a zero to each page of a new slab, on torch's threads, so that the system maps it.

        Otherwise the pages fault while they are pinned, under a lock that all CUDA calls wait for.
        """
        torch.from_numpy(slab)[::PAGE].zero_()
        return slab

    def register(self, address: int, nbytes: int) -> bool:
        # torch's own pinned allocator would round the size up to a power of two.
        if int(torch.cuda.cudart().cudaHostRegister(address, nbytes, 0)) == 0:
            return True
        with suppress(RuntimeError):  # CUDA reports the error once more, at the next kernel
            torch.zeros(1, device="cuda").add_(1)
        return False

    def unregister(self, address: int) -> None:
        torch.cuda.cudart().cudaHostUnregister(address)

    def _reserve(self, nbytes: int) -> bool:
        with _counting:
            pools = list(Pinner._pools) if nbytes > self.room else []
        for pool in pools:
            pool.trim()
        with _counting:
            fits = nbytes <= self.room
            if fits:
                self._count_pinned(nbytes)
        return fits

    def _unpin(self, address: int, nbytes: int) -> None:
        self.unregister(address)
        self._count_pinned(-nbytes)

    def _count_pinned(self, change: int) -> None:
        with _counting:
            self.pinned_bytes += change
            Pinner._process_bytes += change

    def _count_live(self, change: int) -> None:
        with _counting:
            self.live_bytes += change
            self.peak_live_bytes = max(self.peak_live_bytes, self.live_bytes)


def host_slab(nbytes: int, pinner: Pinner | None) -> np.ndarray:
    """Return page-aligned bytes that go back to the system with the last view of them."""
    pages = mmap.mmap(-1, aligned(nbytes, PAGE), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    slab = np.frombuffer(pages, np.uint8)
    if pinner is not None:
        pinner.pin(slab)
    return slab
