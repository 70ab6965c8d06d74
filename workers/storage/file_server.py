"""The driver's end of a link on which workers read and write files of its node.

It is served by the driver's own threads, so it sees what the driver sees and ends with it.
"""

import os
import secrets
import socket
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path
from typing import Any

from workers.errors import RunError, WorkerLost
from workers.storage.durable import Stamp, checksum, stamp_of, sync
from workers.storage.hub import HubRepo

PIECE_BYTES = 8 << 20
_CONNECT_S = 30
_TRIES = 3


@dataclass(frozen=True)
class FileServerAddress:
    host: str
    port: int
    key: bytes = field(repr=False)


class FileServer:
    """Nothing is read from a peer until it has shown that it has the key."""

    def __init__(self, host: str, on_beat: Callable[[int, bool], None]) -> None:
        self._listener = socket.create_server(
            (host, 0), family=socket.getaddrinfo(host, 0)[0][0], backlog=1024
        )
        self.address = FileServerAddress(
            host, self._listener.getsockname()[1], secrets.token_bytes(32)
        )
        self._on_beat = on_beat
        self._peers: set[socket.socket] = set()
        self._working: set[socket.socket] = set()
        self._checksums: dict[tuple[Path, Stamp], str] = {}
        self._hashing = threading.Lock()
        threading.Thread(target=self._accept, name="depot", daemon=True).start()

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
        gone = suppress(OSError, EOFError, AuthenticationError, AssertionError)
        with gone, peer, _connection(peer) as link:
            deliver_challenge(link, self.address.key)
            answer_challenge(link, self.address.key)
            while True:
                request, *args = link.recv()
                if request != "beat":
                    self._working.add(peer)
                try:
                    answer = getattr(self, f"_do_{request}")(*args)
                except (OSError, RunError) as error:
                    answer = error
                finally:
                    self._working.discard(peer)
                link.send(answer)
        self._peers.discard(peer)

    def _do_beat(self, rank: int, active: bool) -> None:
        self._on_beat(rank, active)

    def _do_blank(self, length: int) -> bytes:
        return bytes(length)

    def _do_download(self, repo: HubRepo, file: str) -> tuple[Path, Stamp | None]:
        path = repo.download(file)
        return path, stamp_of(path)

    def _do_stamp(self, path: Path) -> Stamp | None:
        return stamp_of(path)

    def _do_checksum(self, path: Path, stamp: Stamp) -> str:
        _require_unchanged(path, stamp)
        with self._hashing:
            if (path, stamp) not in self._checksums:
                self._checksums[path, stamp] = checksum(path)
        return self._checksums[path, stamp]

    def _do_read(
        self, path: Path, offset: int, length: int, stamp: Stamp | None
    ) -> tuple[bytes, int]:
        _require_unchanged(path, stamp)
        with path.open("rb") as file:
            file.seek(offset)
            data = file.read(min(length, PIECE_BYTES))
        return data, zlib.crc32(data)

    def _do_write(self, path: Path, offset: int, data: bytes, crc: int) -> bool:
        if zlib.crc32(data) != crc:
            return False
        with path.open("r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(data)
        return True

    def _do_seal(self, path: Path) -> str:
        sync(path)
        return checksum(path)


class FileClient:
    """A worker's end. Each thread has a connection of its own."""

    def __init__(self, address: FileServerAddress) -> None:
        self._address = address
        self._local = threading.local()

    def ask(self, request: str, *args: Any) -> Any:
        with self._connected() as link:
            link.send((request, *args))
            answer = link.recv()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def read_into(
        self, path: Path, offset: int, out: memoryview, stamp: Stamp | None = None
    ) -> int:
        done = 0
        while done < len(out):
            tries = (
                self.ask("read", path, offset + done, len(out) - done, stamp) for _ in range(_TRIES)
            )
            data = next((data for data, crc in tries if zlib.crc32(data) == crc), None)
            if data is None:
                raise WorkerLost(f"pieces of {path.name} keep arriving damaged")
            if not data:
                break
            out[done : done + len(data)] = data
            done += len(data)
        return done

    def write(self, path: Path, offset: int, data: bytes | memoryview) -> None:
        for start in range(0, len(data), PIECE_BYTES):
            piece = bytes(data[start : start + PIECE_BYTES])
            message = (path, offset + start, piece, zlib.crc32(piece))
            if not any(self.ask("write", *message) for _ in range(_TRIES)):
                raise WorkerLost(f"pieces of {path.name} keep arriving damaged")

    @contextmanager
    def _connected(self) -> Iterator[Connection]:
        host, port, key = self._address.host, self._address.port, self._address.key
        try:
            if not hasattr(self._local, "link"):
                with socket.create_connection((host, port), _CONNECT_S) as raw:
                    link = _connection(raw)
                answer_challenge(link, key)
                deliver_challenge(link, key)
                self._local.link = link
            yield self._local.link
        except (OSError, EOFError, AuthenticationError) as error:
            vars(self._local).pop("link", None)
            raise WorkerLost(f"no link to the driver at {host}:{port}: {error!r}") from None


def _connection(raw: socket.socket) -> Connection:
    raw.setblocking(True)
    raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(os.dup(raw.fileno()))


def _require_unchanged(path: Path, stamp: Stamp | None) -> None:
    if stamp is not None and stamp_of(path) != stamp:
        raise RunError(f"{path} changed during the run")
