"""The Python entry points behind the commands. Keywords are as the flags.

Each refuses what it can cheaply, and imports torch only after that: while its workers start.
"""

import logging
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from orchestrator.base.addresses import refuse_addresses
from orchestrator.base.progress import Progress
from orchestrator.base.settings import Evaluation, Job, JobOptions, PlanRequest, flags_as_settings
from orchestrator.cluster.launch import open_pool
from orchestrator.data.rows import select_rows
from orchestrator.export.outputs import finished_report, output_for
from orchestrator.planning.hub import find
from orchestrator.recipe import Recipe, load_recipe

if TYPE_CHECKING:
    from orchestrator.export.verify import Checksums

Options = TypeVar("Options", bound=JobOptions)


def quantize(
    model: str | Path, out: str | Path, data: Any = None, *, recipe: Any = None, **options: Any
) -> dict[str, Any]:
    """Quantize a model into `out`, a folder or a bucket's, and return the report.

    Raises `InputError` if the job is refused, and `RunError` if it fails; calling again resumes.
    The same job over its finished export checks that, and returns the stored report.
    """
    started = time.perf_counter()
    job, chosen = _parse_options(Job, model, recipe, {**options, "out": out, "data": data})
    if data is None:
        chosen.refuse_without_data()
    rows = None if data is None else select_rows(data, job)
    judging = Evaluation(samples=job.eval_samples)
    eval_rows = None if job.eval_data is None else select_rows(job.eval_data, judging)
    progress = Progress(job.quiet)
    if not job.overwrite and "job" in (finished := finished_report(job.out)):
        from orchestrator.run.preparation import plan_run
        from orchestrator.run.retry import confirm, recorded_day

        source = find(model, job.revision)
        planned = plan_run(job, chosen, source, rows, eval_rows, recorded_day(finished))
        return confirm(planned, finished, progress)
    destination = output_for(job, [model, recipe], progress)
    source = find(model, job.revision)
    destination.set_source(source)
    with destination.claimed():
        with open_pool(job, progress.say) as pool:
            from orchestrator.report.summary import closing_summary
            from orchestrator.run.journal import noted_day
            from orchestrator.run.preparation import plan_run
            from orchestrator.run.run import run_job
            from workers.runtime.timeline import Timeline

            timeline = Timeline()
            timeline.seconds["start"] = time.perf_counter() - started
            with timeline.phase("plan"):
                day = noted_day(destination)
                planned = plan_run(job, chosen, source, rows, eval_rows, day)
            report = run_job(planned, destination, progress, pool, timeline, started)
        # The workers have ended, so no GPU waits for this and none has a file open in the folder.
        if report["status"] == "complete":
            destination.publish()
            report["notices"] = list(progress.notices)
            progress.say(closing_summary(report, job.out))
    return report


def plan_job(
    model: str | Path, data: Any = None, *, recipe: Any = None, **options: Any
) -> dict[str, Any]:
    """What `quantize` would need. `problems` says what cannot fit."""
    job, chosen = _parse_options(PlanRequest, model, recipe, {**options, "data": data})
    rows = None if data is None else select_rows(data, job)
    from orchestrator.run.dry_run import dry_run

    return dry_run(model, job, chosen, rows)


def evaluate(
    original: str | Path, checkpoint: str | Path, data: Any, **options: Any
) -> dict[str, Any]:
    """Perplexity, KL and top-token agreement of a checkpoint."""
    refuse_addresses(options | {"model": original, "checkpoint": checkpoint}, buckets=True)
    settings = Evaluation.parse(flags_as_settings(options))
    rows = select_rows(data, settings)
    sources = [find(original, settings.revision), find(checkpoint)]
    for notice in (notice for source in sources for notice in source.notices):
        logging.getLogger("shardline").warning(notice)
    progress = Progress(settings.quiet)
    scratch_folder = tempfile.TemporaryDirectory(prefix="shardline-")
    with scratch_folder as scratch, open_pool(settings, progress.say) as pool:
        from orchestrator.planning.model_info import ModelInfo
        from orchestrator.schedules.comparison import Comparison

        model_info = ModelInfo(sources[0], settings.trust_remote_code)
        model_info.check(model_info.encoder.small_examples(rows))
        samples = model_info.encode(rows, settings.seq_len)
        comparison = Comparison(model_info, samples)
        candidate = comparison.admit(sources[1])
        pool.start(settings, Path(scratch))
        for each in (model_info, candidate):
            progress.notice(*each.source.provide((), each.shards, settings.address is not None))
            pool.serve(each.listing())
        dtype = pool.compute_dtype(settings, model_info.checkpoint.dtype)
        progress.notice(*samples.notices, *pool.notices)
        return comparison.run(pool, candidate, dtype, settings.batch_tokens, progress)


def verify(folder: str | Path, checksums: "Checksums | None" = None) -> dict[str, Any]:
    """Read an export back. Raises `RunError` if it is damaged."""
    refuse_addresses({"checkpoint": folder}, buckets=True)
    from orchestrator.export.verify import verify as read_back

    return read_back(folder, checksums)


def _parse_options(
    kind: type[Options], model: str | Path, recipe: Any, options: dict[str, Any]
) -> tuple[Options, Recipe]:
    """Keywords are either the job's settings or laid over its recipe."""
    refuse_addresses(options | {"model": model}, buckets=True)
    settings = flags_as_settings(options)
    overrides = {name: settings.pop(name) for name in Recipe.model_fields if name in settings}
    job = kind.parse(settings, known=tuple(Recipe.model_fields))
    return job, load_recipe(recipe, overrides)
