"""A few large allocations that many tensors share, in host memory or in files."""

import mmap
import os
import weakref
from collections import defaultdict, deque
from dataclasses import dataclass
from itertools import accumulate, takewhile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from workers.runtime.pinning import PAGE, Pinner, aligned, host_slab
from workers.runtime.scratch import Scratch
from workers.runtime.tensors import TensorInfo, buffer_of

_SLAB_BYTES = 256 << 20


def as_tensor(raw: np.ndarray, info: TensorInfo) -> Tensor:
    """Return a tensor over `raw` that keeps it alive.

    Its storage is its own, so safetensors and transformers do not take neighbours as tied.
    """
    if not info.numel:
        return torch.empty(info.shape, dtype=info.dtype)
    return torch.frombuffer(raw, dtype=info.dtype, count=info.numel).view(info.shape)


@dataclass(frozen=True, eq=False)
class Slab:
    raw: np.ndarray
    descriptor: int | None = None  # of the file behind it, on the disk tier


@dataclass(frozen=True)
class Region:
    """One tensor's place. On disk `view` is a mapping, which costs no memory until touched."""

    slab: Slab
    offset: int
    view: Tensor

    def write(self, value: Tensor) -> None:
        if self.slab.descriptor is None:
            self.view.copy_(value.detach())
            return
        data = buffer_of(value.cpu())
        done = 0
        while done < len(data):
            done += os.pwrite(self.slab.descriptor, data[done:], self.offset + done)

    def read_into(self, out: Tensor) -> None:
        if self.slab.descriptor is None:
            out.copy_(self.view)
            return
        data = buffer_of(out)
        done = 0
        while done < len(data):
            got = os.preadv(self.slab.descriptor, [data[done:]], self.offset + done)
            if not got:
                raise OSError("an offload file was cut short while it was in use")
            done += got


class Arena:
    """Packs tensors into slabs. A region is reused only once no tensor refers to it."""

    def __init__(self, pinner: Pinner | None = None) -> None:
        self._pinner = pinner
        self.slabs: list[Slab] = []
        self.used_bytes = 0
        self.expected_bytes = 0  # still to come, so that the last slab is no larger than needed
        self.upcoming: deque[int] = deque()  # or better, the size of each in turn
        self._end = 0
        self._holes: dict[int, list[tuple[Slab, int]]] = defaultdict(list)

    def place(self, info: TensorInfo) -> Region:
        nbytes = aligned(info.nbytes)
        if self._holes[nbytes]:
            slab, offset = self._holes[nbytes].pop()
        else:
            if not self.slabs or self._end + nbytes > self.slabs[-1].raw.nbytes:
                wanted = self.expected_bytes or self._wanted(nbytes)
                self.slabs.append(self._new_slab(max(nbytes, min(wanted, _SLAB_BYTES))))
                self._end = 0
            slab = self.slabs[-1]
            offset = self._end
            self._end += nbytes
            self.used_bytes += nbytes
        self.expected_bytes = max(0, self.expected_bytes - nbytes)
        if self.upcoming:
            self.upcoming.popleft()
        raw = slab.raw[offset : offset + nbytes]
        weakref.finalize(raw, self._holes[nbytes].append, (slab, offset)).atexit = False
        if self._pinner is not None:
            self._pinner.count_live(raw)
        return Region(slab, offset, as_tensor(raw, info))

    def _wanted(self, nbytes: int) -> int:
        """Choose the next slab's size to fit a whole number of tensors: pinned memory is scarce."""
        ends = takewhile(lambda end: end <= _SLAB_BYTES, accumulate(map(aligned, self.upcoming)))
        guess = min(max(self.used_bytes // 4, 1 << 20), _SLAB_BYTES)
        return max(ends, default=0) if self.upcoming else guess // nbytes * nbytes

    def _new_slab(self, nbytes: int) -> Slab:
        raise NotImplementedError


class HostArena(Arena):
    def _new_slab(self, nbytes: int) -> Slab:
        return Slab(host_slab(nbytes, self._pinner))


class DiskArena(Arena):
    """Packs tensors into files, in a new folder under `parent` that goes when the arena does."""

    def __init__(self, parent: Path | None) -> None:
        super().__init__()
        self._parent = parent
        self.folder: Path | None = None

    def _new_slab(self, nbytes: int) -> Slab:
        if self.folder is None:
            scratch = Scratch(self._parent)
            self.folder = scratch.folder
            weakref.finalize(self, scratch.remove)
        descriptor = os.open(self.folder / f"slab-{len(self.slabs)}", os.O_RDWR | os.O_CREAT, 0o600)
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, aligned(nbytes, PAGE))
        return Slab(np.frombuffer(mmap.mmap(descriptor, 0), np.uint8), descriptor)
