"""Reading the disk tier past the page cache, so that a cold read takes no core from the forward."""

import ctypes
import errno
import mmap
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from workers.runtime.pinned_pool import HostPool
from workers.runtime.pinning import PAGE, aligned
from workers.runtime.slabs import Region, Slab, as_tensor
from workers.runtime.tensor_info import TensorInfo

_LEAST_BYTES = 256 << 10  # a smaller read would lose too much to whole pages
Name = TypeVar("Name")


@dataclass
class _Run:
    """Whole pages of one file, and the regions in them."""

    slab: Slab
    start: int
    end: int
    regions: dict[Any, Region] = field(default_factory=dict)


def read_regions(regions: Mapping[Name, Region], pool: HostPool) -> dict[Name, Tensor]:
    """Read regions of the disk tier into one buffer, with one request for each run of them."""
    infos = {name: TensorInfo.of(region.view) for name, region in regions.items()}
    if sum(info.nbytes for info in infos.values()) < _LEAST_BYTES:
        found = dict(zip(infos, pool.stage(list(infos.values())), strict=True))
        for name, region in regions.items():
            region.read_into(found[name])
        return found
    runs = _runs(regions)
    # Sizes are rounded up, so that equal weights take equal buffers wherever their pages begin.
    nbytes = sum(run.end - run.start for run in runs) + PAGE
    buffer = pool.buffer(TensorInfo((aligned(nbytes, 4 * PAGE),), torch.uint8)).numpy()
    buffer = buffer[-buffer.ctypes.data % PAGE :]
    if hasattr(mmap, "MADV_HUGEPAGE"):  # the kernel's work for a read is by the page
        _libc().madvise(*_extent(buffer[: len(buffer) // PAGE * PAGE]), mmap.MADV_HUGEPAGE)
    found = {}
    for run in runs:
        pages, buffer = np.split(buffer, [run.end - run.start])
        _read(run, pages)
        for name, region in run.regions.items():
            first = region.offset - run.start
            found[name] = as_tensor(pages[first : first + infos[name].nbytes], infos[name])
    return found


def _runs(regions: Mapping[Name, Region]) -> list[_Run]:
    runs: list[_Run] = []
    for name, region in sorted(regions.items(), key=lambda r: (id(r[1].slab), r[1].offset)):
        start = region.offset // PAGE * PAGE
        end = aligned(region.offset + region.view.nbytes, PAGE)
        if not runs or runs[-1].slab is not region.slab or runs[-1].end < start:
            runs.append(_Run(region.slab, start, end))
        runs[-1].end = max(runs[-1].end, end)
        runs[-1].regions[name] = region
    return runs


def _read(run: _Run, pages: np.ndarray) -> None:
    """What the page cache has is copied from there. What it has dropped it would drop again."""
    out = as_tensor(pages, TensorInfo(pages.shape, torch.uint8))
    if hasattr(os, "O_DIRECT") and not _is_mostly_cached(run):
        try:
            descriptor = os.open(f"/proc/self/fd/{run.slab.descriptor}", os.O_RDONLY | os.O_DIRECT)
            try:
                return Region(Slab(run.slab.raw, descriptor), run.start, out).read_into(out)
            finally:
                os.close(descriptor)
        except OSError as error:  # not every file system or kind of memory takes direct reads
            if error.errno not in (errno.EINVAL, errno.EFAULT, errno.ENOENT):
                raise
    Region(run.slab, run.start, out).read_into(out)


def _is_mostly_cached(run: _Run) -> bool:
    flags = np.zeros((run.end - run.start) // PAGE, np.uint8)
    mapped = run.slab.raw[run.start : run.end]
    _libc().mincore(*_extent(mapped), ctypes.c_void_p(flags.ctypes.data))
    return 2 * int(np.count_nonzero(flags & 1)) > len(flags)


def _extent(memory: np.ndarray) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    return ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(memory.nbytes)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
