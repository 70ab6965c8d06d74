"""Taking a run's unfinished blocks through its schedule, and committing each."""

import hashlib
import json
import shutil
import time
from collections.abc import Iterator
from itertools import groupby

from orchestrator.base.progress import Progress
from orchestrator.cluster.pool import WorkerPool
from orchestrator.data.samples import Inputs
from orchestrator.export.destination import Destination
from orchestrator.planning.plan import Plan
from orchestrator.run.journal import Journal
from orchestrator.run.snapshots import Snapshots
from orchestrator.schedules.pipeline import run_pipeline
from orchestrator.schedules.schedule import BlockRange
from orchestrator.schedules.sequential import run_sequential
from workers.errors import size
from workers.passes.sequential.role import PROBE
from workers.passes.snapshots.saver import Pace
from workers.protocol import BlockResult, Task
from workers.runtime.device import library_versions

_SNAPSHOT_FORMAT = 1
_WRITE_BYTES_PER_S = 300e6  # until a snapshot has been timed


class Calibration:
    def __init__(
        self,
        pool: WorkerPool,
        plan: Plan,
        schedule: str,
        destination: Destination,
        journal: Journal,
        progress: Progress,
    ) -> None:
        self._pool, self._plan, self._schedule = pool, plan, schedule
        self._destination, self._journal, self._progress = destination, journal, progress
        self.replayed = 0  # committed blocks that were run again for their outputs

    @property
    def left(self) -> list[int]:
        return [b.index for b in self._plan.blocks if b.index not in self._journal.blocks]

    def has_snapshots(self, task: Task, batches: list[Inputs]) -> bool:
        """Whether an earlier run saved activations of just these micro-batches."""
        return Snapshots.stored_layout(self._destination) == _layout(task, batches)

    def run(
        self, task: Task, batches: list[Inputs], wanted: list[int], started: float
    ) -> Iterator[BlockResult]:
        """Yield each block's result, and commit it unless the caller stops."""
        snapshots = self._snapshots(task, batches, started) if batches else None
        start_for = snapshots.start_for if snapshots else lambda _: 0
        at_once = self._pool.size if self._schedule == "pipeline" else 1
        total, done = len(self._plan.blocks), len(self._journal.blocks)
        with self._progress.blocks("quantized", total, done, at_once) as advance:
            for start, blocks in [(at, list(each)) for at, each in groupby(wanted, start_for)]:
                pauses = blocks[-1] == wanted[-1] < self.left[-1]
                block_range = BlockRange(
                    start, snapshots, pauses and bool(snapshots and snapshots.pace)
                )
                self.replayed += (blocks[-1] + 1 - start - len(blocks)) * bool(batches)
                for result in self._results(task, batches, blocks, block_range):
                    yield result
                    for shard in result.shards:
                        self._destination.adopt(shard.file)
                    self._journal.commit(result)
                    if snapshots:
                        snapshots.prune(self.left)
                    advance()
        if snapshots:
            snapshots.prune(self.left)

    def _results(
        self, task: Task, batches: list[Inputs], wanted: list[int], block_range: BlockRange
    ) -> Iterator[BlockResult]:
        pool, blocks = self._pool, self._plan.blocks
        if self._schedule == "pipeline":
            return run_pipeline(pool, task, blocks, wanted, batches, block_range)
        committed = dict(self._journal.blocks)
        return run_sequential(pool, task, blocks, wanted, batches, committed, block_range)

    def _snapshots(self, task: Task, batches: list[Inputs], started: float) -> Snapshots:
        destination, shapes = self._destination, [each["input_ids"].shape for each in batches]
        width = getattr(self._plan.model_info.model.config.get_text_config(), "hidden_size", 0)
        variants = 2 if self._schedule == "sequential" and task.correction else 1
        nbytes = sum(s.numel() for s in shapes) * width * task.model.dtype.itemsize * variants
        pace = Pace(time.perf_counter() - started, nbytes / _WRITE_BYTES_PER_S)
        numbers = [*range(len(batches)), *([PROBE] if self._schedule == "sequential" else [])]
        snapshots = Snapshots(destination, _layout(task, batches), numbers, pace)
        if snapshots.damage:
            self._progress.notice(f"saved activations are computed again, as {snapshots.damage}")
        spare = shutil.disk_usage(destination.partial).free
        spare -= destination.still_needed(self._plan.output_bytes)
        if spare < nbytes * (2 - bool(snapshots.by_block)):
            snapshots.pace = None
            self._progress.notice(
                f"the output's disk has no room for two copies of the activations ({size(nbytes)} "
                "each), so a resumed run would compute them again"
            )
        return snapshots


def _layout(task: Task, batches: list[Inputs]) -> str:
    shapes = [each["input_ids"].shape for each in batches]
    layout = [_SNAPSHOT_FORMAT, library_versions(), str(task.model.dtype), shapes]
    return hashlib.sha256(json.dumps(layout).encode()).hexdigest()
