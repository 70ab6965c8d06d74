"""The local weights map: each weight's value, in a checkpoint, on disk or in host slabs."""

from collections.abc import Iterator, MutableMapping, Sequence
from pathlib import Path
from typing import Literal, Protocol

from torch import Tensor

from workers.checkpoint.files import TensorInfo
from workers.offload.slabs import DiskArena, HostArena, Pinner, Region, StagingPool, aligned

Tier = Literal["cpu", "disk"]


class Source(Protocol):
    """Weights that already lie somewhere, such as in a checkpoint. It is never written to."""

    def fill(self, tensors: dict[str, Tensor]) -> None:
        """Write each named weight into the host tensor given for it."""


class WeightsMap(MutableMapping[str, Tensor]):
    """New values go to host slabs while `host_budget` lasts, and to disk after that."""

    def __init__(
        self,
        host_budget: int | None = None,
        folder: Path | None = None,
        pinner: Pinner | None = None,
    ) -> None:
        self.host_budget = host_budget
        self.host, self.disk = HostArena(pinner), DiskArena(folder)
        self.staging = StagingPool(pinner)
        self._regions: dict[str, Region] = {}
        self._linked: dict[str, tuple[Source, TensorInfo]] = {}

    def link(self, key: str, source: Source, info: TensorInfo) -> None:
        """Say that `source` has this weight, without reading it."""
        self._regions.pop(key, None)
        self._linked[key] = (source, info)

    def is_linked(self, key: str) -> bool:
        return key in self._linked

    def info(self, key: str) -> TensorInfo:
        if key in self._linked:
            return self._linked[key][1]
        return TensorInfo.of(self._regions[key].view)

    def tier(self, key: str) -> Tier:
        on_disk = key in self._linked or self._regions[key].slab.descriptor is not None
        return "disk" if on_disk else "cpu"

    def put(self, key: str, value: Tensor, tier: Tier | None = None) -> None:
        """Store a value: in place if it can be, else in `tier` or where the budget allows."""
        info, region = TensorInfo.of(value), self._regions.get(key)
        if (
            region is None
            or TensorInfo.of(region.view) != info
            or tier not in (None, self.tier(key))
        ):
            needed = self.host.used_bytes + aligned(info.nbytes)
            fits = self.host_budget is None or needed <= self.host_budget
            arena = self.host if tier == "cpu" or (tier is None and fits) else self.disk
            region = arena.place(info)
        region.write(value)
        self._regions[key] = region
        self._linked.pop(key, None)

    def on_host(self, keys: Sequence[str]) -> dict[str, Tensor]:
        """These weights in host memory: in place if they are there, else in one staging slab."""
        found = {key: self._regions[key].view for key in keys if self.tier(key) == "cpu"}
        absent = [key for key in keys if key not in found]
        if not absent:
            return found
        found |= zip(absent, self.staging.stage([self.info(key) for key in absent]), strict=True)
        by_source: dict[Source, dict[str, Tensor]] = {}
        for key in absent:
            if key in self._linked:
                by_source.setdefault(self._linked[key][0], {})[key] = found[key]
            else:
                self._regions[key].read_into(found[key])
        for source, tensors in by_source.items():
            source.fill(tensors)
        return found

    def __getitem__(self, key: str) -> Tensor:
        if key in self._regions:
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
