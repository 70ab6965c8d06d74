"""Activations on a device with streams: one leaves and one arrives while another is in use."""

import threading
from collections import deque
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from workers.offload.copies import Copier, Transfer
from workers.spill import SpillStore
from workers.wire import Frozen, taken_apart

_LEAVING = 2  # values at once; each keeps its device memory until it has landed


@dataclass(frozen=True)
class _Landing(Frozen):
    event: Any


class BufferedSpillStore(SpillStore):
    """A key is a tuple. Those that differ only in their last part are read in the order stored."""

    def __init__(self, budget: int, folder: Path, copier: Copier) -> None:
        super().__init__(budget, folder, copier.lanes.device)
        self._copier = copier
        self._leaving: deque[Any] = deque()
        self._arriving: dict[Hashable, Future[tuple[Frozen, Transfer]]] = {}
        self._origins = WeakIdKeyDictionary()  # a device tensor -> its host copy, and its version
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="activations")
        self._order = threading.Lock()

    def put(self, key: Hashable, value: Any) -> None:
        parts = value if isinstance(value, Frozen) else taken_apart(value)
        hosted = [self._host_copy(tensor) for tensor in parts.tensors]
        moving = [t for t, host in zip(parts.tensors, hosted, strict=True) if host is None]
        with self._order:
            while len(self._leaving) >= _LEAVING:
                self._copier.settle(self._leaving.popleft())
            transfer = self._copier.to_host(moving)
            self._leaving.append(transfer.event)
        copies = iter(transfer.tensors)
        tensors = [next(copies) if host is None else host for host in hosted]
        super().put(key, _Landing(parts.structure, tensors, transfer.event))

    def frozen(self, key: Hashable) -> Frozen:
        frozen = super().frozen(key)
        self._copier.settle(getattr(frozen, "event", None))
        return frozen

    def get(self, key: Hashable) -> Any:
        early = self._arriving.pop(key, None)
        frozen, transfer = self._fetch(key) if early is None else early.result()
        if (following := self._after(key)) is not None and following not in self._arriving:
            for stale in list(self._arriving)[:-1]:  # two runs of keys may be read in turn
                self._forget(stale)
            self._arriving[following] = self._thread.submit(self._fetch, following)
        tensors = self._copier.use(transfer, "activations")
        for tensor, host in zip(tensors, frozen.tensors, strict=True):
            self._origins[tensor] = (host, tensor._version)
        return Frozen(frozen.structure, tensors).thaw(None)

    def discard(self, key: Hashable) -> None:
        self._forget(key)
        super().discard(key)

    def _spill(self, frozen: Frozen) -> Path:
        self._copier.settle(getattr(frozen, "event", None))
        return super()._spill(frozen)

    def _fetch(self, key: Hashable) -> tuple[Frozen, Transfer]:
        frozen = self.frozen(key)
        return frozen, self._copier.to_device(list(map(self._copier.pinned, frozen.tensors)))

    def _forget(self, key: Hashable) -> None:
        if (early := self._arriving.pop(key, None)) is not None and not early.cancel():
            early.exception()  # it may be reading the file that is about to go

    def _after(self, key: Any) -> Hashable | None:
        with self._changed:
            keys: list[Any] = list(self._values)
        later = dropwhile(key.__ne__, keys)
        return next((each for each in later if each != key and each[:-1] == key[:-1]), None)

    def _host_copy(self, tensor: Tensor) -> Tensor | None:
        """A tensor that came from the host and has not changed need not go back."""
        if not self._copier.lanes.is_on_device(tensor):
            return tensor.detach().cpu().contiguous()
        host, version = self._origins.get(tensor, (None, None))
        return host if version == tensor._version else None
