"""Bringing weights to the device on a second thread, ahead of their use."""

import time
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from workers.offload.weights_map import WeightsMap


@dataclass(frozen=True)
class _Load:
    sizes: dict[str, int]
    result: Future[dict[str, Tensor]]


class Prefetcher:
    """Loads run one at a time, in the order they were asked for."""

    def __init__(self, weights: WeightsMap, device: torch.device) -> None:
        self._weights, self._device = weights, device
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="prefetch")
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._loads: dict[Hashable, _Load] = {}
        self.hits = 0
        self.waited_s = 0.0

    @property
    def pending(self) -> dict[str, int]:
        """Bytes by key of what is loading, or loaded and not yet taken."""
        return {key: n for load in self._loads.values() for key, n in load.sizes.items()}

    def __contains__(self, unit: Hashable) -> bool:
        return unit in self._loads

    def start(self, unit: Hashable, keys: Sequence[str]) -> None:
        sizes = {key: self._weights.info(key).nbytes for key in keys}
        result = self._thread.submit(self._load, keys, self._device)
        self._loads[unit] = _Load(sizes, result)

    def take(self, unit: Hashable, keys: Sequence[str], device: torch.device) -> dict[str, Tensor]:
        """The weights on `device`, waiting for a prefetch or loading them now."""
        started = time.perf_counter()
        load = self._loads.pop(unit, None)
        tensors: dict[str, Tensor] = {}
        if load is not None and device == self._device:
            tensors = load.result.result()
            self.hits += 1
        if absent := [key for key in keys if key not in tensors]:
            if device.type == "cpu" and all(self._weights.tier(key) == "cpu" for key in absent):
                tensors |= self._weights.on_host(absent)
            else:
                tensors |= self._thread.submit(self._load, absent, device).result()
        if device.type == "cuda":  # allocated on the side stream, and used on this one
            for tensor in tensors.values():
                tensor.record_stream(torch.cuda.current_stream(device))
        self.waited_s += time.perf_counter() - started
        return tensors

    def drop(self, key: str | None = None) -> None:
        """Forget the loads that hold a weight about to change, or all of them."""
        for unit, load in list(self._loads.items()):
            if key is None or key in load.sizes:
                del self._loads[unit]
                if not load.result.cancel():
                    load.result.exception()  # it must not go on reading what is being changed

    def _load(self, keys: Sequence[str], device: torch.device) -> dict[str, Tensor]:
        tensors = self._weights.on_host(keys)
        if device != self._device or self._stream is None:
            return {key: tensor.to(device) for key, tensor in tensors.items()}
        with torch.cuda.stream(self._stream):
            copies = {key: each.to(device, non_blocking=True) for key, each in tensors.items()}
        # Only this thread waits, and the staging slab is not given back before the copy ends.
        self._stream.synchronize()
        return copies
