"""Whether a calibration should take more workers, or give some back."""

import time
from collections.abc import Sequence

from orchestrator.base.progress import Progress
from orchestrator.cluster.pool import WorkerPool
from orchestrator.schedules.schedule import Schedule
from workers.errors import some

RESTART_S = 15  # what new workers cost, which either change needs
_LEAST_GAIN = 2  # rounds of blocks; a restart loses the one that is under way


class Scaling:
    def __init__(
        self, pool: WorkerPool, schedule: Schedule, wanted: list[int], progress: Progress
    ) -> None:
        self._pool = pool
        self._schedule = schedule
        self._progress = progress
        self._left = list(wanted)
        self._done: list[int] = []
        self._finished: set[int] = set()  # ranks whose loop has ended
        self._started = time.monotonic()

    def committed(self, block: int) -> None:
        self._left.remove(block)
        self._done.append(block)
        if self._left:
            self._pool.between_blocks(self._helps)
        self._give_back_idle()

    def finished(self, rank: int) -> None:
        """Note that this worker's loop has ended, while those of others may go on."""
        self._finished.add(rank)
        self._give_back_idle()

    def _give_back_idle(self) -> None:
        """End the groups that have no work left, if the others need longer than a restart."""
        if not (self._finished and self._left and self._done):
            return
        nodes = self._pool.nodes
        groups = self._schedule.groups(nodes)
        idle = [rank for group in groups if self._finished.issuperset(group) for rank in group]
        each = (time.monotonic() - self._started) / self._schedule.rounds(self._done, nodes)
        is_worth_it = each * self._schedule.rounds(self._left, nodes) > RESTART_S
        if idle and is_worth_it and self._pool.give_back(idle):
            self._progress.say(
                f"workers {some(map(str, idle), 8)} have no work left, and are given back"
            )
            self._finished -= set(idle)

    def _helps(self, nodes: Sequence[str]) -> bool:
        now = self._schedule.rounds(self._left, self._pool.nodes)
        return now - self._schedule.rounds(self._left, nodes) >= _LEAST_GAIN
