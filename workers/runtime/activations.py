"""The store for activations between uses: on the device while there is room, then host or disk."""

import enum
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from workers.errors import RunError, WorkerLost
from workers.runtime.serializing import Serialized, taken_apart
from workers.runtime.tensor_info import TensorInfo
from workers.runtime.tiers import TensorSlot, Tier, Tiers


class Priority(enum.Enum):
    RECOMPUTABLE = enum.auto()  # dropped sooner than anything is sent to disk
    NORMAL = enum.auto()
    HOT = enum.auto()  # read many times, so others leave the device for it


@dataclass(frozen=True)
class _Entry:
    structure: bytes
    slots: list[TensorSlot]
    priority: Priority

    def value(self, read: Callable[[TensorSlot], Tensor]) -> Any:
        return Serialized(self.structure, list(map(read, self.slots))).deserialize(None)


class ActivationStore:
    """Values by key. It never refuses one, which is what keeps a ring of workers from deadlock.

    A value that is fetched may share its tensors with the store: do not change them. A tensor
    that is put again, in any value, stays where it is.
    """

    def __init__(self, tiers: Tiers, host_budget: int) -> None:
        self.tiers = tiers
        self.budgets: dict[Tier, int] = {"device": 0, "host": host_budget}
        self.peak_bytes: Counter[Tier] = Counter()
        self.dropped_bytes = 0
        self._held: Counter[Tier] = Counter()
        self._entries: dict[Hashable, _Entry] = {}
        self._users: Counter[TensorSlot] = Counter()
        # From a tensor that a caller holds to its slot and version; `_copies` is the reverse.
        self._origins = WeakIdKeyDictionary()
        self._copies: dict[TensorSlot, weakref.ref[Tensor]] = {}
        self._changed = threading.Condition()
        self._failure: BaseException | None = None

    def put(
        self,
        key: Hashable,
        value: Any,
        priority: Priority = Priority.NORMAL,
        replacing: Hashable = None,
    ) -> None:
        """The value under `replacing` is discarded first, so that this one can take its room."""
        parts = value if isinstance(value, Serialized) else taken_apart(value)
        with self._changed:
            kept = [self._slot_of(tensor) for tensor in parts.tensors]
            self._users.update(filter(None, kept))
            self.discard(key)
            self.discard(replacing)
            slots = [
                slot or self._reserve(TensorInfo.of(tensor), priority)
                for tensor, slot in zip(parts.tensors, kept, strict=True)
            ]
            if not all(slots):
                self._release(filter(None, slots))
                self.dropped_bytes += parts.nbytes
                return
        for tensor, slot, before in zip(parts.tensors, slots, kept, strict=True):
            if slot is not None and before is None:
                self.tiers.store(slot, tensor)
                self._origins[tensor] = (weakref.ref(slot), _version(tensor))
        with self._changed:
            self._entries[key] = _Entry(parts.structure, list(filter(None, slots)), priority)
            self._changed.notify_all()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def prefetch(self, keys: Iterable[Hashable]) -> None:
        """Start copying these values to the device. Absent keys are skipped."""
        for entry in filter(None, map(self._entries.get, keys)):
            for slot in entry.slots:
                self.tiers.prefetch(slot)

    def get(self, key: Hashable) -> Any:
        """The value, on the device."""
        return self._entries[key].value(self._fetch)

    def take(self, key: Hashable) -> Any:
        value = self.get(key)
        self.discard(key)
        return value

    def on_host(self, key: Hashable) -> Any:
        return self._entries[key].value(self.tiers.read)

    def slot(self, key: Hashable) -> TensorSlot:
        """The slot of a value that is a single tensor."""
        (slot,) = self._entries[key].slots
        return slot

    def wait_for(self, key: Hashable, timeout: float | None = None) -> bool:
        """Wait until another thread has put the value. Raises if that thread has failed."""
        with self._changed:
            self._changed.wait_for(lambda: key in self or self._failure is not None, timeout)
            if key not in self and self._failure is not None:
                kind = WorkerLost if isinstance(self._failure, WorkerLost) else RunError
                raise kind(f"activations stopped arriving: {self._failure}") from self._failure
            return key in self

    def fail(self, error: BaseException) -> None:
        with self._changed:
            self._failure = error
            self._changed.notify_all()

    def discard(self, key: Hashable) -> None:
        with self._changed:
            if (entry := self._entries.pop(key, None)) is not None:
                self._release(entry.slots)

    def clear(self, which: Callable[[Any], bool] | None = None) -> None:
        for key in list(self._entries):
            if which is None or which(key):
                self.discard(key)

    def _fetch(self, slot: TensorSlot) -> Tensor:
        """Values that share a slot share its copy on the device too."""
        copy = self._copies[slot]() if slot in self._copies else None
        if copy is None or self._slot_of(copy) is not slot:
            copy = self.tiers.fetch(slot)
            self._origins[copy] = (weakref.ref(slot), _version(copy))
            self._copies[slot] = weakref.ref(copy)
        return copy

    def _slot_of(self, tensor: Tensor) -> TensorSlot | None:
        """The slot that already holds this tensor's values."""
        origin, version = self._origins.get(tensor, (None, None))
        if version is None or version != _version(tensor):
            return None
        slot = origin()
        return slot if slot in self._users else None

    def _reserve(self, info: TensorInfo, priority: Priority) -> TensorSlot | None:
        if priority is Priority.HOT:
            self._clear_device(info.nbytes)
        tier = self._tier_for(info.nbytes, ("device", "host"), priority)
        if tier == "disk" and priority is Priority.RECOMPUTABLE:
            return None
        slot = TensorSlot(info, tier)
        self._users[slot] = 1
        self._count(slot, 1)
        return slot

    def _tier_for(self, nbytes: int, tiers: tuple[Tier, ...], priority: Priority) -> Tier:
        if not nbytes:
            return "host"
        while True:
            if tier := next((each for each in tiers if self._room(each) >= nbytes), None):
                return tier
            if priority is Priority.RECOMPUTABLE or not self._drop_one():
                return "disk"

    def _room(self, tier: Tier) -> int:
        return self.budgets[tier] - self._held[tier]

    def _drop_one(self) -> bool:
        for key, entry in reversed(self._entries.items()):
            if entry.priority is Priority.RECOMPUTABLE:
                self.dropped_bytes += sum(slot.info.nbytes for slot in entry.slots)
                self.discard(key)
                return True
        return False

    def _clear_device(self, nbytes: int) -> None:
        """Offload values that are not `HOT`, if that frees `nbytes` on the device."""
        if self._room("device") >= nbytes:
            return
        others = (entry for entry in self._entries.values() if entry.priority is not Priority.HOT)
        movable = {slot: None for each in others for slot in each.slots if slot.tier == "device"}
        if self._room("device") + sum(slot.info.nbytes for slot in movable) < nbytes:
            return
        while self._room("device") < nbytes:
            slot, _ = movable.popitem()
            tier = self._tier_for(slot.info.nbytes, ("host",), Priority.NORMAL)
            if slot.tensor is not None:  # else it was dropped to make that room
                self._count(slot, -1)
                slot.tier = tier
                self._count(slot, 1)
                self.tiers.store(slot, slot.tensor)

    def _release(self, slots: Iterable[TensorSlot]) -> None:
        for slot in slots:
            self._users[slot] -= 1
            if not self._users[slot]:
                del self._users[slot]
                self._copies.pop(slot, None)
                self._count(slot, -1)
                self.tiers.free(slot)

    def _count(self, slot: TensorSlot, sign: int) -> None:
        self._held[slot.tier] += sign * slot.info.nbytes
        self.peak_bytes[slot.tier] = max(self.peak_bytes[slot.tier], self._held[slot.tier])


def _version(tensor: Tensor) -> int | None:
    """None where a change would leave no trace."""
    return None if tensor.is_inference() else tensor._version
