"""The local weights map: each weight's value, in a checkpoint, on disk or in host slabs."""

from collections.abc import Iterator, MutableMapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from torch import Tensor

from workers.offload.direct import read_regions
from workers.offload.sources import CheckpointSource, Link, WeightSource
from workers.runtime.copies import Copier, Transfer
from workers.runtime.pinned_pool import HostPool
from workers.runtime.pinning import aligned
from workers.runtime.slabs import DiskArena, HostArena, Region
from workers.runtime.tensor_info import TensorInfo
from workers.storage.encoded import fill_on_host

Tier = Literal["cpu", "disk"]
_BAND_BYTES = 8 << 20  # of a weight on its way from its source to the disk tier


class Rows(NamedTuple):
    """A run of a weight's first dimension."""

    key: str
    rows: range


Key = str | Rows


class WeightsMap(MutableMapping[str, Tensor]):
    """New values go to host slabs while `host_budget` lasts, and to disk after that."""

    def __init__(
        self,
        host_budget: int | None = None,
        folder: Path | None = None,
        copier: Copier | None = None,
    ) -> None:
        """With a `copier`, copies to and from its device overlap with the compute there."""
        self.copier = copier
        pinner = copier.pinner if copier else None
        # The events after which a weight's host memory has been read, or written.
        self._read: dict[str, Any] = {}
        self._written: dict[str, Any] = {}
        self.host_budget = host_budget
        self.host = HostArena(pinner)
        self.disk = DiskArena(folder)
        self.staging = HostPool(pinner) if copier is None else copier.pool
        self._regions: dict[str, Region] = {}
        self._linked: dict[str, Link] = {}

    def link(
        self, key: str, source: WeightSource, info: TensorInfo, name: str | None = None
    ) -> None:
        """Say that `source` has this weight, under `name` or the key, without reading it."""
        self._regions.pop(key, None)
        self._linked[key] = Link(source, info, key if name is None else name)

    def link_of(self, key: Key) -> Link | None:
        """Where the weight is, if it is still in its source."""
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
        """These weights in host memory: in place if they are there, else in staging buffers."""
        found = {key: self._in_place(key) for key in keys if self.tier(key) == "cpu"}
        links = {key: link for key in keys if (link := self.link_of(key)) is not None}
        if links:
            buffers = self.staging.stage([self.info(key) for key in links])
            for (key, link), buffer in zip(links.items(), buffers, strict=True):
                fill_on_host(link.fills(_rows(key), buffer))
                found[key] = buffer
        if on_disk := {key: self._region(key) for key in keys if key not in found}:
            found |= read_regions(on_disk, self.staging)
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
        if key not in self:
            raise KeyError(key)
        return self._in_place(key) if key in self._regions else self.on_host([key])[key]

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
