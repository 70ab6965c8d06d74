"""The local weights map: each weight's value, in a checkpoint, on disk or in host slabs."""

from collections.abc import Iterator, MutableMapping, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

from torch import Tensor

from workers.offload.upload import EncodedSource, upload
from workers.runtime.copies import Copier, Transfer
from workers.runtime.pinned_pool import HostPool
from workers.runtime.pinning import aligned
from workers.runtime.slabs import DiskArena, HostArena, Region
from workers.runtime.tensor_info import TensorInfo

Tier = Literal["cpu", "disk"]


class WeightSource(Protocol):
    """Weights that are already stored somewhere, such as in a checkpoint. It is only read."""

    def fill(self, tensors: dict[str, Tensor]) -> None:
        """Write each named weight into the host tensor given for it."""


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
        self._linked: dict[str, tuple[WeightSource, TensorInfo]] = {}

    def link(self, key: str, source: WeightSource, info: TensorInfo) -> None:
        """Say that `source` has this weight, without reading it."""
        self._regions.pop(key, None)
        self._linked[key] = (source, info)

    def info(self, key: str) -> TensorInfo:
        if key in self._linked:
            return self._linked[key][1]
        return TensorInfo.of(self._regions[key].view)

    def tier(self, key: str) -> Tier:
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
            needed = self.host.used_bytes + aligned(info.nbytes)
            fits = self.host_budget is None or needed <= self.host_budget
            arena = self.host if tier == "cpu" or (tier is None and fits) else self.disk
            region = arena.place(info)
        self._write(key, region, value)
        self._regions[key] = region
        self._linked.pop(key, None)

    def on_host(self, keys: Sequence[str]) -> dict[str, Tensor]:
        """These weights in host memory: in place if they are there, else in one staging buffer."""
        found = {key: self[key] for key in keys if self.tier(key) == "cpu"}
        absent = [key for key in keys if key not in found]
        if not absent:
            return found
        found |= zip(absent, self.staging.stage([self.info(key) for key in absent]), strict=True)
        for key in absent:
            if key in self._linked:
                self._linked[key][0].fill({key: found[key]})
            else:
                self._regions[key].read_into(found[key])
        return found

    def to_device(self, keys: Sequence[str]) -> Transfer:
        """Start copying these weights. Those of an `EncodedSource` are decoded on the device."""
        copier = self.copier
        assert copier is not None
        tensors = {}
        for key in keys:
            if key not in self._linked:
                continue
            source, info = self._linked[key]
            if isinstance(source, EncodedSource):
                tensors[key] = upload(copier, source, key, info).tensors[0]
        hosted = self.on_host([key for key in keys if key not in tensors])
        rest = copier.to_device(list(hosted.values()))  # its event follows the uploads too
        tensors |= zip(hosted, rest.tensors, strict=True)
        self._read |= dict.fromkeys(hosted, rest.event)
        return Transfer([tensors[key] for key in keys], rest.event)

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
        region.write(value)

    def __getitem__(self, key: str) -> Tensor:
        if key in self._regions:
            if self.copier is not None:
                self.copier.settle(self._written.get(key))
            return self._regions[key].view
        return self.on_host([key])[key]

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
