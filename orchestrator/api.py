"""The Python entry points behind the commands. Keywords are as the flags.

Each refuses what it can cheaply, and imports torch only after that: while its workers start.
"""

import tempfile
import time
from pathlib import Path
from typing import Any, TypeVar

from orchestrator.base.progress import Progress
from orchestrator.base.settings import Evaluation, Job, JobOptions, PlanRequest, flags_as_settings
from orchestrator.cluster.launch import open_pool
from orchestrator.data.rows import local_paths, select_rows
from orchestrator.export.destination import Destination
from orchestrator.planning.hub import find, locate
from orchestrator.recipe import Recipe, load_recipe

Options = TypeVar("Options", bound=JobOptions)


def quantize(
    model: str | Path, out: str | Path, data: Any = None, *, recipe: Any = None, **options: Any
) -> dict[str, Any]:
    """Quantize a model into the folder `out`, and return the report.

    Raises `InputError` if the job is refused, and `RunError` if it fails; calling again resumes.
    """
    started = time.perf_counter()
    job, chosen = _parse_options(Job, recipe, {**options, "out": out, "data": data})
    if data is None:
        chosen.refuse_without_data()
    rows = None if data is None else select_rows(data, job)
    judging = Evaluation(samples=job.eval_samples)
    eval_rows = None if job.eval_data is None else select_rows(job.eval_data, judging)
    inputs = [Path(each).expanduser() for each in (model, recipe) if isinstance(each, str | Path)]
    inputs += [
        path for each in (data, job.eval_data) if each is not None for path in local_paths(each)
    ]
    destination = Destination(job.out, job.overwrite, [path for path in inputs if path.exists()])
    source = find(model, job.revision)
    progress = Progress(job.quiet)
    with destination.claimed(), open_pool(job, progress.say) as pool:
        from orchestrator.run.preparation import prepare
        from orchestrator.run.run import Run
        from workers.runtime.timeline import Timeline

        timeline = Timeline()
        timeline.seconds["start"] = time.perf_counter() - started
        with timeline.phase("plan"):
            prepared = prepare(job, chosen, source, rows, eval_rows, destination, progress)
        return Run(prepared, pool, timeline, started).execute()


def plan_job(
    model: str | Path, data: Any = None, *, recipe: Any = None, **options: Any
) -> dict[str, Any]:
    """What `quantize` would need. `problems` says what cannot fit."""
    job, chosen = _parse_options(PlanRequest, recipe, {**options, "data": data})
    rows = None if data is None else select_rows(data, job)
    from orchestrator.run.dry_run import dry_run

    return dry_run(model, job, chosen, rows)


def evaluate(
    original: str | Path, checkpoint: str | Path, data: Any, **options: Any
) -> dict[str, Any]:
    """Perplexity, KL and top-token agreement of a checkpoint."""
    settings = Evaluation.parse(flags_as_settings(options))
    rows = select_rows(data, settings)
    original_folder = locate(original, settings.revision)
    folder = locate(checkpoint)
    progress = Progress(settings.quiet)
    scratch_folder = tempfile.TemporaryDirectory(prefix="shardline-")
    with scratch_folder as scratch, open_pool(settings, progress.say) as pool:
        from orchestrator.planning.model_info import ModelInfo
        from orchestrator.schedules.comparison import Comparison

        model_info = ModelInfo(original_folder, settings.trust_remote_code)
        model_info.check(model_info.encoder.small_examples(rows))
        samples = model_info.encode(rows, settings.seq_len)
        comparison = Comparison(model_info, samples)
        candidate = comparison.admit(folder)
        pool.start(settings, Path(scratch))
        dtype = pool.compute_dtype(settings, model_info.checkpoint.dtype)
        progress.notice(*samples.notices, *pool.notices)
        return comparison.run(pool, candidate, dtype, settings.batch_tokens, progress)


def _parse_options(
    kind: type[Options], recipe: Any, options: dict[str, Any]
) -> tuple[Options, Recipe]:
    """Keywords are either the job's settings or laid over its recipe."""
    settings = flags_as_settings(options)
    overrides = {name: settings.pop(name) for name in Recipe.model_fields if name in settings}
    job = kind.parse(settings, known=tuple(Recipe.model_fields))
    return job, load_recipe(recipe, overrides)
