"""A run's saved snapshots and guidance: which are on disk, and where a resumed run can start."""

import hashlib
import json
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from orchestrator.cluster.pool import WorkerPool
from orchestrator.data.samples import Inputs
from orchestrator.export.output import Output
from orchestrator.plan.plan import Plan
from orchestrator.run.passes import SavedGradients, run_sweep
from orchestrator.run.preparation import PreparedJob
from orchestrator.run.schedules import Snapshot, SnapshotFiles
from orchestrator.run.upgrade import upgraded_index
from workers.compress.solver import TILE_ROWS
from workers.formats.shards import is_named
from workers.io.saved_state import Guidance, Saved, guidance_name, snapshot_name
from workers.passes.snapshots import Pace
from workers.passes.sweep import GuidanceSweep, Sweep
from workers.protocol import Task
from workers.runtime.device import library_versions

_INDEX = "index.json"
_LAYOUT_VERSION = 1
_WRITE_BYTES_PER_S = 300e6  # until a snapshot has been timed


def hidden_state_bytes(plan: Plan, task: Task, batches: list[Inputs]) -> int:
    width = plan.model_info.hidden_size or 0
    return sum(each["input_ids"].numel() for each in batches) * width * task.model.dtype.itemsize


def pace_of(plan: Plan, task: Task, batches: list[Inputs], seconds: float, states: int = 1) -> Pace:
    """For snapshots of so many hidden `states`, in a run that has taken `seconds` so far."""
    return Pace(seconds, states * hidden_state_bytes(plan, task, batches) / _WRITE_BYTES_PER_S)


def snapshot_layout(task: Task, batches: list[Inputs]) -> str:
    """A digest of all that must be the same for saved activations to be used again."""
    shapes = [each["input_ids"].shape for each in batches]
    layout = [_LAYOUT_VERSION, library_versions(), str(task.model.dtype), shapes]
    return hashlib.sha256(json.dumps(layout).encode()).hexdigest()


class _Index(BaseModel):
    job: str  # all in the folder holds only for this job
    layout: str  # and the snapshots only for these micro-batches
    snapshots: dict[int, SnapshotFiles] = {}
    guidance: dict[int, Guidance] = {}


def _read_index(destination: Output, folder: Path) -> _Index:
    stored = json.loads(destination.store.read_all(folder / _INDEX))
    return _Index.model_validate(upgraded_index(stored))


def has_snapshots(destination: Output, task: Task, batches: list[Inputs]) -> bool:
    """Whether an earlier run saved activations of just these micro-batches."""
    if not destination.has_stale_activations:
        with suppress(OSError, ValueError):  # opening them reports any damage
            index = _read_index(destination, destination.activations)
            return index.layout == snapshot_layout(task, batches)
    return False


class SavedState:
    """A folder of files that spare a resumed run some work, with their index.

    A run has two. One has snapshots of blocks' inputs. The sweep's has each block's guidance, and
    snapshots of the gradients at a block's input.

    Args:
        destination: The run's output.
        folder: Which of its two folders this is.
        layout: The `snapshot_layout` of this attempt.
        job: A digest of the job, where the journal does not vouch for the folder.
    """

    def __init__(self, destination: Output, folder: Path, layout: str, job: str = "") -> None:
        self.folder = folder
        self.snapshots: dict[int, SnapshotFiles] = {}  # by block, as is the next
        self.guidance: dict[int, Guidance] = {}
        self.damage: str | None = None  # why some of an earlier run's files cannot be used
        self._destination = destination
        self._layout = layout
        self._job = job
        self._is_ours = False  # another job's files stay until this one has saved something

    def open(self, numbers: Collection[int]) -> None:
        """Take over an earlier run's whole files. A snapshot has one for each of the `numbers`."""
        try:
            if self._destination.store.stat(self.folder / _INDEX) is None:
                return
            index = _read_index(self._destination, self.folder)
        except (OSError, ValueError):
            self.damage = "the index is damaged"
            return
        if index.job != self._job:
            return
        self._is_ours = True
        for block, each in index.guidance.items():
            if self._is_whole(each, guidance_name(block)):
                self.guidance[block] = each
        for block, files in index.snapshots.items():
            if all(self._is_whole(each, snapshot_name(block, n)) for n, each in files.items()):
                self.snapshots[block] = files
        if index.layout != self._layout:
            self.remove(snapshots=list(self.snapshots))
        elif any(at < 1 or files.keys() != set(numbers) for at, files in self.snapshots.items()):
            self.damage = "the index is damaged"
            self.remove(snapshots=list(self.snapshots))

    def add_snapshot(self, snapshot: Snapshot) -> None:
        """Take a snapshot's files from the workers, if all of them were written."""
        block, parts = snapshot
        if any(part is None for part in parts):  # on a full disk, the rest only takes up room
            self._destination.reject(snapshot_name(block, "*"))
            return
        files = {number: saved for part in parts for number, saved in (part or {}).items()}
        self._adopt(files.values())
        self.snapshots[block] = files
        self._record()

    def add_guidance(self, block: int, guidance: Guidance) -> None:
        """Take a block's guidance from its owner."""
        self._adopt([guidance])
        self.guidance[block] = guidance
        self._record()

    def remove(self, snapshots: Iterable[int] = (), guidance: Iterable[int] = ()) -> None:
        """Delete the snapshots and the guidance of these blocks, from the index first."""
        files = [each.file for at in snapshots for each in self.snapshots.pop(at).values()]
        files += [self.guidance.pop(at).file for at in guidance]
        if files:
            self._record()
        for file in files:
            self._destination.store.delete(self.folder / file)

    def clear(self) -> None:
        """Delete all that is in the folder."""
        self.snapshots.clear()
        self.guidance.clear()
        self._destination.drop_state(self.folder)
        self._is_ours = True

    def start_for(self, block: int, cuts: Sequence[int]) -> int:
        """The last block up to this one whose inputs are saved, or that begins a segment."""
        return max(at for at in (*cuts, *self.snapshots) if at <= block)

    def prune(self, left: Collection[int], cuts: Sequence[int]) -> None:
        """Remove the snapshots from which no unfinished block would start."""
        needed = {self.start_for(block, cuts) for block in left}
        # A segment with no saved inputs gets them by a forward from the nearest cut that has some.
        known = [at for at in cuts if at == 0 or at in self.snapshots]
        needed |= {max(at for at in known if at <= cut) for cut in needed.intersection(cuts)}
        self.remove(snapshots=self.snapshots.keys() - needed)

    def _is_whole(self, saved: Saved | Guidance, name: str) -> bool:
        """Files are read and later deleted, so the index may name none but the expected one."""
        path = self.folder / saved.file
        if is_named(saved.file, name) and self._destination.size_of(path) == saved.nbytes:
            return True
        self.damage = f"{name} is missing or damaged"
        return False

    def _adopt(self, files: Iterable[Saved | Guidance]) -> None:
        if not self._is_ours:
            self.clear()
        for each in files:
            self._destination.adopt(each.file, self.folder)

    def _record(self) -> None:
        index = _Index(
            job=self._job, layout=self._layout, snapshots=self.snapshots, guidance=self.guidance
        )
        self._destination.save(self.folder / _INDEX, index.model_dump_json().encode())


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
