"""Getting a worker's results into the output folder or bucket, and earlier ones back."""

import os
import re
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Literal

from workers.errors import RunError, WorkerLost
from workers.runtime.call import Result
from workers.runtime.copies import Copier
from workers.storage.bucket import Bucket, unique_mark
from workers.storage.driver_store import DriverStore
from workers.storage.file_server import PIECE_BYTES, FileClient, FileService
from workers.storage.shards import BucketShardWriter, Shard, ShardWriter
from workers.storage.store import DISK, Pieces, Store

StateFolder = Literal["activations", "guidance"]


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
