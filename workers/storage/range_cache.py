"""Ranges of remote files, kept on this node's disk so that none is fetched twice."""

import logging
import os
import tempfile
import threading
from collections.abc import Callable, Hashable
from pathlib import Path

log = logging.getLogger("shardline.worker")


class RangeCache:
    """A weight is always read by the same ranges, so a range is found only by its exact key."""

    def __init__(self, scratch: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        self._places: dict[Hashable, int] = {}
        self._is_full = False
        # One fetch at a time: a reader that wants the range being fetched then finds it here.
        self._fetching = threading.Lock()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._places

    @property
    def has_room(self) -> bool:
        return not self._is_full

    def read_into(self, key: Hashable, out: memoryview, fetch: Callable[[memoryview], int]) -> int:
        if key not in self:
            with self._fetching:
                if key not in self:
                    length = fetch(out)
                    if length == len(out) and self.has_room:
                        self._add(key, out)
                    return length
        done = 0
        while done < len(out):  # one call reads at most 2 GiB
            done += os.preadv(self._file.fileno(), [out[done:]], self._places[key] + done)
        return done

    def close(self) -> None:
        with self._fetching:
            self._is_full = True
            self._places.clear()
            self._file.truncate(0)

    def _add(self, key: Hashable, data: memoryview) -> None:
        descriptor = self._file.fileno()
        place = os.fstat(descriptor).st_size
        try:
            done = 0
            while done < len(data):
                done += os.pwrite(descriptor, data[done:], place + done)
        except OSError as error:
            log.warning(
                "some weights are fetched again, as scratch has no room: %s", error.strerror
            )
            self._is_full = True
            os.ftruncate(descriptor, place)
        else:
            self._places[key] = place
