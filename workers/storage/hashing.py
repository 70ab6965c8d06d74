"""Taking files' checksums on a thread, beside a run."""

import hashlib
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from workers.errors import RunError, WorkerLost
from workers.storage.durable import Stamp
from workers.storage.store import ReadOnlyStore

StoreOf = Callable[[Path], ReadOnlyStore]
# Given a file, its version and its SHA-256, which is None if that version could not be read.
OnChecksum = Callable[[Path, Stamp, str | None], None]


class Hasher:
    """Reads the files in order, until it is stopped."""

    def __init__(
        self, stamps: Mapping[Path, Stamp], on_checksum: OnChecksum, store_of: StoreOf
    ) -> None:
        self._store_of = store_of
        self._stopped = False
        arguments = (stamps, on_checksum)
        threading.Thread(target=self._run, args=arguments, name="checksums", daemon=True).start()

    def stop(self) -> None:
        self._stopped = True

    def _run(self, stamps: Mapping[Path, Stamp], on_checksum: OnChecksum) -> None:
        with suppress(WorkerLost):  # the workers that replace this one are given what is left
            for path, stamp in stamps.items():
                sha256 = self._checksum(path, stamp)
                if self._stopped:
                    return
                on_checksum(path, stamp, sha256)

    def _checksum(self, path: Path, stamp: Stamp) -> str | None:
        digest = hashlib.sha256()
        store = self._store_of(path)
        try:
            for piece in takewhile(lambda _: not self._stopped, store.pieces(path)):
                digest.update(piece)
            return digest.hexdigest() if store.stat(path) == stamp else None
        except (OSError, RunError):
            return None
