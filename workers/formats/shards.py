"""Writing shards, and getting them into the output folder or bucket and back."""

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
from workers.runtime.tensors import is_finite_or_exempt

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

    folder: Path
    stem: str
    on_written: Callable[[Shard], None] | None = None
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
            tensor = _on_its_own(tensor)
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
        self._flush()
        return self._written

    def finish(self) -> list[Shard]:
        return self.close().result()

    def _flush(self) -> None:
        if not self._waiting:
            return
        write = partial(self._save, self._written.result(), self._waiting, self._landed)
        self._waiting = {}
        self._waiting_bytes = 0
        if self.thread is None:
            self._written = Future()
            self._written.set_result(write())
        else:
            self._written = self.thread.submit(write)

    def _save(self, earlier: list[Shard], tensors: dict[str, Tensor], landed: Any) -> list[Shard]:
        if self.copier is not None:
            self.copier.settle(landed)
        # Every tensor of every export passes here, on the host and beside the next block's work.
        if bad := [name for name, each in tensors.items() if not is_finite_or_exempt(name, each)]:
            raise RunError(f"{some(bad)} holds NaN or infinity, so it cannot be exported")
        part = f"-{len(earlier)}" if earlier else ""
        shard = self._write(f"{self.stem}{part}", tensors)
        if self.on_written is not None:
            self.on_written(shard)
        return [*earlier, shard]

    def _write(self, stem: str, tensors: dict[str, Tensor]) -> Shard:
        """It empties `tensors` as soon as it can."""
        path = self.folder / f"{stem}.safetensors"
        draft = path.with_name(f"{path.name}.tmp")
        try:
            save_file(tensors, draft, metadata=_METADATA)
            # safetensors makes its files private; a server may run as another user.
            with suppress(OSError):  # some mounts fix all files' modes
                draft.chmod(self.folder.stat().st_mode & 0o666)
            publish(draft, path)
        except (OSError, SafetensorError) as error:
            draft.unlink(missing_ok=True)
            raise RunError(f"cannot write {path}: {error}") from error
        tensors.clear()
        return Shard(path.name, path.stat().st_size, checksum(path))


@dataclass(eq=False, kw_only=True)
class BucketShardWriter(ShardWriter):
    """A shard goes from memory to its last place, under a name that no other ever has."""

    bucket: Bucket

    def _write(self, stem: str, tensors: dict[str, Tensor]) -> Shard:
        data = save(tensors, metadata=_METADATA)
        tensors.clear()
        name = f"{stem}-{unique_mark()}.safetensors"
        self.bucket.put_unique(self.folder / name, [data])
        return Shard(name, len(data), hashlib.sha256(data).hexdigest())


def _on_its_own(tensor: Tensor) -> Tensor:
    """A view would keep all of its base alive, and safetensors refuses shared storage."""
    tensor = tensor.detach().cpu().contiguous()
    shared = tensor._base is not None or tensor.untyped_storage().nbytes() != tensor.nbytes
    return tensor.clone() if shared else tensor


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
        folder = self._inbox if self.is_direct else self._scratch
        upload = None if self._client is None else partial(self._upload, self._client)
        return ShardWriter(folder, stem, upload, self._copier, self._thread)

    def after_writing(self, call: Callable[[], Result]) -> Future[Result]:
        """Make this call once the shards that are on their way have been written."""
        return self._thread.submit(call)

    def close(self) -> None:
        """Nothing is written once this has returned."""
        self._thread.shutdown(cancel_futures=True)

    def put(self, name: str, pieces: Pieces, folder: StateFolder) -> str:
        """Write a file that need not survive a power cut. Returns the name that it has."""
        self.store.put(self._inbox / name, pieces)
        return name

    def _upload(self, client: FileClient, shard: Shard) -> None:
        path = self._inbox / shard.file
        try:
            with (self._scratch / shard.file).open("rb") as file:
                self.store.put(path, iter(partial(file.read, PIECE_BYTES), b""), durable=True)
            arrived = client.call(FileService.checksum, path)
        except OSError as error:
            raise RunError(f"cannot write {shard.file} on the driver's node: {error}") from None
        if arrived != shard.sha256:
            raise WorkerLost(f"{shard.file} arrived damaged")
        (self._scratch / shard.file).unlink()


class BucketUploader(ShardUploader):
    """A bucket has no rename, so each file is put where it will stay, under a name of its own."""

    def __init__(self, bucket: Bucket, state: Path, scratch: Path, copier: Copier | None) -> None:
        super().__init__(state, scratch, None, copier)
        self.store = self._bucket = bucket

    def writer(self, stem: str) -> ShardWriter:
        bucket = self._bucket
        return BucketShardWriter(bucket.root, stem, None, self._copier, self._thread, bucket=bucket)

    def put(self, name: str, pieces: Pieces, folder: StateFolder) -> str:
        unique = f"{name}.{unique_mark()}"
        self._bucket.put_unique(self._inbox / folder / unique, pieces)
        return unique


def is_named(file: str, name: str) -> bool:
    """Whether `put` could have given a file with this name that one."""
    return re.fullmatch(rf"{re.escape(name)}(\.[0-9a-f]{{12}})?", file) is not None
