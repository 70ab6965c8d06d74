"""Everything that may refuse a job before its workers are there, and what a run then has."""

from dataclasses import dataclass

from orchestrator.base.progress import Progress
from orchestrator.base.settings import Job
from orchestrator.data.rows import Selection
from orchestrator.data.samples import Samples
from orchestrator.export.destination import Destination
from orchestrator.planning.building import make_plan
from orchestrator.planning.counting import refuse_unmasked
from orchestrator.planning.hub import ModelSource
from orchestrator.planning.model_info import ModelInfo
from orchestrator.planning.plan import Plan
from orchestrator.recipe import Recipe
from orchestrator.recipe.history import with_history
from orchestrator.run.fingerprint import Fingerprint, ModelPrint
from orchestrator.run.journal import Journal
from orchestrator.schedules.comparison import Comparison
from orchestrator.schedules.registry import schedule_for
from orchestrator.schedules.schedule import Schedule


@dataclass(kw_only=True)
class PreparedJob:
    job: Job
    name: str  # of the model, as reports give it
    plan: Plan  # built again once `target_bits` has been measured
    schedule: Schedule
    samples: Samples | None  # None if the recipe uses no data
    comparison: Comparison | None  # with `--eval-data`
    destination: Destination
    journal: Journal
    progress: Progress

    @property
    def unfinished(self) -> list[int]:
        return [block.index for block in self.plan.blocks if block.index not in self.journal.blocks]


def prepare(
    job: Job,
    recipe: Recipe,
    source: ModelSource,
    rows: Selection | None,
    eval_rows: Selection | None,
    destination: Destination,
    progress: Progress,
) -> PreparedJob:
    recipe = with_history(recipe, source.folder)
    if rows is None:
        recipe.refuse_without_data()
    used = rows if recipe.needs_data else None
    model_info = ModelInfo(source.folder, job.trust_remote_code, source.repo)
    model_info.check(model_info.encoder.small_examples(used) if used else [])
    plan = make_plan(model_info, recipe, job.compress, job.serve_tp)
    schedule = schedule_for(job, plan)
    samples = model_info.encode(used, job.seq_len) if used else None
    if samples is not None:
        refuse_unmasked(plan, samples)
    judged = model_info.encode(eval_rows, job.seq_len) if eval_rows else None
    comparison = Comparison(model_info, judged) if judged else None
    destination.require_space(plan.output_bytes)
    # On a cluster, each worker fetches the shards that it needs.
    shards = {tensor.file.name for tensor in model_info.checkpoint.stored.values()}
    source.download(skipped=shards if job.address else ())
    model = ModelPrint(model_info)
    fingerprint = Fingerprint(
        model=model, plan=plan, recipe=recipe, schedule=schedule.name, rows=used, samples=samples
    )
    journal = Journal(destination.journal, destination.partial, fingerprint, job.overwrite)
    if not journal.blocks:
        destination.drop_activations()
    if "contents" not in journal.notes:
        model.when_read(lambda digest: journal.note(contents=digest))
    prepared = PreparedJob(
        job=job,
        name=source.name,
        plan=plan,
        schedule=schedule,
        samples=samples,
        comparison=comparison,
        destination=destination,
        journal=journal,
        progress=progress,
    )
    _announce(prepared, unused_data=rows is not None and used is None)
    progress.notice(*source.notices)
    for each in filter(None, (samples, judged)):
        progress.notice(*each.notices)
    return prepared


def _announce(prepared: PreparedJob, unused_data: bool) -> None:
    plan = prepared.plan
    progress = prepared.progress
    journal = prepared.journal
    progress.say(
        f"{prepared.name}: {len(plan.matrices)} matrices in {len(plan.blocks)} blocks, "
        f"{plan.recipe.summary}"
    )
    if prepared.samples is not None:
        progress.say(prepared.samples.summary())
        progress.show(plan.model_info.encoder.preview(prepared.samples))
    if unused_data:
        progress.notice("plain rounding does not use the calibration data")
    progress.notice(*plan.notices)
    for fix in journal.outdated_by:
        progress.notice(
            f"the unfinished run's blocks are done again, as they predate the fix {fix.name}: "
            f"{fix.summary}"
        )
    if journal.damaged:
        progress.notice(f"damaged shards: blocks {journal.damaged} are done again")
    if journal.blocks:
        progress.say(f"resuming: {len(journal.blocks)} blocks are already done")
