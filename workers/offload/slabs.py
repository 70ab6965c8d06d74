"""A few large allocations that many tensors share, in host memory or in files."""

import logging
import mmap
import os
import shutil
import tempfile
import weakref
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, takewhile
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from workers.checkpoint.files import TensorInfo
from workers.errors import size

SLAB_BYTES = 256 << 20
_ALIGNMENT = 64
_PAGE = 4096
log = logging.getLogger("shardline.worker")


def aligned(nbytes: int, alignment: int = _ALIGNMENT) -> int:
    return -(-max(nbytes, 1) // alignment) * alignment


def as_tensor(raw: np.ndarray, info: TensorInfo) -> Tensor:
    """A tensor over `raw` that keeps it alive.

    Its storage is its own, so safetensors and transformers do not take slab-mates for ties.
    """
    if not info.numel:
        return torch.empty(info.shape, dtype=info.dtype)
    return torch.frombuffer(raw, dtype=info.dtype, count=info.numel).view(info.shape)


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


class Pinner:
    """Pins slabs at their true size until a cap is reached; later ones stay pageable."""

    def __init__(self, cap: int | None = None) -> None:
        self.cap = psutil.virtual_memory().total // 2 if cap is None else cap
        self.pinned_bytes = 0
        self._warned = False

    def pin(self, slab: np.ndarray) -> None:
        if self.pinned_bytes + slab.nbytes > self.cap:
            self._warn(f"the cap of {size(self.cap)} is reached")
        elif not self.register(slab.ctypes.data, slab.nbytes):
            self._warn("the CUDA driver refused")
        else:
            self.pinned_bytes += slab.nbytes
            weakref.finalize(slab, self._unpin, slab.ctypes.data, slab.nbytes).atexit = False

    def register(self, address: int, nbytes: int) -> bool:
        # torch's own pinned allocator would round the size up to a power of two.
        if int(torch.cuda.cudart().cudaHostRegister(address, nbytes, 0)) == 0:
            return True
        with suppress(RuntimeError):  # CUDA reports the error once more, at the next kernel
            torch.zeros(1, device="cuda").add_(1)
        return False

    def unregister(self, address: int) -> None:
        torch.cuda.cudart().cudaHostUnregister(address)

    def _unpin(self, address: int, nbytes: int) -> None:
        self.unregister(address)
        self.pinned_bytes -= nbytes

    def _warn(self, reason: str) -> None:
        if not self._warned:
            log.warning("some host weights are not pinned, so they copy more slowly: %s", reason)
        self._warned = True


def host_slab(nbytes: int, pinner: Pinner | None) -> np.ndarray:
    """Page-aligned bytes that go back to the system when the last view of them is gone."""
    pages = mmap.mmap(-1, aligned(nbytes, _PAGE), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    slab = np.frombuffer(pages, np.uint8)
    if pinner is not None:
        pinner.pin(slab)
    return slab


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
        data, offset = as_bytes(value.cpu()).numpy().data, self.offset
        while data:
            written = os.pwrite(self.slab.descriptor, data, offset)
            data, offset = data[written:], offset + written

    def read_into(self, out: Tensor) -> None:
        if self.slab.descriptor is None:
            out.copy_(self.view)
            return
        data, offset = as_bytes(out).numpy().data, self.offset
        while data:
            got = os.preadv(self.slab.descriptor, [data], offset)
            if not got:
                raise OSError("an offload file was cut short while it was in use")
            data, offset = data[got:], offset + got


class Arena:
    """Packs tensors into slabs. A region is reused only once no tensor refers to it."""

    def __init__(self) -> None:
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
                self.slabs.append(self._new_slab(max(nbytes, min(wanted, SLAB_BYTES))))
                self._end = 0
            slab, offset = self.slabs[-1], self._end
            self._end += nbytes
            self.used_bytes += nbytes
        self.expected_bytes = max(0, self.expected_bytes - nbytes)
        if self.upcoming:
            self.upcoming.popleft()
        raw = slab.raw[offset : offset + nbytes]
        weakref.finalize(raw, self._holes[nbytes].append, (slab, offset)).atexit = False
        return Region(slab, offset, as_tensor(raw, info))

    def _wanted(self, nbytes: int) -> int:
        """Pinned room is dear, so a slab ends where a tensor does: a known one, or its like."""
        ends = takewhile(lambda end: end <= SLAB_BYTES, accumulate(map(aligned, self.upcoming)))
        guess = min(max(self.used_bytes // 4, 1 << 20), SLAB_BYTES)
        return max(ends, default=0) if self.upcoming else guess // nbytes * nbytes

    def _new_slab(self, nbytes: int) -> Slab:
        raise NotImplementedError


class HostArena(Arena):
    def __init__(self, pinner: Pinner | None) -> None:
        super().__init__()
        self._pinner = pinner

    def _new_slab(self, nbytes: int) -> Slab:
        return Slab(host_slab(nbytes, self._pinner))


class DiskArena(Arena):
    """Its files are in a new folder under `parent`, which goes when the arena does."""

    def __init__(self, parent: Path | None) -> None:
        super().__init__()
        self._parent = parent
        self.folder: Path | None = None

    def _new_slab(self, nbytes: int) -> Slab:
        if self.folder is None:
            if self._parent is not None:
                self._parent.mkdir(parents=True, exist_ok=True)
            self.folder = Path(tempfile.mkdtemp(prefix="shardline-offload-", dir=self._parent))
            weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        descriptor = os.open(self.folder / f"slab-{len(self.slabs)}", os.O_RDWR | os.O_CREAT, 0o600)
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, aligned(nbytes, _PAGE))
        return Slab(np.frombuffer(mmap.mmap(descriptor, 0), np.uint8), descriptor)


class StagingPool:
    """Reusable host slabs for weights on their way from disk.

    On a CPU the staged tensors are the onloaded weights, and a caller or autograd may still hold
    one after its block is offloaded. So a slab comes back only when its last tensor is gone.
    """

    def __init__(self, pinner: Pinner | None) -> None:
        self._pinner = pinner
        self._idle: list[np.ndarray] = []
        self._sizes: list[int] = []
        self.peak_bytes = 0

    def stage(self, infos: list[TensorInfo]) -> list[Tensor]:
        sizes = [aligned(info.nbytes) for info in infos]
        slab = self._take(sum(sizes))
        # Slices of a slice would refer to the slab itself; this array is the base of its own.
        lease = np.frombuffer(slab.data, np.uint8)
        weakref.finalize(lease, self._idle.append, slab).atexit = False
        ends = np.cumsum(sizes)
        return [
            as_tensor(lease[end - nbytes : end], info)
            for info, nbytes, end in zip(infos, sizes, ends, strict=True)
        ]

    def _take(self, nbytes: int) -> np.ndarray:
        for index, slab in enumerate(self._idle):
            if nbytes <= slab.nbytes <= nbytes + nbytes // 8 + _PAGE:
                return self._idle.pop(index)
        # Idle slabs of other sizes make way, so that the pool grows only when it must.
        while self._idle and sum(self._sizes) + nbytes > self.peak_bytes:
            self._sizes.remove(self._idle.pop().nbytes)
        slab = host_slab(nbytes, self._pinner)
        self._sizes.append(slab.nbytes)
        self.peak_bytes = max(self.peak_bytes, sum(self._sizes))
        return slab
