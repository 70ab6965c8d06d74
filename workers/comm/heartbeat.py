"""A worker's heartbeat, which also says whether it is getting anywhere."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import psutil

from workers.errors import WorkerLost
from workers.io.file_server import FileClient, FileService

BEAT_S = 1.0
_WINDOW = 3  # beats
_LEAST_CPU_S = 0.015  # in a window; a thread that only wakes to sleep again uses less


class Heartbeat:
    """Work shows as processor time of Python's threads; one that is blocked uses none.

    `judge` is told whether there was any, and has the last word.
    """

    def __init__(self, file_client: FileClient, rank: int, judge: Callable[[bool], bool]) -> None:
        self._file_client = file_client
        self._rank = rank
        self._judge = judge
        threading.Thread(target=self._run, name="heartbeat", daemon=True).start()

    def _run(self) -> None:
        history: deque[dict[int, float]] = deque([{}], _WINDOW + 1)
        process = psutil.Process()
        while True:
            ours = {each.native_id for each in threading.enumerate()} - {threading.get_native_id()}
            now = {t.id: t.user_time + t.system_time for t in process.threads() if t.id in ours}
            history.append(now)
            used = max((spent - history[0].get(id_, 0) for id_, spent in now.items()), default=0)
            with suppress(WorkerLost):  # the driver takes silence for what it is
                self._file_client.call(
                    FileService.heartbeat, self._rank, self._judge(used > _LEAST_CPU_S)
                )
            time.sleep(BEAT_S)
