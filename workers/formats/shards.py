"""Writing shards, and getting them into the output folder or bucket."""

import hashlib
import os
import re
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError
from safetensors.torch import save, save_file
from torch import Tensor

from workers.errors import RunError, WorkerLost, some
from workers.io.bucket import Bucket, unique_mark
from workers.io.file_server import PIECE_BYTES, DriverStore, FileClient, FileService
from workers.io.store import DISK, Pieces, Store, checksum, publish
from workers.runtime.call import Result
from workers.runtime.copies import Copier
from workers.runtime.tensors import compact, is_finite_or_exempt

SHARD_BYTES = 512 << 20
_METADATA = {"format": "pt"}
StateFolder = Literal["activations", "guidance"]


@dataclass(frozen=True)
class Shard:
    file: str
    nbytes: int
    sha256: str


@dataclass(eq=False)
class ShardWriter:
    """Collects tensors and writes them as `STEM.safetensors`, `STEM-1.safetensors` and so on.

    With a `thread`, a full shard is saved, synced and hashed there while the next one fills.
    """

    save: Callable[[str, dict[str, Tensor]], Shard]  # as `save_shard` does, given its folder
    stem: str
    copier: Copier | None = None
    thread: Executor | None = None

    def __post_init__(self) -> None:
        self.nbytes = 0  # of all that has been added
        self._landed: Any = None  # the event after which all that is waiting is on the host
        self._waiting: dict[str, Tensor] = {}
        self._waiting_bytes = 0
        self._written: Future[list[Shard]] = Future()  # all shards so far
        self._written.set_result([])

    def add(self, name: str, tensor: Tensor) -> None:
        if self._waiting_bytes + tensor.nbytes > SHARD_BYTES:
            self._flush()
        if self.copier is not None and self.copier.streams.is_on_device(tensor):
            transfer = self.copier.to_host([tensor])
            (tensor,) = transfer.tensors
            self._landed = transfer.event
        else:
            tensor = compact(tensor.detach().cpu())  # safetensors refuses shared storage
        self._waiting[name] = tensor
        self._waiting_bytes += tensor.nbytes
        self.nbytes += tensor.nbytes

    def take_waiting(self) -> dict[str, Tensor]:
        """Give up the tensors that are in no shard yet, for another writer to save."""
        if self.copier is not None:
            self.copier.settle(self._landed)
        waiting = self._waiting
        self._waiting = {}
        self._waiting_bytes = 0
        return waiting

    def close(self) -> Future[list[Shard]]:
        """Start writing what is left, and return a future of all this writer's shards."""
        self._flush()
        return self._written

    def finish(self) -> list[Shard]:
        return self.close().result()

    def _flush(self) -> None:
        if not self._waiting:
            return
        write = partial(self._write, self._written.result(), self._waiting, self._landed)
        self._waiting = {}
        self._waiting_bytes = 0
        if self.thread is None:
            self._written = Future()
            self._written.set_result(write())
        else:
            self._written = self.thread.submit(write)

    def _write(self, earlier: list[Shard], tensors: dict[str, Tensor], landed: Any) -> list[Shard]:
        if self.copier is not None:
            self.copier.settle(landed)
        # Every tensor of every export passes here, on the host and beside the next block's work.
        if bad := [name for name, each in tensors.items() if not is_finite_or_exempt(name, each)]:
            raise RunError(f"{some(bad)} holds NaN or infinity, so it cannot be exported")
        part = f"-{len(earlier)}" if earlier else ""
        return [*earlier, self.save(f"{self.stem}{part}", tensors)]


def save_shard(folder: Path, stem: str, tensors: dict[str, Tensor]) -> Shard:
    """Write, sync and rename a shard, so that a file with its name is whole. Empties `tensors`."""
    path = folder / f"{stem}.safetensors"
    draft = path.with_name(f"{path.name}.tmp")
    try:
        save_file(tensors, draft, metadata=_METADATA)
        # safetensors makes its files private; a server may run as another user.
        with suppress(OSError):  # some mounts fix all files' modes
            draft.chmod(folder.stat().st_mode & 0o666)
        publish(draft, path)
    except (OSError, SafetensorError) as error:
        draft.unlink(missing_ok=True)
        raise RunError(f"cannot write {path}: {error}") from error
    tensors.clear()
    return Shard(path.name, path.stat().st_size, checksum(path))


class ShardUploader:
    """Writes into `inbox`, a folder on the driver's node: directly, or through the file server.

    Its name is random, so a worker that finds it shares the driver's disk.
    """

    def __init__(
        self, inbox: Path, scratch: Path, client: FileClient | None, copier: Copier | None = None
    ) -> None:
        self._inbox = inbox
        self._scratch = scratch
        self._copier = copier
        self._client = None if os.access(inbox, os.W_OK | os.X_OK) else client
        self.is_direct = self._client is None
        self.store: Store = DISK if self._client is None else DriverStore(self._client)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="shards")

    def writer(self, stem: str) -> ShardWriter:
        return ShardWriter(self._save, stem, self._copier, self._thread)

    def after_writing(self, call: Callable[[], Result]) -> Future[Result]:
        """Make this call once the shards that are on their way have been written."""
        return self._thread.submit(call)

    def close(self) -> None:
        """Drop the writes that have not begun, and wait for the one that has."""
        self._thread.shutdown(cancel_futures=True)

    def put(self, name: str, pieces: Pieces, folder: StateFolder) -> str:
        """Write a file that need not survive a power cut. Returns the name that it has."""
        self.store.put(self._inbox / name, pieces)
        return name

    def _save(self, stem: str, tensors: dict[str, Tensor]) -> Shard:
        if self._client is None:
            return save_shard(self._inbox, stem, tensors)
        shard = save_shard(self._scratch, stem, tensors)
        path = self._inbox / shard.file
        try:
            with (self._scratch / shard.file).open("rb") as file:
                self.store.put(path, iter(partial(file.read, PIECE_BYTES), b""), durable=True)
            arrived = self._client.call(FileService.checksum, path)
        except OSError as error:
            raise RunError(f"cannot write {shard.file} on the driver's node: {error}") from None
        if arrived != shard.sha256:
            raise WorkerLost(f"{shard.file} arrived damaged")
        (self._scratch / shard.file).unlink()
        return shard


class BucketUploader(ShardUploader):
    """Writes from memory into a bucket. That has no rename, so each file gets a unique name."""

    def __init__(self, bucket: Bucket, state: Path, scratch: Path, copier: Copier | None) -> None:
        super().__init__(state, scratch, None, copier)
        self.store = self._bucket = bucket

    def put(self, name: str, pieces: Pieces, folder: StateFolder) -> str:
        unique = f"{name}.{unique_mark()}"
        self._bucket.put_unique(self._inbox / folder / unique, pieces)
        return unique

    def _save(self, stem: str, tensors: dict[str, Tensor]) -> Shard:
        data = save(tensors, metadata=_METADATA)
        tensors.clear()
        name = f"{stem}-{unique_mark()}.safetensors"
        self._bucket.put_unique(self._bucket.root / name, [data])
        return Shard(name, len(data), hashlib.sha256(data).hexdigest())


def is_named(file: str, name: str) -> bool:
    """Whether `file` is what an uploader's `put` could have returned for `name`."""
    return re.fullmatch(rf"{re.escape(name)}(\.[0-9a-f]{{12}})?", file) is not None
