"""The store for activations between uses: on the device, then in host memory, then on disk."""

import enum
import itertools
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from workers.errors import RunError, WorkerLost
from workers.runtime.copies import Copier, IdleMeter, Transfer
from workers.runtime.serializing import Serialized, taken_apart
from workers.runtime.tensors import TensorInfo, buffer_of, compact

Tier = Literal["device", "host", "disk"]
_IN_FLIGHT = 8  # tensors being offloaded; each holds its source's memory until the copy ends


class Priority(enum.Enum):
    """How readily a value gives up its room."""

    RECOMPUTABLE = enum.auto()  # dropped sooner than anything is sent to disk
    NORMAL = enum.auto()
    HOT = enum.auto()  # read many times, so others leave the device for it


@dataclass(eq=False)
class TensorSlot:
    """Where one tensor is kept."""

    info: TensorInfo
    tier: Tier
    tensor: Tensor | None = None  # None on disk
    landed: Any = None  # the event after which a host tensor holds its values
    path: Path | None = None
    written: Future[None] | None = None
    arriving: Future[Transfer] | None = None  # a prefetch


class ActivationStore:
    """Keeps values by key. It never refuses one, which keeps a ring of workers from deadlock.

    A value that is fetched may share its tensors with the store: do not change them. A tensor
    that is put again, in any value, stays where it is.
    """

    def __init__(self, tiers: "Tiers", host_budget: int) -> None:
        self.tiers = tiers
        self.budgets: dict[Tier, int] = {"device": 0, "host": host_budget}
        self.peak_bytes: Counter[Tier] = Counter()
        self.dropped_bytes = 0
        self._held: Counter[Tier] = Counter()
        self._entries: dict[Hashable, _StoredValue] = {}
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
        """Store a value. That under `replacing` is discarded first, and leaves it its room."""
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
            self._entries[key] = _StoredValue(parts.structure, list(filter(None, slots)), priority)
            self._changed.notify_all()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def prefetch(self, keys: Iterable[Hashable]) -> None:
        """Start copying these values to the device. Absent keys are skipped."""
        for entry in filter(None, map(self._entries.get, keys)):
            for slot in entry.slots:
                self.tiers.prefetch(slot)

    def get(self, key: Hashable) -> Any:
        """Return the value, on the device."""
        return self._entries[key].value(self._fetch)

    def take(self, key: Hashable) -> Any:
        value = self.get(key)
        self.discard(key)
        return value

    def on_host(self, key: Hashable) -> Any:
        return self._entries[key].value(self.tiers.read)

    def slot(self, key: Hashable) -> TensorSlot:
        """Return the slot of a value that is a single tensor."""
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
        """Return a slot's tensor on the device. Values that share the slot share that copy."""
        copy = self._copies[slot]() if slot in self._copies else None
        if copy is None or self._slot_of(copy) is not slot:
            copy = self.tiers.fetch(slot)
            self._origins[copy] = (weakref.ref(slot), _version(copy))
            self._copies[slot] = weakref.ref(copy)
        return copy

    def _slot_of(self, tensor: Tensor) -> TensorSlot | None:
        """Return the slot that already holds this tensor's values."""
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


class Tiers:
    """Moves single tensors between the device, pinned host memory and disk, beside the compute.

    Without a `copier` the device is the host.
    """

    def __init__(self, folder: Path, copier: Copier | None, idle: IdleMeter) -> None:
        self.copier = copier
        self.moved: Counter[str] = Counter()  # bytes, as "to_disk" and "from_disk"
        self._folder = folder
        self.idle = idle
        self._serial = itertools.count()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="activations")
        self._leaving: deque[tuple[Any, Future[None] | None]] = deque()
        self._lock = threading.Lock()

    def store(self, slot: TensorSlot, tensor: Tensor) -> None:
        """Put the tensor in the slot's tier. It must not change afterwards."""
        tensor = tensor.detach()
        if slot.tier == "device":
            slot.tensor = self._on_device(tensor)
            return
        with self._lock:
            self._make_way()
            slot.tensor, slot.landed = self._on_host(tensor)
            if slot.tier == "disk":
                slot.path = self._folder / f"spill-{next(self._serial)}"
                slot.written = self._thread.submit(self._write, slot.path, slot.tensor, slot.landed)
                slot.tensor = None
                self.moved["to_disk"] += slot.info.nbytes
            self._leaving.append((slot.landed, slot.written))

    def prefetch(self, slot: TensorSlot) -> None:
        if self.copier is not None and slot.tier != "device" and slot.arriving is None:
            slot.arriving = self._thread.submit(self._send_up, slot)

    def fetch(self, slot: TensorSlot) -> Tensor:
        """Return the tensor on the device, for the compute that is queued from now on."""
        if slot.tier == "device":
            assert slot.tensor is not None
            return slot.tensor
        arriving = slot.arriving
        slot.arriving = None
        with self.idle.waiting():
            if self.copier is None:
                return self.read(slot)
            transfer = self._send_up(slot) if arriving is None else arriving.result()
            return self.copier.use(transfer, "activations")[0]

    def read(self, slot: TensorSlot) -> Tensor:
        """Return the tensor in host memory."""
        if slot.tensor is None:
            return self._read_file(slot)
        if slot.tier == "device":
            tensor, landed = self._on_host(slot.tensor)
        else:
            tensor = slot.tensor
            landed = slot.landed
        self._await(landed)
        return tensor

    def in_place(self, slot: TensorSlot) -> Tensor:
        """Return the stored tensor itself, to read or change rows. On disk it is memory-mapped."""
        if slot.tensor is not None:
            self._await(slot.landed)
            slot.landed = None  # a page is used many times, and needs only one wait
            return slot.tensor
        assert slot.written is not None
        slot.written.result()
        flat = torch.from_file(str(slot.path), True, slot.info.nbytes, dtype=torch.uint8)
        return flat.view(slot.info.dtype).view(slot.info.shape)

    def free(self, slot: TensorSlot) -> None:
        for pending in (slot.arriving, slot.written):
            if pending is not None:
                pending.exception()  # it may be using the file that is about to go
        slot.tensor = slot.arriving = None
        if slot.path is not None:
            slot.path.unlink(missing_ok=True)  # the folder goes first when an export is published

    def _on_device(self, tensor: Tensor) -> Tensor:
        assert self.copier is not None
        if self.copier.streams.is_on_device(tensor):
            return compact(tensor)
        transfer = self.copier.to_device([self.copier.pinned(tensor.contiguous())])
        return self.copier.use(transfer, "activations")[0]

    def _on_host(self, tensor: Tensor) -> tuple[Tensor, Any]:
        if self.copier is None:
            return compact(tensor.cpu()), None
        if not self.copier.streams.is_on_device(tensor):
            return self.copier.pinned(tensor.contiguous()), None
        transfer = self.copier.to_host([tensor])
        return transfer.tensors[0], transfer.event

    def _make_way(self) -> None:
        while len(self._leaving) >= _IN_FLIGHT:
            landed, written = self._leaving.popleft()
            with self.idle.waiting():
                self._await(landed)
                if written is not None:
                    written.result()

    def _await(self, landed: Any) -> None:
        if self.copier is not None:
            self.copier.settle(landed)

    def _send_up(self, slot: TensorSlot) -> Transfer:
        assert self.copier is not None
        return self.copier.to_device([self.read(slot)])

    def _write(self, path: Path, tensor: Tensor, landed: Any) -> None:
        self._await(landed)
        try:
            path.write_bytes(buffer_of(tensor))
        except OSError as error:
            raise RunError(
                f"cannot spill activations to {self._folder}: {error.strerror}; "
                "choose another --scratch-dir or a larger --host-memory"
            ) from error

    def _read_file(self, slot: TensorSlot) -> Tensor:
        assert slot.written is not None and slot.path is not None
        slot.written.result()
        info = slot.info
        if self.copier is None:
            tensor = torch.empty(info.shape, dtype=info.dtype)
        else:
            tensor = self.copier.buffer(info)
        with slot.path.open("rb") as file:
            if file.readinto(buffer_of(tensor)) != info.nbytes:
                raise RunError(f"{slot.path}, a file of activations, was cut short")
        self.moved["from_disk"] += info.nbytes
        return tensor


@dataclass(frozen=True)
class _StoredValue:
    structure: bytes
    slots: list[TensorSlot]
    priority: Priority

    def value(self, read: Callable[[TensorSlot], Tensor]) -> Any:
        return Serialized(self.structure, list(map(read, self.slots))).deserialize(None)


def _version(tensor: Tensor) -> int | None:
    """Return the counter of in-place changes, or None where a change would leave no trace."""
    return None if tensor.is_inference() else tensor._version
