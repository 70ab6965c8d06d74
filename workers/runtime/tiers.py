"""Single tensors on the device, in pinned host memory or on disk, and the moves between those."""

import itertools
import threading
from collections import Counter, deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from workers.errors import RunError
from workers.runtime.copies import Copier, Transfer
from workers.runtime.idle import IdleMeter
from workers.runtime.slabs import buffer_of, compact
from workers.runtime.tensor_info import TensorInfo

Tier = Literal["device", "host", "disk"]
_IN_FLIGHT = 8  # tensors being offloaded; each holds its source's memory until the copy ends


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


class Tiers:
    """Copies and disk traffic run beside the compute. Without a `copier` the device is the host."""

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
        """The tensor on the device, for the compute that is queued from now on."""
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
        """The tensor in host memory."""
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
        """The stored tensor itself, to read or change some rows. On disk it is memory-mapped."""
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
