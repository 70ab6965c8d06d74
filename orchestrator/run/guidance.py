"""Guided rounding's sweep in a run, and the record of it from which a run resumes."""

import hashlib
import json
import time
from dataclasses import replace

from pydantic import BaseModel, ValidationError

from orchestrator.cluster.pool import WorkerPool
from orchestrator.data.samples import Inputs
from orchestrator.run.preparation import PreparedJob
from orchestrator.run.snapshots import pace_of, snapshot_layout
from orchestrator.schedules.schedule import Snapshot
from orchestrator.schedules.sweep import SavedGradients, run_sweep
from workers.compress.guided import TILE_ROWS
from workers.passes.snapshots import saver
from workers.passes.sweep.guidance import GuidanceSweep
from workers.passes.sweep.role import Sweep
from workers.protocol import Task
from workers.storage import guidance
from workers.storage.uploader import is_named


class _Gradients(BaseModel):
    block: int
    layout: str
    files: dict[int, saver.Saved]


class _Index(BaseModel):
    job: str
    blocks: dict[int, guidance.Guidance] = {}
    gradients: _Gradients | None = None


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
    """The record names its job itself, as there is no journal before the first block's commit."""

    def __init__(self, prepared: PreparedJob, pool: WorkerPool, started: float) -> None:
        self._prepared = prepared
        self._pool = pool
        self._started = started
        self._destination = prepared.destination
        self._folder = prepared.destination.guidance
        self._store = prepared.destination.store
        self._path = self._folder / "index.json"
        self._index = _Index(job="")
        self.swept = 0  # blocks that this run has been backward through

    def guided(self, task: Task, batches: list[Inputs]) -> Task:
        """The task with the guidance of all unfinished blocks. What is not saved is swept for."""
        prepared = self._prepared
        self._open()
        if missing := [at for at in prepared.unfinished if at not in self._index.blocks]:
            self._sweep(task, batches, missing)
        return replace(task, guidance=dict(self._index.blocks), guidance_folder=self._folder)

    def release(self, block: int) -> None:
        """The block is committed, and the export can use the room."""
        if (released := self._index.blocks.pop(block, None)) is not None:
            self._record()
            self._store.delete(self._folder / released.file)

    def _open(self) -> None:
        fingerprint = self._prepared.fingerprint
        known = [fingerprint.record, fingerprint.source.version]
        known += [view.identity for view in self._prepared.plan.model_info.checkpoint.views]
        job = json.dumps(known, sort_keys=True)
        self._index = _Index(job=hashlib.sha256(job.encode()).hexdigest())
        self._is_ours = False
        if self._prepared.holds_discarded_run or self._store.stat(self._path) is None:
            return
        try:
            stored = _Index.model_validate_json(self._store.read_all(self._path))
        except (OSError, ValidationError):
            self._prepared.progress.notice("the sweep is made again, as its index is damaged")
            return
        if stored.job == self._index.job:
            self._is_ours = True
            self._index.gradients = stored.gradients
            self._index.blocks = {
                block: each
                for block, each in stored.blocks.items()
                if self._is_whole(each.file, guidance.file_name(block), each.nbytes)
            }

    def _sweep(self, task: Task, batches: list[Inputs], missing: list[int]) -> None:
        prepared = self._prepared
        plan = prepared.plan
        layout = snapshot_layout(task, batches)
        saved = self._saved_gradients(layout, len(batches), missing[-1])
        top = len(plan.blocks) if saved is None else saved.block
        sweep = sweep_of(prepared, self._pool, task, batches)
        plans = {at: plan.blocks[at] for at in missing}
        tile_rows = plan.recipe.guided_tile or TILE_ROWS
        role = self._pool.assign(GuidanceSweep)(sweep, plans, tile_rows, bool(plan.recipe.tune))
        pace = pace_of(plan, task, batches, time.perf_counter() - self._started)
        total = len(plan.blocks) - missing[0]
        with prepared.progress.blocks("swept", total, len(plan.blocks) - top) as advance:
            for result in run_sweep(role, sweep, batches, missing[0], saved, pace):
                if isinstance(result, Snapshot):
                    self._add_gradients(result, layout)
                    continue
                block, found = result
                if found is not None:
                    self._adopt(found.file)
                    self._index.blocks[block] = found
                    self._record()
                self.swept += 1
                advance()
        self._replace_gradients(None)

    def _saved_gradients(self, layout: str, count: int, highest: int) -> SavedGradients | None:
        saved = self._index.gradients
        if saved is None or saved.layout != layout or saved.files.keys() != {*range(count)}:
            return None
        is_usable = highest < saved.block < len(self._prepared.plan.blocks) and all(
            self._is_whole(each.file, saver.file_name(saved.block, number), each.nbytes)
            for number, each in saved.files.items()
        )
        return SavedGradients(saved.block, self._folder, saved.files) if is_usable else None

    def _add_gradients(self, snapshot: Snapshot, layout: str) -> None:
        (files,) = snapshot.parts
        if files is None:  # none was due, or the disk is full
            self._destination.reject(saver.file_name(snapshot.block, "*"))
            return
        for saved in files.values():
            self._adopt(saved.file)
        self._replace_gradients(_Gradients(block=snapshot.block, layout=layout, files=files))

    def _replace_gradients(self, gradients: _Gradients | None) -> None:
        before = self._index.gradients
        self._index.gradients = gradients
        self._record()
        if before is not None and (gradients is None or gradients.block != before.block):
            for number, saved in before.files.items():
                if is_named(saved.file, saver.file_name(before.block, number)):
                    self._store.delete(self._folder / saved.file)

    def _adopt(self, file: str) -> None:
        self._prepared.take_folder()
        if not self._is_ours:
            self._destination.drop_guidance()
            self._is_ours = True
        self._destination.adopt(file, self._folder)

    def _is_whole(self, file: str, expected: str, nbytes: int) -> bool:
        stamp = self._store.stat(self._folder / file) if is_named(file, expected) else None
        return stamp is not None and stamp.size == nbytes

    def _record(self) -> None:
        self._destination.save(self._path, self._index.model_dump_json().encode())
