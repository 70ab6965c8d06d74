"""The driver's file server, and the store through which workers read and write its files.

It runs on the driver's own threads, so it sees what the driver sees and ends with it. Heartbeats
and workers' reports use the same server.
"""

import io
import os
import pickle
import secrets
import socket
import threading
import zlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path, PosixPath
from typing import Concatenate

from workers.errors import RunError, WorkerLost
from workers.io.credentials import Keys, keys_to_lend
from workers.io.remote_folder import RemoteFolder
from workers.io.store import (
    DISK,
    Pieces,
    Stamp,
    Store,
    checksum,
    draft_of,
    require_unchanged,
    stamp_of,
)
from workers.runtime.call import Args, Call, Result

PIECE_BYTES = 8 << 20
_CONNECT_S = 30
_TRIES = 3  # for a piece whose CRC is wrong


@dataclass
class JobFiles:
    """What the file server gives out and takes in. It refuses everything else."""

    sources: set[Path] = field(default_factory=set)  # by these very names, as they may be links
    remote: dict[Path, RemoteFolder] = field(default_factory=dict)  # and not here
    results: Path | None = None  # all that is in this folder may be read
    inbox: Path | None = None  # the one folder that may be written
    bucket_schemes: set[str] = field(default_factory=set)  # keys are lent only for these
    checksums: dict[tuple[Path, Stamp], str] = field(default_factory=dict)  # of sources, so far

    def readable(self, path: Path) -> Path:
        """Return the path, or raise if a worker may not read it."""
        is_served = path in self.sources or _is_inside(path, self.results)
        return path if is_served else self.writable(path)

    def writable(self, path: Path) -> Path:
        """Return the path, or raise if a worker may not write it."""
        if not _is_inside(path, self.inbox):
            raise RunError(
                f"the driver does not serve {path}, which is not one of this job's files"
            )
        return path


@dataclass(frozen=True)
class FileServerAddress:
    host: str
    port: int
    key: bytes = field(repr=False)


class FileService:
    """The requests that a worker can make."""

    def __init__(self, on_heartbeat: Callable[[int, bool], None], files: JobFiles) -> None:
        self._on_heartbeat = on_heartbeat
        self._files = files
        self._hashing = threading.Lock()
        self.leaving: set[int] = set()
        self.reports: deque[object] = deque()  # until the driver's main thread takes them
        self._copies: dict[tuple[str, Path, Stamp], Future[str]] = {}

    def heartbeat(self, rank: int, advancing: bool) -> None:
        self._on_heartbeat(rank, advancing)

    def report(self, message: object) -> None:
        """Leave a message for the driver, such as a block to commit."""
        self.reports.append(message)

    def leave(self, rank: int) -> None:
        """Note that this worker has been told to end."""
        self.leaving.add(rank)

    def zeros(self, length: int) -> bytes:
        """Return so many zeros, up to one piece, to test the link."""
        return bytes(min(length, PIECE_BYTES))

    def bucket_keys(self, scheme: str) -> Keys:
        if scheme not in self._files.bucket_schemes:
            raise RunError("the driver lends no credentials, as this job has no such bucket")
        return keys_to_lend(scheme)

    def stat(self, path: Path) -> Stamp | None:
        return stamp_of(self._files.readable(path))

    def checksum(self, path: Path) -> str:
        return checksum(self._files.readable(path))

    def source_checksum(self, path: Path, stamp: Stamp) -> str:
        """Hash a source file. Every worker asks for the same files, so each is read once."""
        require_unchanged(self._files.readable(path), stamp)
        with self._hashing:
            if (path, stamp) not in self._files.checksums:
                sha256 = checksum(path)
                require_unchanged(path, stamp)
                self._files.checksums[path, stamp] = sha256
        return self._files.checksums[path, stamp]

    def copy_checksum(self, copy: tuple[str, Path, Stamp]) -> str | None:
        """Return the hash of a file on a worker's node, once one of its workers has found it.

        The first to ask gets None, hashes the file, and calls `copy_hashed`.
        """
        promise = self._copies.setdefault(copy, ours := Future[str]())
        return None if promise is ours else promise.result()

    def copy_hashed(self, copy: tuple[str, Path, Stamp], sha256: str) -> None:
        self._copies[copy].set_result(sha256)

    def read(self, path: Path, offset: int, length: int, stamp: Stamp | None) -> tuple[bytes, int]:
        """Return one piece of a file, and its CRC."""
        self._files.readable(path)
        if (repo := self._files.remote.get(path)) is not None:
            piece = memoryview(bytearray(min(length, PIECE_BYTES)))
            repo.fetch_into(repo.name_of(path), offset, piece)
            return bytes(piece), zlib.crc32(piece)
        try:
            with path.open("rb") as file:
                file.seek(offset)
                data = file.read(min(length, PIECE_BYTES))
        finally:
            require_unchanged(path, stamp)
        return data, zlib.crc32(data)

    def append(self, draft: Path, data: bytes, crc: int) -> bool:
        """Add a piece to a draft. Returns False if it arrived damaged."""
        if zlib.crc32(data) != crc:
            return False
        with self._files.writable(draft).open("ab") as file:
            file.write(data)
        return True

    def commit(self, draft: Path, path: Path, replaces: Stamp | None, durable: bool) -> None:
        self._files.writable(draft).open("ab").close()  # an empty file has no pieces
        DISK.commit(draft, self._files.writable(path), replaces, durable)

    def delete(self, path: Path) -> None:
        DISK.delete(self._files.writable(path))

    def list(self, folder: Path) -> list[Path]:
        return DISK.list(self._files.readable(folder))


class FileServer:
    """Runs a `FileService` for workers. It reads nothing from a peer that lacks the key.

    Even with the key it serves only `files`, by default none.
    """

    def __init__(
        self,
        host: str,
        on_heartbeat: Callable[[int, bool], None] = lambda *_: None,
        files: JobFiles | None = None,
    ) -> None:
        family = socket.getaddrinfo(host, 0)[0][0]
        self._listener = socket.create_server((host, 0), family=family, backlog=1024)
        port = self._listener.getsockname()[1]
        self.address = FileServerAddress(host, port, secrets.token_bytes(32))
        self.service = FileService(on_heartbeat, files or JobFiles())
        self._peers: set[socket.socket] = set()
        self._working: set[socket.socket] = set()
        threading.Thread(target=self._accept, name="file server", daemon=True).start()

    @property
    def is_working(self) -> bool:
        """Whether some worker is waiting for this node's disk or its download."""
        return bool(self._working)

    def close(self) -> None:
        for each in (self._listener, *self._peers):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):  # closed
            while True:
                peer = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=(peer,), daemon=True).start()

    def _serve(self, peer: socket.socket) -> None:
        self._peers.add(peer)
        gone = suppress(OSError, EOFError, AuthenticationError, AssertionError, pickle.PickleError)
        with gone, peer, _connection(peer) as link:
            deliver_challenge(link, self.address.key)
            answer_challenge(link, self.address.key)
            while True:
                call = _RequestUnpickler(io.BytesIO(link.recv_bytes())).call()
                if call.name != FileService.heartbeat.__name__:
                    self._working.add(peer)
                try:
                    answer = call.on(self.service)
                except (OSError, RunError) as error:
                    answer = error
                finally:
                    self._working.discard(peer)
                link.send(answer)
        self._peers.discard(peer)


class FileClient:
    """A worker's link to the file server. Each thread has a connection of its own."""

    def __init__(self, address: FileServerAddress) -> None:
        self._address = address
        self._local = threading.local()

    def bucket_keys(self, scheme: str) -> Keys:
        return self.call(FileService.bucket_keys, scheme)

    def call(
        self,
        method: Callable[Concatenate[FileService, Args], Result],
        /,
        *args: Args.args,
        **kwargs: Args.kwargs,
    ) -> Result:
        """Run a method of the driver's `FileService`, and return or raise what it does."""
        address = self._address
        try:
            if not hasattr(self._local, "link"):
                with socket.create_connection((address.host, address.port), _CONNECT_S) as raw:
                    link = _connection(raw)
                answer_challenge(link, address.key)
                deliver_challenge(link, address.key)
                self._local.link = link
            self._local.link.send(Call(method, *args, **kwargs))
            answer = self._local.link.recv()
        except (OSError, EOFError, AuthenticationError) as error:
            vars(self._local).pop("link", None)
            raise WorkerLost(
                f"no link to the driver at {address.host}:{address.port}: {error!r}"
            ) from None
        if isinstance(answer, Exception):
            raise answer
        return answer


@dataclass(eq=False)
class DriverStore(Store):
    """The files of the driver's node, for a worker that does not share its disk."""

    client: FileClient

    def stat(self, path: Path) -> Stamp | None:
        return self.client.call(FileService.stat, path)

    def read_into(
        self, path: Path, offset: int, out: memoryview, stamp: Stamp | None = None
    ) -> int:
        """Read a range. With `stamp`, a file that is no longer that version is an error."""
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


class _RequestUnpickler(pickle.Unpickler):
    """Loads only plain data. A pickle could call anything, and get round the service's limits."""

    def find_class(self, module: str, name: str) -> type:
        for allowed in (Call, Stamp, PosixPath):
            if (allowed.__module__, allowed.__name__) == (module, name):
                return allowed
        raise pickle.UnpicklingError(f"a request may not hold a {module}.{name}")

    def call(self) -> Call[FileService, object]:
        call = self.load()
        if not isinstance(call, Call) or call.name.startswith("_"):
            raise pickle.UnpicklingError("it is not a request")
        return call


def _connection(raw: socket.socket) -> Connection:
    raw.setblocking(True)
    raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(os.dup(raw.fileno()))


def _is_inside(path: Path, folder: Path | None) -> bool:
    return folder is not None and path.resolve().is_relative_to(folder.resolve())
