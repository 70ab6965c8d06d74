"""A transformers cache whose tensors stay with the owners of the blocks that made them.

A model asks its cache about any layer, such as how long the first is, so every process needs the
whole object. What travels is its outline: lengths, flags and counters, with each of the blocks'
tensors reduced to a key and a shape. Where such a tensor is not held, it is on the meta device.
"""

import io
import itertools
import pickle
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from workers.errors import InputError

# The methods by which generating changes a cache's tensors between forwards.
CHANGES = ("reorder_cache", "crop", "batch_repeat_interleave", "batch_select_indices", "reset")
_DEVICE = "device"


class Held(NamedTuple):
    key: Hashable
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Outline:
    structure: bytes
    tensors: list[Tensor | Held]


class CacheTensors:
    """One process's view of the caches of a generation. Only the caches keep tensors alive."""

    def __init__(self, name: Hashable, device: torch.device) -> None:
        self._new_keys = zip(itertools.repeat(name), itertools.count())
        self._device = device
        self._keys = WeakIdKeyDictionary()
        self._held: WeakValueDictionary[Hashable, Tensor] = WeakValueDictionary()

    def outline(self, cache: Any) -> Outline:
        structure, tensors = _taken_apart(cache)
        return Outline(structure, list(map(self._in_outline, tensors)))

    def fill(self, outline: Outline, cache: Any = None) -> Any:
        """The cache that has this outline. If one of its class is given, that becomes it."""
        unpickler = _Unpickler(io.BytesIO(outline.structure))
        unpickler.values = dict(enumerate(map(self._in_cache, outline.tensors)))
        unpickler.values[_DEVICE] = self._device
        kind, state = unpickler.load()
        cache = cache if type(cache) is kind else object.__new__(kind)
        vars(cache).clear()
        vars(cache).update(state)
        return cache

    def travelling(self, cache: Any) -> list[Tensor]:
        """The tensors that no owner holds, and that an outline therefore has whole."""
        return [each for each in _taken_apart(cache)[1] if each not in self._keys]

    def hold_new(self, cache: Any, travelled: Sequence[Tensor]) -> None:
        """What blocks have just made stays here. Counters travel, as others may read them."""
        old = set(map(id, travelled))
        for tensor in self.travelling(cache):
            is_state = tensor.ndim > 1 or tensor.is_floating_point()
            if is_state and id(tensor) not in old and not tensor.is_meta:
                self._name(tensor, next(self._new_keys))

    def name_absent(self, cache: Any) -> list[Hashable]:
        """After a change that all make alike: a new key for each tensor that is not here."""
        tensors = _taken_apart(cache)[1]
        keys: list[Hashable] = [next(self._new_keys) if each.is_meta else None for each in tensors]
        self.name_all(cache, keys)
        return keys

    def name_all(self, cache: Any, keys: list[Hashable]) -> None:
        for tensor, key in zip(_taken_apart(cache)[1], keys, strict=True):
            if key is not None:
                self._name(tensor, key)

    def _name(self, tensor: Tensor, key: Hashable) -> None:
        self._keys[tensor] = key
        if not tensor.is_meta:
            self._held[key] = tensor

    def _in_outline(self, tensor: Tensor) -> Tensor | Held:
        if (key := self._keys.get(tensor)) is not None:
            return Held(key, tuple(tensor.shape), tensor.dtype)
        if tensor.is_meta:
            raise InputError(
                "a layer's cache was read away from the worker that holds it; pass use_cache=False"
            )
        return tensor.clone()

    def _in_cache(self, entry: Tensor | Held) -> Tensor:
        if isinstance(entry, Tensor):
            return entry.to(self._device)
        if (tensor := self._held.get(entry.key)) is None:
            tensor = torch.empty(entry.shape, dtype=entry.dtype, device="meta")
            self._name(tensor, entry.key)
        return tensor


def _taken_apart(cache: Any) -> tuple[bytes, list[Tensor]]:
    """The tensors come in an order that is the same in every process."""
    structure = io.BytesIO()
    pickler = _Pickler(structure, pickle.HIGHEST_PROTOCOL)
    pickler.seen = {}
    state = {name: value for name, value in vars(cache).items() if name not in CHANGES}
    pickler.dump((type(cache), state))
    return structure.getvalue(), [tensor for _, tensor in pickler.seen.values()]


class _Pickler(pickle.Pickler):
    """Leaves out tensors, meta ones too, and devices, which differ from process to process."""

    seen: dict[int, tuple[int, Tensor]]

    def persistent_id(self, value: Any) -> int | str | None:
        if isinstance(value, Tensor):
            return self.seen.setdefault(id(value), (len(self.seen), value))[0]
        return _DEVICE if isinstance(value, torch.device) else None


class _Unpickler(pickle.Unpickler):
    values: dict[int | str, Any]

    def persistent_load(self, name: int | str) -> Any:
        return self.values[name]
