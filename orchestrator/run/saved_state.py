"""A run's saved snapshots and guidance: which are on disk, and where a resumed run can start."""

import hashlib
import json
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel

from orchestrator.data.samples import Inputs
from orchestrator.export.output import Output
from orchestrator.run.passes import SavedGradients, Snapshot, SnapshotFiles, run_sweep
from orchestrator.run.preparation import RunContext
from orchestrator.run.upgrade import upgraded_index
from workers.compress.solver import TILE_ROWS
from workers.errors import size
from workers.formats.shards import is_named
from workers.io.saved_state import Guidance, Saved, guidance_name, snapshot_name
from workers.passes.snapshots import Pace
from workers.passes.sweep import GuidanceSweep, Sweep
from workers.protocol import Task
from workers.runtime.device import library_versions

_INDEX = "index.json"
_LAYOUT_VERSION = 1
_WRITE_BYTES_PER_S = 300e6  # until a snapshot has been timed


class _Index(BaseModel):
    job: str  # all in the folder holds only for this job
    layout: str  # and the snapshots only for these micro-batches
    snapshots: dict[int, SnapshotFiles] = {}
    guidance: dict[int, Guidance] = {}


@dataclass
class SavedState:
    """A folder of files that spare a resumed run some work, with their index.

    A run has two. One has snapshots of blocks' inputs. The sweep's has each block's guidance, and
    snapshots of the gradients at a block's input.
    """

    output: Output
    folder: Path
    layout: str  # a digest of this attempt's micro-batches
    job: str = ""  # a digest of the job, where the journal does not vouch for the folder
    snapshots: dict[int, SnapshotFiles] = field(default_factory=dict)  # by block, as is the next
    guidance: dict[int, Guidance] = field(default_factory=dict)
    damage: str | None = None  # why some of an earlier run's files cannot be used
    _is_ours: bool = False  # another job's files stay until this one has saved something

    def open(self, numbers: Collection[int]) -> None:
        """Take over an earlier run's whole files. A snapshot has one for each of the `numbers`."""
        try:
            if self.output.store.stat(self.folder / _INDEX) is None:
                return
            index = _read_index(self.output, self.folder)
        except (OSError, ValueError):
            self.damage = "the index is damaged"
            return
        if index.job != self.job:
            return
        self._is_ours = True
        for block, each in index.guidance.items():
            if self._is_whole(each, guidance_name(block)):
                self.guidance[block] = each
        for block, files in index.snapshots.items():
            if all(self._is_whole(each, snapshot_name(block, n)) for n, each in files.items()):
                self.snapshots[block] = files
        if index.layout != self.layout:
            self.remove(snapshots=list(self.snapshots))
        elif any(at < 1 or files.keys() != set(numbers) for at, files in self.snapshots.items()):
            self.damage = "the index is damaged"
            self.remove(snapshots=list(self.snapshots))

    def add_snapshot(self, snapshot: Snapshot) -> None:
        """Take a snapshot's files from the workers, if all of them were written."""
        block, parts = snapshot
        if any(part is None for part in parts):  # on a full disk, the rest only takes up room
            self.output.reject(snapshot_name(block, "*"))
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

    def release_guidance(self, block: int) -> None:
        """Delete a committed block's guidance, so that the export can use the room."""
        self.remove(guidance=self.guidance.keys() & {block})

    def remove(self, snapshots: Iterable[int] = (), guidance: Iterable[int] = ()) -> None:
        """Delete the snapshots and the guidance of these blocks, from the index first."""
        files = [each.file for at in snapshots for each in self.snapshots.pop(at).values()]
        files += [self.guidance.pop(at).file for at in guidance]
        if files:
            self._record()
        for file in files:
            self.output.store.delete(self.folder / file)

    def clear(self) -> None:
        """Delete all that is in the folder."""
        self.snapshots.clear()
        self.guidance.clear()
        self.output.drop_state(self.folder)
        self._is_ours = True

    def start_for(self, block: int, cuts: Sequence[int]) -> int:
        """Return the last block up to this one whose inputs are saved, or that is a cut."""
        return max(at for at in (*cuts, *self.snapshots) if at <= block)

    def prune(self, left: Collection[int], cuts: Sequence[int]) -> None:
        """Remove the snapshots from which no unfinished block would start."""
        needed = {self.start_for(block, cuts) for block in left}
        # A segment with no saved inputs gets them by a forward from the nearest cut that has some.
        known = [at for at in cuts if at == 0 or at in self.snapshots]
        needed |= {max(at for at in known if at <= cut) for cut in needed.intersection(cuts)}
        self.remove(snapshots=self.snapshots.keys() - needed)

    def _is_whole(self, saved: Saved | Guidance, name: str) -> bool:
        """Check a file's size, and its name too, as whatever the index names is later deleted."""
        path = self.folder / saved.file
        if is_named(saved.file, name) and self.output.size_of(path) == saved.nbytes:
            return True
        self.damage = f"{name} is missing or damaged"
        return False

    def _adopt(self, files: Iterable[Saved | Guidance]) -> None:
        if not self._is_ours:
            self.clear()
        for each in files:
            self.output.adopt(each.file, self.folder)

    def _record(self) -> None:
        index = _Index(
            job=self.job, layout=self.layout, snapshots=self.snapshots, guidance=self.guidance
        )
        self.output.save(self.folder / _INDEX, index.model_dump_json().encode())


def open_snapshots(
    run: RunContext, task: Task, batches: list[Inputs]
) -> tuple[SavedState, Pace | None]:
    """Return an earlier run's snapshots, and the pace of new ones, or None if none are taken."""
    output = run.output
    schedule = run.schedule
    state = SavedState(output, output.activations, _layout(task, batches))
    if not output.has_stale_activations:
        state.open([*range(len(batches)), *schedule.extra_snapshot_files])
        if state.damage or not state.snapshots:  # what is left only takes up room
            state.clear()
    if not batches:
        return state, None
    if state.damage:
        run.progress.notice(f"saved activations are computed again, as {state.damage}")
    nbytes = _hidden_state_bytes(run, task, batches) * schedule.variants(run.plan)
    # A group keeps its latest snapshot until the next is whole, and a cut has one variant.
    copies = 2 * len(schedule.groups(run.pool.nodes)) + len(schedule.cuts) // 2
    if output.spare_bytes(run.plan.output_bytes) < nbytes * max(copies - len(state.snapshots), 1):
        run.progress.notice(
            f"the output's disk has no room for {copies} copies of the activations "
            f"({size(nbytes)} each), so a resumed run would compute them again"
        )
        return state, None
    return state, Pace(run.seconds, nbytes / _WRITE_BYTES_PER_S)


def has_snapshots(output: Output, task: Task, batches: list[Inputs]) -> bool:
    """Say whether an earlier run saved activations of just these micro-batches."""
    if not output.has_stale_activations:
        with suppress(OSError, ValueError):  # opening them reports any damage
            return _read_index(output, output.activations).layout == _layout(task, batches)
    return False


def sweep_for_guidance(run: RunContext, task: Task, batches: list[Inputs]) -> SavedState:
    """Return the guidance of all unfinished blocks, after a sweep for any that is not saved."""
    plan = run.plan
    # The index names its job itself, as there is no journal before the first commit.
    job = [run.fingerprint.record, run.fingerprint.source.version]
    job += [view.identity for view in plan.model_info.checkpoint.views]
    digest = hashlib.sha256(json.dumps(job, sort_keys=True).encode()).hexdigest()
    state = SavedState(run.output, run.output.guidance, _layout(task, batches), digest)
    if run.journal.discards is None or run.has_discarded_stale_state:
        state.open(range(len(batches)))
    if not (missing := [index for index in run.unfinished if index not in state.guidance]):
        return state
    if state.damage:
        run.progress.notice(f"the sweep is made again, as {state.damage}")
    blocks = len(plan.blocks)
    top = min([blocks, *(index for index in state.snapshots if index > missing[-1])])
    saved = SavedGradients(top, state.folder, state.snapshots[top]) if top < blocks else None
    sweep = sweep_of(run, task, batches)
    plans = {index: plan.blocks[index] for index in missing}
    tile_rows = plan.recipe.guided_tile or TILE_ROWS
    role = run.pool.assign(GuidanceSweep)(sweep, plans, tile_rows, bool(plan.recipe.tune))
    pace = Pace(run.seconds, _hidden_state_bytes(run, task, batches) / _WRITE_BYTES_PER_S)
    with run.progress.blocks("swept", blocks - missing[0], blocks - top) as advance:
        for result in run_sweep(role, sweep, batches, missing[0], saved, pace):
            run.discard_stale_state()
            if isinstance(result, Snapshot):
                state.add_snapshot(result)
                if result.block in state.snapshots:
                    state.remove(snapshots=state.snapshots.keys() - {result.block})
                continue
            block, guidance = result
            if guidance is not None:
                state.add_guidance(block, guidance)
            run.swept_blocks += 1
            advance()
    state.remove(snapshots=list(state.snapshots))
    return state


def sweep_of(run: RunContext, task: Task, batches: list[Inputs]) -> Sweep:
    """Describe a sweep in which each block has the owner that the schedule will give it."""
    assert run.samples is not None
    return Sweep(
        model=task.model,
        owners=run.schedule.owners(len(run.plan.blocks), run.pool.nodes),
        batches=len(batches),
        tokens=run.samples.tokens,
        seed=run.job.seed,
        run=run.output.scratch.name,
        device_activations=task.device_activations,
    )


def _hidden_state_bytes(run: RunContext, task: Task, batches: list[Inputs]) -> int:
    width = run.plan.model_info.hidden_size or 0
    return sum(each["input_ids"].numel() for each in batches) * width * task.model.dtype.itemsize


def _layout(task: Task, batches: list[Inputs]) -> str:
    """Return a digest of all that must be the same for saved activations to be used again."""
    shapes = [each["input_ids"].shape for each in batches]
    layout = [_LAYOUT_VERSION, library_versions(), str(task.model.dtype), shapes]
    return hashlib.sha256(json.dumps(layout).encode()).hexdigest()


def _read_index(output: Output, folder: Path) -> _Index:
    return _Index.model_validate(upgraded_index(json.loads(output.store.read_all(folder / _INDEX))))
