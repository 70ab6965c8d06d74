"""Taking a run's unfinished blocks through its schedule, and committing each."""

import shutil
import time
from collections.abc import Iterator
from itertools import groupby

from orchestrator.cluster.pool import WorkerPool
from orchestrator.data.samples import Inputs
from orchestrator.run.preparation import PreparedJob
from orchestrator.run.snapshots import Snapshots, snapshot_layout
from orchestrator.schedules.schedule import BlockRange, Snapshot
from workers.errors import size
from workers.passes.snapshots.saver import Pace
from workers.protocol import BlockResult, Task

_WRITE_BYTES_PER_S = 300e6  # until a snapshot has been timed


class Calibration:
    def __init__(self, prepared: PreparedJob, pool: WorkerPool, started: float) -> None:
        self._prepared = prepared
        self._pool = pool
        self._started = started
        self.replayed = 0  # committed blocks that were run again for their outputs

    def run(self, task: Task, batches: list[Inputs], wanted: list[int]) -> Iterator[BlockResult]:
        """Yield each block's result, and commit it unless the caller stops."""
        prepared = self._prepared
        schedule = prepared.schedule
        snapshots, pace = self._open_snapshots(task, batches)
        counts = (len(prepared.plan.blocks), len(prepared.journal.blocks))
        at_once = schedule.blocks_at_once(self._pool.size)
        with prepared.progress.blocks("quantized", *counts, at_once) as advance:
            for start, indices in [(at, list(g)) for at, g in groupby(wanted, snapshots.start_for)]:
                pauses = indices[-1] == wanted[-1] < prepared.unfinished[-1]
                blocks = BlockRange(
                    start=start,
                    wanted=indices,
                    committed=dict(prepared.journal.blocks),
                    folder=snapshots.folder,
                    inputs=snapshots.by_block.get(start),
                    pace=pace,
                    saves_end=pauses and pace is not None,
                )
                if batches:
                    self.replayed += blocks.end - start - len(indices)
                for result in schedule.run(self._pool, prepared.plan, task, batches, blocks):
                    if isinstance(result, Snapshot):
                        snapshots.add(result)
                        continue
                    yield result
                    for shard in result.shards:
                        prepared.destination.adopt(shard.file)
                    prepared.journal.commit(result)
                    snapshots.prune(prepared.unfinished)
                    advance()
        snapshots.prune(prepared.unfinished)

    def _open_snapshots(self, task: Task, batches: list[Inputs]) -> tuple[Snapshots, Pace | None]:
        """Those of an earlier run, and the pace of new ones; None if none are to be taken."""
        prepared = self._prepared
        plan = prepared.plan
        destination = prepared.destination
        numbers = [*range(len(batches)), *prepared.schedule.extra_snapshot_files]
        snapshots = Snapshots(destination, snapshot_layout(task, batches), numbers)
        if not batches:
            return snapshots, None
        if snapshots.damage:
            prepared.progress.notice(f"saved activations are computed again, as {snapshots.damage}")
        width = getattr(plan.model_info.model.config.get_text_config(), "hidden_size", 0)
        tokens = sum(each["input_ids"].numel() for each in batches)
        nbytes = tokens * width * task.model.dtype.itemsize * prepared.schedule.variants(plan)
        spare = shutil.disk_usage(destination.partial).free
        spare -= destination.still_needed(plan.output_bytes)
        if spare < nbytes * (1 if snapshots.by_block else 2):
            prepared.progress.notice(
                f"the output's disk has no room for two copies of the activations ({size(nbytes)} "
                "each), so a resumed run would compute them again"
            )
            return snapshots, None
        return snapshots, Pace(time.perf_counter() - self._started, nbytes / _WRITE_BYTES_PER_S)
