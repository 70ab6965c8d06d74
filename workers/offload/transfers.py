"""Bringing weights to the device, ahead of use or for one operation, and writing them back."""

import itertools
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workers.offload.checkpoints import Link
from workers.offload.operations import EXPERTS_AHEAD
from workers.offload.placeholder import parameter_like, reshape, value_of, weight_of
from workers.offload.weight import Weight, laid_out, meta_view
from workers.offload.weights_map import Key, Rows, Tier, WeightsMap, key_of
from workers.runtime.copies import Transfer
from workers.runtime.slabs import as_bytes
from workers.runtime.tensors import TensorInfo

_Loaded = tuple[dict[Key, Tensor], Transfer | None]
_serial = itertools.count()


@dataclass(frozen=True)
class _Load:
    sizes: dict[Key, int]
    result: Future[_Loaded]


class Prefetcher:
    """Loads run one at a time, in the order they were asked for."""

    def __init__(self, weights: WeightsMap, device: torch.device) -> None:
        self._weights = weights
        self._device = device
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="prefetch")
        self._loads: dict[Hashable, _Load] = {}
        self._last_copy: object = None
        self.hits = 0
        self.waited_s = 0.0

    @property
    def pending(self) -> dict[Key, int]:
        """Bytes by key of what is loading, or loaded and not yet taken."""
        return {key: n for load in self._loads.values() for key, n in load.sizes.items()}

    def __contains__(self, unit: Hashable) -> bool:
        return unit in self._loads

    def is_in_place(self, keys: Sequence[Key], device: torch.device) -> bool:
        """Whether the weights can be used straight from host memory, with no copy."""
        copied = device == self._device and self._weights.copier is not None
        return device.type == "cpu" and not copied and {*map(self._weights.tier, keys)} <= {"cpu"}

    def start(self, unit: Hashable, keys: Sequence[Key]) -> None:
        sizes = {key: self._weights.info(key).nbytes for key in keys}
        result = self._thread.submit(self._load, keys, self._device)
        self._loads[unit] = _Load(sizes, result)

    def provide(self, unit: Hashable, tensors: Mapping[Any, Tensor]) -> None:
        """Have the next `take` of this unit give these tensors, which are on the device."""
        result: Future[_Loaded] = Future()
        result.set_result((dict(tensors), None))
        self._loads[unit] = _Load({key: each.nbytes for key, each in tensors.items()}, result)

    def take(self, unit: Hashable, keys: Sequence[Key], device: torch.device) -> dict[Any, Tensor]:
        """The weights on `device`, waiting for a prefetch or loading them now."""
        started = time.perf_counter()
        load = self._loads.pop(unit, None)
        tensors: dict[Key, Tensor] = {}
        if load is not None and device == self._device:
            tensors = self._usable(load.result)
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
        for unit, load in list(self._loads.items()):
            if key is None or key in load.sizes:
                del self._loads[unit]
                if not load.result.cancel():
                    load.result.exception()  # it must not go on reading what is being changed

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
