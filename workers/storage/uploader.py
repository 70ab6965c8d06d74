"""Getting a worker's results into the driver's output folder, and earlier ones back from it."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from workers.errors import RunError, WorkerLost
from workers.runtime.copies import Copier
from workers.storage.file_server import PIECE_BYTES, FileClient
from workers.storage.headers import DISK, Files
from workers.storage.shards import Shard, ShardWriter

Result = TypeVar("Result")


class ShardUploader:
    """`inbox` has a random name, so a worker that finds it shares the driver's disk."""

    def __init__(
        self,
        inbox: Path,
        scratch: Path,
        file_client: FileClient | None,
        copier: Copier | None = None,
    ) -> None:
        self._inbox, self._scratch, self._copier = inbox, scratch, copier
        self._file_client = None if os.access(inbox, os.W_OK | os.X_OK) else file_client
        self.files = DISK if self._file_client is None else _DriverFiles(self._file_client)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="shards")

    @property
    def is_direct(self) -> bool:
        return self._file_client is None

    def writer(self, stem: str) -> ShardWriter:
        folder = self._inbox if self.is_direct else self._scratch
        upload = None if self.is_direct else self._upload
        return ShardWriter(
            folder, stem, on_written=upload, copier=self._copier, thread=self._thread
        )

    def after_writing(self, call: Callable[[], Result]) -> Future[Result]:
        """Make this call once the shards that are on their way have been written."""
        return self._thread.submit(call)

    def close(self) -> None:
        """Nothing is written once this has returned."""
        self._thread.shutdown(cancel_futures=True)

    def put(self, name: str, pieces: Iterable[bytes | memoryview]) -> None:
        """Write a file that need not survive a power cut."""
        if self._file_client is None:
            with (self._inbox / name).open("wb") as file:
                file.writelines(pieces)
            return
        offset = 0
        for piece in pieces:
            self._file_client.write(self._inbox / name, offset, piece)
            offset += len(piece)

    def _upload(self, shard: Shard) -> None:
        assert self._file_client is not None
        try:
            with (self._scratch / shard.file).open("rb") as file:
                self.put(shard.file, iter(lambda: file.read(PIECE_BYTES), b""))
            arrived = self._file_client.ask("seal", self._inbox / shard.file)
        except OSError as error:
            raise RunError(f"cannot write {shard.file} on the driver's node: {error}") from None
        if arrived != shard.sha256:
            raise WorkerLost(f"{shard.file} arrived damaged")
        (self._scratch / shard.file).unlink()


class _DriverFiles(Files):
    def __init__(self, file_client: FileClient) -> None:
        self._file_client = file_client

    def size(self, path: Path) -> int | None:
        stamp = self._file_client.ask("stamp", path)
        return stamp and stamp.size

    def read_into(self, path: Path, offset: int, out: memoryview) -> int:
        return self._file_client.read_into(path, offset, out)
