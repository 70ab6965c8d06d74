"""The driver's side of the block loop: start it on every worker, and commit what they report."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from pydantic import TypeAdapter

from orchestrator.base.progress import Progress
from orchestrator.cluster.pool import WorkerPool
from orchestrator.data.samples import Inputs, held_out
from orchestrator.report.summary import require_few_fallbacks
from orchestrator.run.preparation import PreparedJob, require_sound_shards, require_untouched_source
from orchestrator.run.saved_state import (
    Guiding,
    SavedState,
    hidden_state_bytes,
    pace_of,
    snapshot_layout,
)
from orchestrator.run.schedules import Schedule, Snapshot, segments_of
from workers.errors import size, some
from workers.passes.loop import BlockLoop, BlockRange, Report, SavedInputs, Work
from workers.passes.snapshots import Pace
from workers.protocol import BlockResult, ModuleRecord, Task

RESTART_S = 15  # what new workers cost, which either change needs
_LEAST_GAIN = 2  # rounds of blocks; a restart loses the one that is under way
_REPORT = TypeAdapter(Report)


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


class Calibration:
    """Takes a run's unfinished blocks through its schedule, once for each set of workers."""

    def __init__(
        self, prepared: PreparedJob, pool: WorkerPool, guiding: Guiding, started: float
    ) -> None:
        self._guiding = guiding
        self._prepared = prepared
        self._pool = pool
        self._started = started
        self.replayed = 0  # committed blocks that were run again for their outputs

    def run(self, task: Task, batches: list[Inputs], wanted: list[int]) -> None:
        """Have the workers calibrate the `wanted` blocks, and commit each as it is reported."""
        prepared = self._prepared
        schedule = prepared.schedule
        pool = self._pool
        state, pace = self._open_snapshots(task, batches)
        work = self._work(wanted, len(batches), state, pace)
        if batches:
            ranges = [range(each.start, each.end) for each in work.ranges]
            replayed = [at for each in ranges for at in each if at in work.committed]
            require_sound_shards(prepared, pool, replayed)
            self.replayed += len(replayed)
        scaling = Scaling(pool, schedule, wanted, prepared.progress)
        fallbacks: list[ModuleRecord] = []

        def commit(saved: BlockResult | Snapshot) -> None:
            require_untouched_source(prepared)
            if isinstance(saved, Snapshot):
                prepared.take_folder()
                state.add_snapshot(saved)
                state.prune(prepared.unfinished, schedule.cuts)
                return
            plan = prepared.plan
            fallbacks.extend(module for module in saved.modules if module.fallback)
            require_few_fallbacks(fallbacks, len(plan.matrices), plan.recipe.max_fallbacks)
            prepared.take_folder()
            for shard in saved.shards:
                prepared.destination.adopt(shard.file)
            prepared.journal.commit(saved)
            self._guiding.release(saved.index)
            state.prune(prepared.unfinished, schedule.cuts)
            advance(self._by_segment())
            scaling.committed(saved.index)

        counts = (len(prepared.plan.blocks), len(prepared.journal.blocks))
        at_once = round(len(wanted) / schedule.rounds(wanted, pool.nodes))
        with (
            prepared.progress.blocks("quantized", *counts, at_once) as advance,
            pool.listening(_joining_parts(commit)),
        ):
            task = replace(task, held_out=held_out(len(batches)))
            loop, fed = schedule.assign(pool, task, work, batches)
            tickets = {
                loop.submit(rank, BlockLoop.run, {n: batches[n] for n in fed.get(rank, ())}): rank
                for rank in range(pool.size)
            }
            for rank, _ in loop.as_completed(tickets):
                scaling.finished(rank)

    def _work(self, wanted: list[int], batches: int, state: SavedState, pace: Pace | None) -> Work:
        """Group the `wanted` blocks into ranges, each from the nearest snapshot or cut."""
        prepared = self._prepared
        cuts = prepared.schedule.cuts
        ranges = []
        for start, grouped in groupby(wanted, lambda block: state.start_for(block, cuts)):
            indices = list(grouped)
            pauses = indices[-1] == wanted[-1] < prepared.unfinished[-1]
            saves_end = pauses and pace is not None and indices[-1] + 1 not in cuts
            ranges.append(BlockRange(start, indices, saves_end))
        return Work(
            run=prepared.destination.scratch.name,
            plans=prepared.plan.blocks,
            steps=prepared.plan.steps,
            ranges=ranges,
            batches=batches,
            committed={index: each.shards for index, each in prepared.journal.blocks.items()},
            snapshots=dict(state.snapshots),
            snapshot_folder=state.folder,
            pace=pace,
        )

    def _by_segment(self) -> str:
        prepared = self._prepared
        segments = segments_of(prepared.schedule.cuts, len(prepared.plan.blocks))
        done = prepared.journal.blocks.keys()
        counts = " ".join(f"{len(done & each)}/{len(each)}" for each in segments)
        return f"; by segment {counts}" if len(segments) > 1 else ""

    def _open_snapshots(self, task: Task, batches: list[Inputs]) -> tuple[SavedState, Pace | None]:
        """Those of an earlier run, and the pace of new ones; None if none are to be taken."""
        prepared = self._prepared
        plan = prepared.plan
        destination = prepared.destination
        numbers = [*range(len(batches)), *prepared.schedule.extra_snapshot_files]
        state = SavedState(destination, destination.activations, snapshot_layout(task, batches))
        if not destination.has_stale_activations:
            state.open(numbers)
            if state.damage or not state.snapshots:  # what is left only takes up room
                state.clear()
        if not batches:
            return state, None
        if state.damage:
            prepared.progress.notice(f"saved activations are computed again, as {state.damage}")
        variants = prepared.schedule.variants(plan)
        nbytes = hidden_state_bytes(plan, task, batches) * variants
        spare = destination.spare_bytes(plan.output_bytes)
        # A group keeps its latest snapshot until the next is whole, and a cut has one variant.
        schedule = prepared.schedule
        copies = 2 * len(schedule.groups(self._pool.nodes)) + len(schedule.cuts) // 2
        if spare < nbytes * max(copies - len(state.snapshots), 1):
            prepared.progress.notice(
                f"the output's disk has no room for {copies} copies of the activations "
                f"({size(nbytes)} each), so a resumed run would compute them again"
            )
            return state, None
        return state, pace_of(plan, task, batches, time.perf_counter() - self._started, variants)


def _joining_parts(commit: Callable[[BlockResult | Snapshot], None]) -> Callable[[Any], None]:
    """Return a listener that calls `commit` once all members of a group have sent their parts."""
    arrived: dict[tuple[type, int], dict[int, Any]] = defaultdict(dict)

    def receive(message: Any) -> None:
        report = _REPORT.validate_python(message)
        kind, index = key = type(report.saved), report.saved.index
        arrived[key][report.member] = report.saved
        if len(arrived[key]) < report.members:
            return
        parts = [part for _, part in sorted(arrived.pop(key).items())]
        if kind is SavedInputs:
            commit(Snapshot(index, [part.files for part in parts]))
        else:
            shards = [shard for part in parts for shard in part.shards]
            commit(BlockResult(index, shards, [each for part in parts for each in part.modules]))

    return receive
