"""Reading and writing a weight, or some rows of it, for one operation."""

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from workers.offload.geometry import laid_out, meta_view
from workers.offload.placeholder import parameter_like, reshape, value_of, weight_of
from workers.offload.prefetch import Prefetcher
from workers.offload.routed import EXPERTS_AHEAD
from workers.offload.sources import Link
from workers.offload.weight import Weight
from workers.offload.weights_map import Rows, Tier, WeightsMap, key_of
from workers.runtime.slabs import as_bytes
from workers.runtime.tensor_info import TensorInfo

_serial = itertools.count()


@dataclass(eq=False)
class MapAccess:
    """The `Access` of a dispatch's weights."""

    weights: WeightsMap
    prefetcher: Prefetcher
    device: torch.device
    onload_weights: Callable[[list[Weight]], None]
    note_loaded: Callable[[int], None]  # told the bytes that an operation has, beside the onloaded

    def read(
        self, weight: Weight, rows: range | None = None, device: torch.device | None = None
    ) -> Tensor:
        key = key_of(weight.key, rows)
        with torch.inference_mode(False):  # inference tensors have no version to watch
            value = self.prefetcher.take(key, [key], device or self.device)[key].data
            value = laid_out(value, weight.strides).data
        self.note_loaded(value.nbytes)
        return value

    def each_row(self, weight: Weight, rows: Sequence[int]) -> Iterator[Tensor]:
        """One row at a time, while the next are loading. All are of one size, so buffers recur."""
        keys = [Rows(weight.key, range(row, row + 1)) for row in rows]
        try:
            for at, key in enumerate(keys):
                for ahead in keys[at : at + EXPERTS_AHEAD]:
                    if ahead not in self.prefetcher:
                        self.prefetcher.start(ahead, [ahead])
                yield self.read(weight, key.rows)
        finally:
            for key in keys:
                if key in self.prefetcher:
                    self.prefetcher.drop(key)

    def write(
        self, weight: Weight, value: Tensor, rows: range | None = None, tier: Tier | None = None
    ) -> None:
        self.prefetcher.drop(weight.key)
        if rows is not None:
            self.weights.put_rows(Rows(weight.key, rows), value)
            return
        self.weights.put(weight.key, value_of(value), tier)
        reshape(weight.placeholder, value, keep_format=True)

    def is_stored(self, weight: Weight, value: Tensor, rows: range | None = None) -> bool:
        key = key_of(weight.key, rows)
        stored = self.weights.on_host([key])[key]
        if TensorInfo.of(stored) != TensorInfo.of(value):
            return False
        same_memory = stored.data_ptr() == value.data_ptr() and value.is_contiguous()
        return same_memory or torch.equal(as_bytes(stored), as_bytes(value.cpu()))

    def is_in_place(self, weight: Weight) -> bool:
        is_hosted = self.prefetcher.is_in_place([weight.key], self.device)
        return is_hosted and weight.placeholder.is_contiguous()

    def onload(self, weight: Weight) -> None:
        self.onload_weights([weight])

    def copy_of(self, weight: Weight) -> Weight:
        """A weight of no module, with the value that this one has now."""
        copy = Weight(self.free_key(weight.key), weight.placeholder, self)
        if (link := self.weights.link_of(weight.key)) is not None:
            self.weights.link(copy.key, *link)
        else:
            self.weights.put(copy.key, self.weights[weight.key])
        self.disown(copy)
        return copy

    def disown(self, weight: Weight) -> None:
        """Keep its value only for as long as a tensor refers to it."""
        # Its own placeholder refers to it, and so would keep it until the collector runs.
        weight.placeholder = parameter_like(meta_view(weight.placeholder, 0), weight.placeholder)
        weight.expiry = weakref.finalize(weight, self.weights.__delitem__, weight.key)
        weight.expiry.atexit = False

    def free_key(self, name: str) -> str:
        return f"{name}#{next(_serial)}" if name in self.weights else name


def link_behind(tensor: Tensor) -> Link | None:
    """Where a weight is in its source, if this stands for one that is still only there."""
    weight = weight_of(tensor)
    if weight is None or weight.live is not None or not isinstance(weight.access, MapAccess):
        return None
    return weight.access.weights.link_of(weight.key)
