"""Guided rounding's sweep in a run, and the record of it from which a run resumes."""

import hashlib
import json
import time
from dataclasses import replace

from orchestrator.cluster.pool import WorkerPool
from orchestrator.data.samples import Inputs
from orchestrator.run.preparation import PreparedJob
from orchestrator.run.snapshots import SavedState, pace_of, snapshot_layout
from orchestrator.schedules.schedule import Snapshot
from orchestrator.schedules.sweep import SavedGradients, run_sweep
from workers.compress.guided import TILE_ROWS
from workers.passes.sweep.guidance import GuidanceSweep
from workers.passes.sweep.role import Sweep
from workers.protocol import Task


def sweep_of(prepared: PreparedJob, pool: WorkerPool, task: Task, batches: list[Inputs]) -> Sweep:
    assert prepared.samples is not None
    return Sweep(
        model=task.model,
        owners=prepared.schedule.owners(len(prepared.plan.blocks), pool.nodes),
        batches=len(batches),
        tokens=prepared.samples.tokens,
        seed=prepared.job.seed,
        run=prepared.destination.scratch.name,
        device_activations=task.device_activations,
    )


class Guiding:
    """Makes sure that each unfinished block has its guidance, and deletes it once it is used."""

    def __init__(self, prepared: PreparedJob, pool: WorkerPool, started: float) -> None:
        self._prepared = prepared
        self._pool = pool
        self._started = started
        self._state: SavedState | None = None
        self.swept = 0  # blocks that this run has been backward through

    def guided(self, task: Task, batches: list[Inputs]) -> Task:
        """The task with the guidance of all unfinished blocks. What is not saved is swept for."""
        prepared = self._prepared
        destination = prepared.destination
        layout = snapshot_layout(task, batches)
        state = self._state = SavedState(destination, destination.guidance, layout, self._job())
        if not prepared.holds_discarded_run:
            state.open(range(len(batches)))
        if missing := [at for at in prepared.unfinished if at not in state.guidance]:
            if state.damage:
                prepared.progress.notice(f"the sweep is made again, as {state.damage}")
            self._sweep(state, task, batches, missing)
        return replace(task, guidance=dict(state.guidance), guidance_folder=state.folder)

    def release(self, block: int) -> None:
        """The block is committed, and the export can use the room."""
        if self._state is not None and block in self._state.guidance:
            self._state.remove(guidance=[block])

    def _job(self) -> str:
        """The index names its job itself, as there is no journal before the first commit."""
        fingerprint = self._prepared.fingerprint
        known = [fingerprint.record, fingerprint.source.version]
        known += [view.identity for view in self._prepared.plan.model_info.checkpoint.views]
        return hashlib.sha256(json.dumps(known, sort_keys=True).encode()).hexdigest()

    def _sweep(
        self, state: SavedState, task: Task, batches: list[Inputs], missing: list[int]
    ) -> None:
        prepared = self._prepared
        plan = prepared.plan
        top = min([len(plan.blocks), *(at for at in state.snapshots if at > missing[-1])])
        saved = None
        if top < len(plan.blocks):
            saved = SavedGradients(top, state.folder, state.snapshots[top])
        sweep = sweep_of(prepared, self._pool, task, batches)
        plans = {at: plan.blocks[at] for at in missing}
        tile_rows = plan.recipe.guided_tile or TILE_ROWS
        role = self._pool.assign(GuidanceSweep)(sweep, plans, tile_rows, bool(plan.recipe.tune))
        pace = pace_of(plan, task, batches, time.perf_counter() - self._started)
        total = len(plan.blocks) - missing[0]
        with prepared.progress.blocks("swept", total, len(plan.blocks) - top) as advance:
            for result in run_sweep(role, sweep, batches, missing[0], saved, pace):
                prepared.take_folder()
                if isinstance(result, Snapshot):
                    state.add_snapshot(result)
                    if result.block in state.snapshots:
                        state.remove(snapshots=state.snapshots.keys() - {result.block})
                    continue
                block, found = result
                if found is not None:
                    state.add_guidance(block, found)
                self.swept += 1
                advance()
        state.remove(snapshots=list(state.snapshots))
