"""`quantize`: refuse what can be refused cheaply, start the workers, and hand over to the run."""

import time
from pathlib import Path
from typing import Any, TypeVar

from orchestrator.base.progress import Progress
from orchestrator.base.settings import Evaluation, Job, JobOptions, flags_as_settings
from orchestrator.cluster.pool import open_pool
from orchestrator.data.rows import local_paths, select_rows
from orchestrator.export.destination import Destination
from orchestrator.planning.hub import find
from orchestrator.recipe import Recipe, load_recipe
from workers.errors import InputError

Kind = TypeVar("Kind", bound=JobOptions)


def quantize(
    model: str | Path, out: str | Path, data: Any = None, *, recipe: Any = None, **options: Any
) -> dict[str, Any]:
    """Quantize a model into the folder `out`, and return the report. Keywords are as the flags.

    Raises `InputError` if the job is refused, and `RunError` if it fails; calling again resumes.
    """
    started = time.perf_counter()
    job, chosen = parse_options(Job, recipe, {**options, "out": out, "data": data})
    if data is None:
        refuse_without_data(chosen)
    rows = None if data is None else select_rows(data, job)
    judging = Evaluation(samples=job.eval_samples)
    eval_rows = None if job.eval_data is None else select_rows(job.eval_data, judging)
    inputs = [Path(each).expanduser() for each in (model, recipe) if isinstance(each, str | Path)]
    inputs += [
        path for each in (data, job.eval_data) if each is not None for path in local_paths(each)
    ]
    destination = Destination(job.out, job.overwrite, [path for path in inputs if path.exists()])
    source, progress = find(model, job.revision), Progress(job.quiet)
    with destination.claimed(), open_pool(job, progress.say) as pool:
        from orchestrator.run.run import Run

        run = Run(job, chosen, destination, pool, progress, started)
        run.prepare(str(model), source, rows, eval_rows)
        return run.execute()


def needs_data(recipe: Recipe) -> bool:
    return recipe.calibrator is not None or recipe.target_bits is not None


def refuse_without_data(recipe: Recipe) -> None:
    if needs_data(recipe):
        step = recipe.calibrator or "target_bits"
        other = ", or use --method rtn" if step == "GPTQ" else ""
        raise InputError(f"{step} needs calibration data: pass --data{other}")


def parse_options(kind: type[Kind], recipe: Any, options: dict[str, Any]) -> tuple[Kind, Recipe]:
    """Keywords are either the job's settings or laid over its recipe."""
    settings = flags_as_settings(options)
    overrides = {name: settings.pop(name) for name in Recipe.model_fields if name in settings}
    job = kind.parse(settings, known=tuple(Recipe.model_fields))
    return job, load_recipe(recipe, overrides)
