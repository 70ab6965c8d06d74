"""Taking a run's unfinished blocks through its schedule, and committing each."""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from orchestrator.cluster.pool import WorkerPool
from orchestrator.data.batches import held_out
from orchestrator.data.samples import Inputs
from orchestrator.run.checks import Checks
from orchestrator.run.guidance import Guiding
from orchestrator.run.preparation import PreparedJob
from orchestrator.run.scaling import Scaling
from orchestrator.run.snapshots import Snapshots, hidden_state_bytes, pace_of, snapshot_layout
from orchestrator.schedules.schedule import BlockRange, Idle, RemainingWork, Snapshot
from orchestrator.schedules.segments import segments_of
from workers.errors import size
from workers.passes.snapshots.saver import Pace
from workers.protocol import BlockResult, Task


class Calibration:
    def __init__(
        self,
        prepared: PreparedJob,
        pool: WorkerPool,
        checks: Checks,
        guiding: Guiding,
        started: float,
    ) -> None:
        self._checks = checks
        self._guiding = guiding
        self._prepared = prepared
        self._pool = pool
        self._started = started
        self.replayed = 0  # committed blocks that were run again for their outputs

    def run(self, task: Task, batches: list[Inputs], wanted: list[int]) -> Iterator[BlockResult]:
        """Yield each block's result, and commit it unless the caller stops."""
        prepared = self._prepared
        schedule = prepared.schedule
        snapshots, pace = self._open_snapshots(task, batches)
        task = replace(task, held_out=held_out(len(batches)))
        cuts = schedule.cuts
        ranges = []
        for start, grouped in groupby(wanted, lambda block: snapshots.start_for(block, cuts)):
            indices = list(grouped)
            pauses = indices[-1] == wanted[-1] < prepared.unfinished[-1]
            saves_end = pauses and pace is not None and indices[-1] + 1 not in cuts
            ranges.append(BlockRange(start, indices, saves_end))
        if batches:
            self.replayed += sum(each.end - each.start - len(each.wanted) for each in ranges)
        work = RemainingWork(
            run=prepared.destination.scratch.name,
            ranges=ranges,
            committed=dict(prepared.journal.blocks),
            snapshots=dict(snapshots.by_block),
            folder=snapshots.folder,
            pace=pace,
        )
        counts = (len(prepared.plan.blocks), len(prepared.journal.blocks))
        at_once = round(len(wanted) / schedule.rounds(wanted, self._pool.nodes))
        scaling = Scaling(self._pool, schedule, wanted, prepared.progress)
        with prepared.progress.blocks("quantized", *counts, at_once) as advance:
            for result in schedule.run(self._pool, prepared.plan, task, batches, work):
                self._checks.poll()
                if isinstance(result, Idle):
                    scaling.idle(result.ranks)
                    continue
                if isinstance(result, Snapshot):
                    prepared.take_folder()
                    snapshots.add(result)
                    continue
                yield result
                prepared.take_folder()
                for shard in result.shards:
                    prepared.destination.adopt(shard.file)
                prepared.journal.commit(result)
                self._guiding.release(result.index)
                snapshots.prune(prepared.unfinished, cuts)
                advance(self._by_segment())
                scaling.committed(result.index)
        snapshots.prune(prepared.unfinished, cuts)

    def _by_segment(self) -> str:
        prepared = self._prepared
        segments = segments_of(prepared.schedule.cuts, len(prepared.plan.blocks))
        done = prepared.journal.blocks.keys()
        counts = " ".join(f"{len(done & each)}/{len(each)}" for each in segments)
        return f"; by segment {counts}" if len(segments) > 1 else ""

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
        variants = prepared.schedule.variants(plan)
        nbytes = hidden_state_bytes(plan, task, batches) * variants
        spare = destination.spare_bytes(plan.output_bytes)
        # A group keeps its latest snapshot until the next is whole, and a cut has one variant.
        schedule = prepared.schedule
        copies = 2 * len(schedule.groups(self._pool.nodes)) + len(schedule.cuts) // 2
        if spare < nbytes * max(copies - len(snapshots.by_block), 1):
            prepared.progress.notice(
                f"the output's disk has no room for {copies} copies of the activations "
                f"({size(nbytes)} each), so a resumed run would compute them again"
            )
            return snapshots, None
        return snapshots, pace_of(
            plan, task, batches, time.perf_counter() - self._started, variants
        )
