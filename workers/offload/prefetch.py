"""Bringing weights to the device on a second thread, ahead of their use."""

import time
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workers.offload.weights_map import Key, WeightsMap
from workers.runtime.copies import Transfer

_Loaded = tuple[dict[Key, Tensor], Transfer | None]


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
