"""The local weights map, which has each weight's value, and loading from it ahead of use."""

import ctypes
import errno
import mmap
import os
import time
from collections.abc import Hashable, Iterator, Mapping, MutableMapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from workers.formats.encodings import fill_on_host
from workers.offload.checkpoints import CheckpointSource, SourceLink, WeightSource
from workers.runtime.copies import Copier, Transfer
from workers.runtime.pinned_pool import HostPool
from workers.runtime.pinning import PAGE, aligned
from workers.runtime.slabs import DiskArena, HostArena, Region, Slab, as_tensor
from workers.runtime.tensors import TensorInfo

_LEAST_BYTES = 256 << 10  # a smaller read would lose too much to whole pages
Tier = Literal["cpu", "disk"]
_BAND_BYTES = 8 << 20  # of a weight on its way from its source to the disk tier
_LIBC = ctypes.CDLL(None)


class Rows(NamedTuple):
    """A run of a weight's first dimension."""

    key: str
    rows: range


Key = str | Rows
_Loaded = tuple[dict[Key, Tensor], Transfer | None]


class WeightsMap(MutableMapping[str, Tensor]):
    """Holds each weight by its key: in a checkpoint, on disk or in host slabs.

    New values go to host slabs while `host_budget` lasts, and to disk after that.
    """

    def __init__(
        self,
        host_budget: int | None = None,
        folder: Path | None = None,
        copier: Copier | None = None,
    ) -> None:
        """With a `copier`, copies to and from its device overlap with the compute there."""
        self.copier = copier
        self.host_budget = host_budget
        self.host = HostArena(copier.pinner if copier else None)
        self.disk = DiskArena(folder)
        self.staging = copier.pool if copier else HostPool(None)
        self._regions: dict[str, Region] = {}
        self._linked: dict[str, SourceLink] = {}
        # The events after which a weight's host memory has been read, or written.
        self._read: dict[str, Any] = {}
        self._written: dict[str, Any] = {}

    def link(
        self, key: str, source: WeightSource, info: TensorInfo, name: str | None = None
    ) -> None:
        """Say that `source` has this weight, under `name` or the key, without reading it."""
        self._regions.pop(key, None)
        self._linked[key] = SourceLink(source, info, key if name is None else name)

    def link_of(self, key: Key) -> SourceLink | None:
        """Return where the weight is in its source, or None if the map has its own copy."""
        return self._linked.get(_whole(key))

    def info(self, key: Key) -> TensorInfo:
        link = self.link_of(key)
        whole = TensorInfo.of(self._regions[_whole(key)].view) if link is None else link.info
        return whole.info_of(_rows(key))

    def tier(self, key: Key) -> Tier:
        key = _whole(key)
        on_disk = key in self._linked or self._regions[key].slab.descriptor is not None
        return "disk" if on_disk else "cpu"

    def put(self, key: str, value: Tensor, tier: Tier | None = None) -> None:
        """Store a value: in place if it can be, else in `tier` or where the budget allows.

        The caller may change its tensor as soon as this returns.
        """
        info = TensorInfo.of(value)
        region = self._regions.get(key)
        if (
            region is None
            or TensorInfo.of(region.view) != info
            or tier not in (None, self.tier(key))
        ):
            region = self._place(info, tier)
        self._write(key, region, value)
        self._regions[key] = region
        self._linked.pop(key, None)

    def put_rows(self, part: Rows, value: Tensor) -> None:
        self.take_over(part.key)
        self._write(part.key, self._region(part), value)

    def take_over(self, key: str, tier: Tier | None = None) -> None:
        """Copy a weight from its source into the map, if it is not there yet."""
        if (link := self._linked.get(key)) is None:
            return
        region = self._place(link.info, tier)
        if region.slab.descriptor is None:
            fill_on_host(link.fills(None, region.view))
        else:
            has_rows = isinstance(link.source, CheckpointSource)
            for rows in link.info.bands(_BAND_BYTES) if has_rows else [None]:
                band = key_of(key, rows)
                _narrowed(region, rows).write(self.on_host([band])[band])
        self._regions[key] = region
        del self._linked[key]

    def on_host(self, keys: Sequence[Key]) -> dict[Key, Tensor]:
        """Return these weights in host memory: in place, or else in staging buffers."""
        found = {key: self._in_place(key) for key in keys if self.tier(key) == "cpu"}
        links = {key: link for key in keys if (link := self.link_of(key)) is not None}
        if links:
            buffers = self.staging.stage([self.info(key) for key in links])
            for (key, link), buffer in zip(links.items(), buffers, strict=True):
                fill_on_host(link.fills(_rows(key), buffer))
                found[key] = buffer
        if on_disk := {key: self._region(key) for key in keys if key not in found}:
            found |= _read_regions(on_disk, self.staging)
        return found

    def to_device(self, keys: Sequence[Key]) -> Transfer:
        """Start copying these weights. Those still in a source are decoded on the device."""
        copier = self.copier
        assert copier is not None
        tensors = {}
        for key in keys:
            if (link := self.link_of(key)) is not None:
                tensors[key] = link.upload(copier, _rows(key)).tensors[0]
        hosted = self.on_host([key for key in keys if key not in tensors])
        rest = copier.to_device(list(hosted.values()))  # its event follows the uploads too
        tensors |= zip(hosted, rest.tensors, strict=True)
        self._read |= dict.fromkeys(map(_whole, hosted), rest.event)
        return Transfer([tensors[key] for key in keys], rest.event)

    def _place(self, info: TensorInfo, tier: Tier | None) -> Region:
        needed = self.host.used_bytes + aligned(info.nbytes)
        fits = self.host_budget is None or needed <= self.host_budget
        return (self.host if tier == "cpu" or (tier is None and fits) else self.disk).place(info)

    def _region(self, key: Key) -> Region:
        return _narrowed(self._regions[_whole(key)], _rows(key))

    def _in_place(self, key: Key) -> Tensor:
        if self.copier is not None:
            self.copier.settle(self._written.get(_whole(key)))
        return self._region(key).view

    def _write(self, key: str, region: Region, value: Tensor) -> None:
        copier = self.copier
        if copier is not None:
            copier.settle(self._read.pop(key, None))
            if region.slab.descriptor is None and copier.streams.is_on_device(value):
                self._written[key] = copier.to_host([value], into=[region.view]).event
                # The value is the caller's, whose next kernel may change it. A clone would spare
                # this wait, but could double a model that is being offloaded from the device.
                copier.streams.wait("compute", self._written[key], "weights")
                return
            copier.settle(self._written.pop(key, None))
        region.write(value.clone() if _is_other_view(value, region.view) else value)

    def __getitem__(self, key: str) -> Tensor:
        return self.on_host([key])[key] if key in self._linked else self._in_place(key)

    def __setitem__(self, key: str, value: Tensor) -> None:
        self.put(key, value)

    def __delitem__(self, key: str) -> None:
        del (self._linked if key in self._linked else self._regions)[key]

    def __contains__(self, key: object) -> bool:
        return key in self._regions or key in self._linked

    def __iter__(self) -> Iterator[str]:
        return iter([*self._regions, *self._linked])

    def __len__(self) -> int:
        return len(self._regions) + len(self._linked)


class Prefetcher:
    """Brings weights to the device on a second thread, in the order they were asked for.

    A `unit` is any name for weights that load together, such as a block's hook.
    """

    def __init__(self, weights: WeightsMap, device: torch.device) -> None:
        self._weights = weights
        self._device = device
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="prefetch")
        self._loads: dict[Hashable, tuple[dict[Key, int], Future[_Loaded]]] = {}  # sizes, values
        self._last_copy: object = None
        self.hits = 0
        self.waited_s = 0.0

    @property
    def pending(self) -> dict[Key, int]:
        """Bytes by key of what is loading, or loaded and not yet taken."""
        return {key: n for sizes, _ in self._loads.values() for key, n in sizes.items()}

    def __contains__(self, unit: Hashable) -> bool:
        return unit in self._loads

    def is_in_place(self, keys: Sequence[Key], device: torch.device) -> bool:
        """Whether the weights can be used straight from host memory, with no copy."""
        copied = device == self._device and self._weights.copier is not None
        return device.type == "cpu" and not copied and {*map(self._weights.tier, keys)} <= {"cpu"}

    def start(self, unit: Hashable, keys: Sequence[Key]) -> None:
        sizes = {key: self._weights.info(key).nbytes for key in keys}
        self._loads[unit] = sizes, self._thread.submit(self._load, keys, self._device)

    def provide(self, unit: Hashable, tensors: Mapping[Any, Tensor]) -> None:
        """Have the next `take` of this unit give these tensors, which are on the device."""
        result: Future[_Loaded] = Future()
        result.set_result((dict(tensors), None))
        self._loads[unit] = {key: each.nbytes for key, each in tensors.items()}, result

    def take(self, unit: Hashable, keys: Sequence[Key], device: torch.device) -> dict[Any, Tensor]:
        """Return the weights on `device`, after waiting for their prefetch or loading them now."""
        started = time.perf_counter()
        _, load = self._loads.pop(unit, (None, None))
        tensors: dict[Key, Tensor] = {}
        if load is not None and device == self._device:
            tensors = self._usable(load)
            self.hits += 1
        if absent := [key for key in keys if key not in tensors]:
            if self.is_in_place(absent, device):
                tensors |= self._weights.on_host(absent)
            else:
                tensors |= self._usable(self._thread.submit(self._load, absent, device))
        self.waited_s += time.perf_counter() - started
        return tensors

    def drop(self, key: Key | None = None) -> None:
        """Forget the loads that hold a weight about to change, or all of them."""
        for unit, (sizes, load) in list(self._loads.items()):
            if key is None or key in sizes:
                del self._loads[unit]
                if not load.cancel():
                    load.exception()  # it must not go on reading what is being changed

    def _load(self, keys: Sequence[Key], device: torch.device) -> _Loaded:
        copier = self._weights.copier
        if device != self._device or copier is None:
            return {key: each.to(device) for key, each in self._weights.on_host(keys).items()}, None
        copier.settle(self._last_copy)  # so that this load can reuse its staging buffers
        transfer = self._weights.to_device(keys)
        self._last_copy = transfer.event
        return dict(zip(keys, transfer.tensors, strict=True)), transfer

    def _usable(self, load: Future[_Loaded]) -> dict[Key, Tensor]:
        tensors, transfer = load.result()
        if transfer is not None and self._weights.copier is not None:
            self._weights.copier.use(transfer, "weights")
        return tensors


def key_of(key: str, rows: range | None) -> Key:
    return key if rows is None else Rows(key, rows)


def _rows(key: Key) -> range | None:
    return key.rows if isinstance(key, Rows) else None


def _whole(key: Key) -> str:
    return key.key if isinstance(key, Rows) else key


def _is_other_view(value: Tensor, stored: Tensor) -> bool:
    """Whether it has the stored elements in another order, as their transpose does."""
    offset = value.data_ptr() - stored.data_ptr()
    return value.is_cpu and 0 <= offset < stored.nbytes and not value.is_contiguous()


def _narrowed(region: Region, rows: range | None) -> Region:
    if rows is None:
        return region
    offset = region.offset + rows.start * TensorInfo.of(region.view).row_bytes
    return Region(region.slab, offset, region.view[rows.start : rows.stop])


@dataclass
class _Run:
    """Whole pages of one file, and the regions in them."""

    slab: Slab
    start: int
    end: int
    regions: dict[Key, Region] = field(default_factory=dict)


def _read_regions(regions: Mapping[Key, Region], pool: HostPool) -> dict[Key, Tensor]:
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
        _LIBC.madvise(*_extent(buffer[: len(buffer) // PAGE * PAGE]), mmap.MADV_HUGEPAGE)
    found = {}
    for run in runs:
        pages, buffer = np.split(buffer, [run.end - run.start])
        _read_run(run, pages)
        for name, region in run.regions.items():
            first = region.offset - run.start
            found[name] = as_tensor(pages[first : first + infos[name].nbytes], infos[name])
    return found


def _runs(regions: Mapping[Key, Region]) -> list[_Run]:
    runs: list[_Run] = []
    for name, region in sorted(regions.items(), key=lambda r: (id(r[1].slab), r[1].offset)):
        start = region.offset // PAGE * PAGE
        end = aligned(region.offset + region.view.nbytes, PAGE)
        if not runs or runs[-1].slab is not region.slab or runs[-1].end < start:
            runs.append(_Run(region.slab, start, end))
        runs[-1].end = max(runs[-1].end, end)
        runs[-1].regions[name] = region
    return runs


def _read_run(run: _Run, pages: np.ndarray) -> None:
    """Read past the page cache if it lacks these pages, as it would only drop them again.

    Such a read also takes no core from the forward.
    """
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
    _LIBC.mincore(*_extent(mapped), ctypes.c_void_p(flags.ctypes.data))
    return 2 * int(np.count_nonzero(flags & 1)) > len(flags)


def _extent(memory: np.ndarray) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    return ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(memory.nbytes)
