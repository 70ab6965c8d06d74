"""`quantize`: refuse what can be refused cheaply, start the workers, and hand over to the run."""

import time
from pathlib import Path
from typing import Any

from orchestrator.cluster.crew import open_crew
from orchestrator.data.rows import select_rows
from orchestrator.export.destination import Destination
from orchestrator.hub import locate
from orchestrator.progress import Progress
from orchestrator.recipe import Recipe, load_recipe
from orchestrator.settings import Evaluation, Job, flags_as_settings
from workers.errors import InputError


def quantize(
    model: str | Path, out: str | Path, data: Any = None, *, recipe: Any = None, **options: Any
) -> dict[str, Any]:
    """Quantize a model into the folder `out`, and return the report. Keywords are as the flags.

    Raises `InputError` if the job is refused, and `RunError` if it fails; calling again resumes.
    """
    started = time.perf_counter()
    settings = flags_as_settings(options)
    overrides = {name: settings.pop(name) for name in Recipe.model_fields if name in settings}
    job = Job.parse({**settings, "out": out, "data": data}, known=tuple(Recipe.model_fields))
    chosen = load_recipe(recipe, overrides)
    if chosen.method != "rtn" and data is None:
        raise InputError("GPTQ needs calibration data: pass --data, or use --method rtn")
    rows = None if data is None else select_rows(data, job)
    judging = Evaluation(samples=job.eval_samples)
    eval_rows = None if job.eval_data is None else select_rows(job.eval_data, judging)
    given = (model, data, recipe, job.eval_data)
    inputs = [Path(each).expanduser() for each in given if isinstance(each, str | Path)]
    destination = Destination(job.out, job.overwrite, [path for path in inputs if path.exists()])
    folder = locate(model)
    with destination.claimed(), open_crew(job) as crew:
        from orchestrator.run import Run

        run = Run(job, chosen, destination, crew, Progress(job.quiet), started)
        run.prepare(str(model), folder, rows, eval_rows)
        return run.execute()
