"""Keeping two runs out of one bucket folder: an object that its holder keeps writing again.

No two machines' clocks are compared. A lease is dead once the server has seen no write to it for
its term.
"""

import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.base.progress import duration
from orchestrator.base.repeating import every
from workers.errors import InputError, RunError
from workers.storage.bucket import Bucket, BucketObject, try_writing, unique_mark
from workers.storage.durable import Stamp

TERM_S = 30.0
_RENEWALS = 10  # in a term
_POLL_S = 0.5


class Lease:
    def __init__(self, bucket: Bucket, path: Path, say: Callable[[str], None]) -> None:
        self._bucket = bucket
        self._path = path
        self._say = say
        self._mark = unique_mark()
        self._renewals = 0
        self._renewed_at = 0.0
        self._lock = threading.Lock()

    @contextmanager
    def held(self) -> Iterator[None]:
        self._take()
        try:
            with every(TERM_S / _RENEWALS, self._keep):
                yield
        finally:
            with suppress(RunError):  # it then expires
                self._renew()
                self._bucket.delete(self._path)

    def require(self) -> None:
        """Call before each change to the bucket. A driver that was frozen finds out here."""
        if time.time() - self._renewed_at > TERM_S / 2:
            self._renew()

    def _take(self) -> None:
        now = try_writing(self._bucket, self._path.parent)
        found = self._bucket.find(self._path)
        if found is not None:
            found = self._outwait(found, now)
        try:
            self._write(found and found.stamp)
        except FileExistsError:
            raise InputError(f"another run is writing to {self._bucket.url}") from None

    def _outwait(self, found: BucketObject, now: float) -> BucketObject | None:
        """The dead lease, or None if its holder has given it up."""
        record = self._read()
        holder = record.get("holder", "an unknown machine")
        term = record.get("seconds")
        left = (term if isinstance(term, int | float) else TERM_S) - max(now - found.modified, 0)
        if left > 0:
            self._say(f"waiting up to {duration(left)} to see whether the run on {holder} lives")
        deadline = time.monotonic() + left + 1  # the server's dates are in whole seconds
        while time.monotonic() < deadline:
            time.sleep(_POLL_S)
            if (latest := self._bucket.find(self._path)) is None:
                return None
            if latest != found:
                raise InputError(f"another run is writing to {self._bucket.url}, on {holder}")
        return found

    def _keep(self) -> None:
        with suppress(RunError):  # `require` raises it again
            self._renew()

    def _renew(self) -> None:
        with self._lock:
            stamp = self._bucket.stat(self._path)
            with suppress(FileExistsError):
                if stamp is not None and self._read().get("mark") == self._mark:
                    return self._write(stamp)
            self._renewed_at = 0.0
            raise RunError(
                f"another run has taken over {self._bucket.url}, as this one was silent for "
                f"more than {duration(TERM_S)}"
            )

    def _read(self) -> dict[str, object]:
        with suppress(FileNotFoundError, ValueError, TypeError):
            return dict(json.loads(self._bucket.read_all(self._path)))
        return {}

    def _write(self, replaces: Stamp | None) -> None:
        self._renewals += 1
        record = {
            "holder": f"{socket.gethostname()} (process {os.getpid()})",
            "mark": self._mark,
            "renewals": self._renewals,
            "seconds": TERM_S,
        }
        started = time.time()  # the monotonic clock stands still while a machine sleeps
        self._bucket.put(self._path, [json.dumps(record).encode()], replaces)
        self._renewed_at = started
