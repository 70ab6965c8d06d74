"""The files of the driver's node as a store, for a worker that does not share its disk."""

import zlib
from contextlib import suppress
from pathlib import Path

from workers.errors import WorkerLost
from workers.storage.durable import Stamp
from workers.storage.file_server import PIECE_BYTES, FileClient, FileService
from workers.storage.store import Pieces, Store, draft_of

_TRIES = 3  # for a piece whose CRC is wrong


class DriverStore(Store):
    def __init__(self, client: FileClient) -> None:
        self.client = client

    def stat(self, path: Path) -> Stamp | None:
        return self.client.call(FileService.stat, path)

    def read_into(
        self, path: Path, offset: int, out: memoryview, stamp: Stamp | None = None
    ) -> int:
        """With `stamp`, a file that is no longer that version is an error."""
        done = 0
        while done < len(out) and (data := self._read(path, offset + done, len(out) - done, stamp)):
            out[done : done + len(data)] = data
            done += len(data)
        return done

    def put(
        self, path: Path, pieces: Pieces, replaces: Stamp | None = None, durable: bool = False
    ) -> None:
        draft = draft_of(path)
        try:
            for data in pieces:
                for start in range(0, len(data), PIECE_BYTES):
                    self._append(path, draft, bytes(data[start : start + PIECE_BYTES]))
            self.client.call(FileService.commit, draft, path, replaces, durable)
        except Exception:
            with suppress(WorkerLost):
                self.delete(draft)
            raise

    def list(self, folder: Path) -> list[Path]:
        return self.client.call(FileService.list, folder)

    def delete(self, path: Path) -> None:
        self.client.call(FileService.delete, path)

    def _read(self, path: Path, offset: int, length: int, stamp: Stamp | None) -> bytes:
        for _ in range(_TRIES):
            data, crc = self.client.call(FileService.read, path, offset, length, stamp)
            if zlib.crc32(data) == crc:
                return data
        raise WorkerLost(f"pieces of {path.name} keep arriving damaged")

    def _append(self, path: Path, draft: Path, data: bytes) -> None:
        crc = zlib.crc32(data)
        if not any(self.client.call(FileService.append, draft, data, crc) for _ in range(_TRIES)):
            raise WorkerLost(f"pieces of {path.name} keep arriving damaged")
