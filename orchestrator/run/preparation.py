"""Everything that may refuse a job before its first block, and what a run then has to work with.

Nothing is committed while it is in doubt. A source file is trusted while its size, mtime and ctime
are unchanged, and is hashed before the run goes on if they are not. A shard is hashed before it is
replayed or rewritten, and by the `verify` at the end of the run.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date

from orchestrator.base.progress import Progress
from orchestrator.base.settings import Job
from orchestrator.cluster.pool import WorkerPool
from orchestrator.data.rows import Selection
from orchestrator.data.samples import Samples
from orchestrator.export.output import Output
from orchestrator.plan.plan import Plan, check_calibration_data
from orchestrator.planner import make_plan
from orchestrator.recipe import Recipe
from orchestrator.recipe.loading import with_history
from orchestrator.run.fingerprint import Fingerprint
from orchestrator.run.journal import Journal
from orchestrator.run.passes import Comparison
from orchestrator.run.schedules import Schedule, schedule_for
from orchestrator.run.source_files import SourceFiles, stamps_in
from orchestrator.source.finding import ModelSource
from orchestrator.source.model_info import ModelInfo
from workers.errors import RunError, SourceChanged, some
from workers.io.store import Checksums


@dataclass(kw_only=True)
class PlannedJob:
    """What is known of a job without looking at its output."""

    job: Job
    source: ModelSource
    plan: Plan  # built again once `target_bits` has been measured
    schedule: Schedule
    samples: Samples | None  # None if the recipe uses no data
    judged: Samples | None  # the rows of `--eval-data`
    comparison: Comparison | None  # on those
    fingerprint: Fingerprint
    has_unused_data: bool
    command: str  # for the report

    @property
    def name(self) -> str:
        """Of the model, as reports give it."""
        return self.source.name

    @property
    def day(self) -> str:
        return self.plan.model_info.encoder.day.isoformat()


@dataclass(kw_only=True)
class PreparedJob(PlannedJob):
    destination: Output
    journal: Journal
    progress: Progress
    _has_folder: bool = False

    @property
    def unfinished(self) -> list[int]:
        return [block.index for block in self.plan.blocks if block.index not in self.journal.blocks]

    @property
    def holds_discarded_run(self) -> bool:
        """Whether the saved state is still that of a run which `--overwrite` passes over."""
        return self.journal.discards is not None and not self._has_folder

    def admit(self) -> None:
        """The workers can take the job, and are about to. Nothing was discarded before this.

        A worker may still refuse a block, so if there is room another run's blocks stay until this
        one has a result of its own.
        """
        destination = self.destination
        nbytes = self.plan.output_bytes
        if self._has_folder:
            destination.clear(keep=self.journal.files)
        elif self.journal.blocks or destination.spare_bytes(nbytes, keeps_shards=True) < 0:
            self.take_folder()
        if destination.activations.exists() and destination.spare_bytes(nbytes) < 0:
            self.progress.notice(
                "saved activations are computed again, as the export needs their room"
            )
            destination.drop_state(destination.activations)

    def take_folder(self) -> None:
        """Discard what the run does not resume from. It does so once, before its first write."""
        if self._has_folder:
            return
        self._has_folder = True
        journal = self.journal
        destination = self.destination
        if journal.discards:
            self.progress.notice(f"--overwrite discarded an unfinished run {journal.discards}")
        if destination.has_stale_activations:
            destination.drop_state(destination.activations)
        destination.record(journal.earlier_files)  # the first release kept no other list of them
        journal.open()
        destination.clear(keep=journal.files)


def plan_run(
    job: Job,
    recipe: Recipe,
    source: ModelSource,
    rows: Selection | None,
    eval_rows: Selection | None,
    day: date | None,
    command: str = "",
) -> PlannedJob:
    """`day` is when the job was first run, if that is known."""
    stamps = stamps_in(source.folder)
    recipe = with_history(recipe, source.folder)
    if rows is None:
        recipe.refuse_without_data()
    used = rows if recipe.needs_data else None
    model_info = ModelInfo.of(source, job)
    model_info.encoder.day = day or model_info.encoder.day
    model_info.check(model_info.encoder.small_examples(used) if used else [])
    plan = make_plan(model_info, recipe, job.compress, job.serve_tp, serve_on=job.serve_on)
    schedule = schedule_for(job, plan)
    samples = model_info.encode(used, job.seq_len) if used else None
    if samples is not None:
        check_calibration_data(plan, samples, job.samples, job.seq_len)
    judged = model_info.encode(eval_rows, job.seq_len) if eval_rows else None
    comparison = Comparison(model_info, judged) if judged else None
    files = SourceFiles(model_info, stamps)
    fingerprint = Fingerprint(
        source=files,
        plan=plan,
        recipe=recipe,
        schedule=schedule.name,
        rows=used,
        samples=samples,
        seed=job.seed,
    )
    return PlannedJob(
        job=job,
        source=source,
        plan=plan,
        schedule=schedule,
        samples=samples,
        judged=judged,
        comparison=comparison,
        fingerprint=fingerprint,
        has_unused_data=rows is not None and used is None,
        command=command,
    )


def prepare(
    planned: PlannedJob, destination: Output, progress: Progress, checksums: Checksums
) -> PreparedJob:
    """Read the output's journal. `checksums` hashes source files that were touched since."""
    job = planned.job
    source = planned.source
    files = planned.fingerprint.source
    destination.require_space(planned.plan.output_bytes)
    if source.repo is not None:
        model_info = planned.plan.model_info
        on_cluster = job.address is not None
        progress.notice(
            *source.provide(model_info.side_files.copied, model_info.shards, on_cluster)
        )
        files.pin()
    journal = Journal(destination, job, planned.fingerprint, checksums)
    destination.has_stale_activations = journal.doubts_activations or not journal.blocks
    journal.note(day=planned.day, **files.record())
    prepared = PreparedJob(
        **vars(planned), destination=destination, journal=journal, progress=progress
    )
    _announce(prepared)
    progress.notice(*source.notices)
    for each in filter(None, (planned.samples, planned.judged)):
        progress.notice(*each.notices)
    return prepared


def _announce(prepared: PreparedJob) -> None:
    plan = prepared.plan
    progress = prepared.progress
    journal = prepared.journal
    progress.say(
        f"{prepared.name}: {len(plan.matrices)} matrices in {len(plan.blocks)} blocks, "
        f"{plan.recipe.summary}"
    )
    if prepared.samples is not None:
        progress.say(prepared.samples.summary())
        progress.show(prepared.samples.preview(plan.model_info.encoder))
    if prepared.has_unused_data:
        progress.notice("plain rounding does not use the calibration data")
    progress.notice(*plan.notices)
    for fix in journal.outdated_by:
        progress.notice(
            f"the unfinished run's blocks are done again, as they predate the fix {fix.name}: "
            f"{fix.summary}"
        )
    progress.notice(*journal.notices)
    if journal.blocks:
        progress.say(f"resuming: {len(journal.blocks)} blocks are already done")


class ShardsDamaged(RunError):
    """Blocks have been taken out of the journal, to be done again."""


def require_untouched_source(prepared: PreparedJob) -> None:
    """Raise `SourceChanged` if a file was touched. It reads no weights, so it suits every commit.

    The journal also gets the checksums that have been taken since the last call.
    """
    source = prepared.fingerprint.source
    prepared.journal.note(**source.record())
    if touched := source.touched():
        raise SourceChanged(f"{some(map(str, touched))} changed during the run")


def accept_touched_source(prepared: PreparedJob, pool: WorkerPool) -> None:
    """Hash the source's touched files, and raise `RunError` unless their bytes are the same."""
    source = prepared.fingerprint.source
    if source.repo is not None:  # a remote model has no checksums
        return
    source.pin()
    if difference := source.difference(prepared.journal.source, None, pool.checksums):
        raise RunError(
            f"the run began with a different {difference}. Put the files back as they were, "
            "and the same command resumes; or pass --overwrite to begin again"
        )


def require_sound_shards(prepared: PreparedJob, pool: WorkerPool, blocks: Iterable[int]) -> None:
    """Hash the shards of these committed `blocks`, and raise `ShardsDamaged` if any differs."""
    journal = prepared.journal
    folder = prepared.destination.partial
    shards = {folder / s.file: (at, s.sha256) for at in blocks for s in journal.blocks[at].shards}
    present = [path for path in shards if prepared.destination.store.stat(path)]
    found = dict(zip(present, pool.checksums(present), strict=True))
    if damaged := {at for path, (at, sha256) in shards.items() if found.get(path) != sha256}:
        journal.drop(damaged)
        raise ShardsDamaged(f"damaged shards: blocks {sorted(damaged)} are done again")
