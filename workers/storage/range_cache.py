"""Ranges of remote files, kept on this node's disk so that none is fetched twice in a run."""

import errno
import fcntl
import hashlib
import logging
import math
import os
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from workers.storage.store import DISK

_PREFIX = "shardline-weights-"
_FREE_SHARE = 0.2  # of the room on the disk, which is left for activations that spill
log = logging.getLogger("shardline.worker")


class RangeCache:
    """A weight is always read by the same ranges, so a range is found only by its exact key.

    The node's workers share it, and it outlives them, since a failure restarts them all. Each holds
    a shared lock, so the last to close removes it, and a later run removes one that nobody holds.
    """

    def __init__(self, parent: Path, run: str, limit: float = math.inf) -> None:
        """This worker adds at most `limit` bytes, less what is there already."""
        node = f"{_PREFIX}{os.uname().nodename}-"  # another node's locks may not be seen here
        self._folder = parent / f"{node}{run}"
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._lock = os.open(self._folder, os.O_RDONLY)
        with suppress(OSError):  # with no locks on this file system, nothing is ever swept
            fcntl.flock(self._lock, fcntl.LOCK_SH)
        for folder in parent.glob(f"{node}*"):
            _remove_if_unused(folder)
        self.has_room = True
        self._room = limit - sum(_size(path) for path in self._folder.iterdir())
        self._least_free = _FREE_SHARE * shutil.disk_usage(self._folder).free
        # A reader that wants a range that is being fetched waits, and then finds it here.
        self._fetching: dict[object, threading.Lock] = {}
        self._adding = threading.Lock()

    def __contains__(self, key: object) -> bool:
        return self._path(key).exists()

    def read_into(self, key: object, out: memoryview, fetch: Callable[[memoryview], int]) -> int:
        if key not in self:
            with self._fetching.setdefault(key, threading.Lock()):
                if key not in self:
                    length = fetch(out)
                    with self._adding:
                        if length == len(out) and self.has_room:
                            self._add(key, out)
                    return length
        return DISK.read_into(self._path(key), 0, out)

    def close(self) -> None:
        with self._adding:
            self.has_room = False
            os.close(self._lock)
            _remove_if_unused(self._folder)

    def _add(self, key: object, data: memoryview) -> None:
        self._room -= len(data)
        if self._room < 0:
            self.has_room = False
            return
        try:
            if shutil.disk_usage(self._folder).free - len(data) < self._least_free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            DISK.put(self._path(key), [data])
        except FileExistsError:  # a neighbour was faster
            return
        except OSError as error:
            log.warning(
                "weights are fetched again, as scratch cannot keep them: %s", error.strerror
            )
            self.has_room = False

    def _path(self, key: object) -> Path:
        return self._folder / hashlib.sha256(repr(key).encode()).hexdigest()


def _size(path: Path) -> int:
    with suppress(FileNotFoundError):  # a neighbour's draft
        return path.stat().st_size
    return 0


def _remove_if_unused(folder: Path) -> None:
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
        finally:
            os.close(descriptor)
