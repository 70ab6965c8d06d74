"""The checksums that workers and the driver's threads take beside a run."""

from pathlib import Path

from workers.storage.durable import Stamp
from workers.storage.hashing import Hasher, OnChecksum, StoreOf

_THREADS = 4


class Checksums:
    """They outlast a restart, so no version of a file is read twice."""

    def __init__(self) -> None:
        self.taken: dict[tuple[Path, Stamp], str | None] = {}  # None: it could not be read
        self._hashers: list[Hasher] = []

    def add(self, path: Path, stamp: Stamp, sha256: str | None) -> None:
        self.taken[path, stamp] = sha256

    def take_here(
        self, stamps: dict[Path, Stamp], on_checksum: OnChecksum, store_of: StoreOf
    ) -> None:
        files = list(stamps.items())
        shares = (dict(files[at::_THREADS]) for at in range(_THREADS))
        self._hashers += [Hasher(share, on_checksum, store_of) for share in shares if share]

    def stop(self) -> None:
        while self._hashers:
            self._hashers.pop().stop()
