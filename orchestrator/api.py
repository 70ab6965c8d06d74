"""The Python entry points behind the commands. Keywords are as the flags.

Each refuses what it can cheaply, and imports torch only after that: while its workers start.
"""

import logging
import os
import time
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from orchestrator.base.command import present_command
from orchestrator.base.progress import Progress
from orchestrator.base.settings import (
    BucketUrl,
    Evaluation,
    Job,
    JobOptions,
    PlanRequest,
    PushRequest,
    bucket_url,
    flags_as_settings,
    refuse_addresses,
)
from orchestrator.cluster.launch import open_pool
from orchestrator.data.rows import select_rows
from orchestrator.data.sources import local_paths, sources_of
from orchestrator.export.bucket_output import JOURNAL, BucketOutput
from orchestrator.export.folder_output import FolderOutput
from orchestrator.export.output import Output
from orchestrator.export.ownership import finish_replacing, read_report
from orchestrator.recipe import Recipe, load_recipe
from orchestrator.source.loaded import LoadedSource, is_loaded, open_model
from workers.errors import InputError, RunError, refusing
from workers.io.bucket import Bucket
from workers.runtime.scratch import Scratch

if TYPE_CHECKING:
    from orchestrator.source.side_files import SideFiles
    from workers.io.store import Checksums

Options = TypeVar("Options", bound=JobOptions)


def output_for(job: Job, inputs: list[Any], progress: Progress) -> Output:
    """Refuse one that holds the job's data, or any of the other `inputs`."""
    if isinstance(job.out, BucketUrl):
        named = [each for each in inputs if isinstance(each, str | Path)]
        named += [source.data for each in _data(job) for source in sources_of(each)]
        return BucketOutput(job.out, job.overwrite, filter(None, map(bucket_url, named)), progress)
    paths = _local_inputs(job, inputs)
    return FolderOutput(job.out, job.overwrite, paths, job.scratch_dir, progress.notice)


def remove_leftovers(job: Job, source: Path, inputs: list[Any]) -> None:
    """Finish cleaning up for a run that was killed just after its export took its name."""
    if isinstance(job.out, Path):
        finish_replacing(Path(os.path.realpath(job.out)), source, _local_inputs(job, inputs))


def _data(job: Job) -> list[Any]:
    return [each for each in (job.data, job.eval_data) if each is not None]


def _local_inputs(job: Job, inputs: list[Any]) -> list[Path]:
    paths = [Path(os.path.expanduser(each)) for each in inputs if isinstance(each, str | Path)]
    paths += [path for each in _data(job) for path in local_paths(each)]
    return [path for path in paths if os.path.exists(path)]  # a recipe may be text


def finished_report(out: Path | BucketUrl) -> dict[str, Any]:
    """Return the report of the export at `out`, or an empty one if none is fully published."""
    if isinstance(out, Path):
        return read_report(out)
    with refusing():
        bucket = Bucket(str(out))
        has_run = any(name.startswith(JOURNAL) for name in bucket.objects())
        return {} if has_run else read_report(bucket.root, bucket)


def quantize(
    model: Any,
    out: str | Path,
    data: Any = None,
    *,
    recipe: Any = None,
    tokenizer: Any = None,
    processor: Any = None,
    **options: Any,
) -> dict[str, Any]:
    """Quantize a model into `out`, a folder or a bucket's, and return the report.

    `model` is a folder, a name on the Hub, or a loaded model with its tokenizer or processor.
    Raises `InputError` if the job is refused, and `RunError` if it fails; calling again resumes.
    The same job over its finished export checks that, and returns the stored report.
    """
    started = time.perf_counter()
    given = {"model": model, "out": out, "data": data, "recipe": recipe}
    command = present_command("quantize", given | options)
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

        with open_model(model, job, tokenizer, processor) as source:
            planned = plan_run(job, chosen, source, rows, eval_rows, recorded_day(finished))
            report = confirm(planned, finished, progress)
            remove_leftovers(job, source.folder, [model, recipe])
        _push_if_asked(job, progress)
        return report
    destination = output_for(job, [model, recipe], progress)
    with open_model(model, job, tokenizer, processor) as source:
        if isinstance(source, LoadedSource) and source.origin is not None:
            destination.set_source(source.origin)  # so that the output cannot replace it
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
                    planned = plan_run(job, chosen, source, rows, eval_rows, day, command)
                    _check_repository(job, planned.plan.model_info.side_files)
                report = run_job(planned, destination, progress, pool, timeline, started)
            if report["status"] != "complete":
                return report
            # The workers have ended, so no GPU waits for this and none has a file open here.
            destination.publish()
    report["notices"] = list(progress.notices)
    progress.say(closing_summary(report, job.out))
    _push_if_asked(job, progress)
    return report


def plan_job(
    model: Any,
    data: Any = None,
    *,
    recipe: Any = None,
    tokenizer: Any = None,
    processor: Any = None,
    **options: Any,
) -> dict[str, Any]:
    """What `quantize` would need. `problems` says what cannot fit."""
    job, chosen = _parse_options(PlanRequest, model, recipe, {**options, "data": data})
    rows = None if data is None else select_rows(data, job)
    from orchestrator.run.dry_run import dry_run

    with open_model(model, job, tokenizer, processor) as source:
        name = source.name if is_loaded(model) else str(model)
        return {"model": name, **dry_run(source, job, chosen, rows)}


def evaluate(
    original: Any,
    checkpoint: Any,
    data: Any,
    *,
    tokenizer: Any = None,
    processor: Any = None,
    **options: Any,
) -> dict[str, Any]:
    """Perplexity, KL and top-token agreement of a checkpoint. Either model may be a loaded one."""
    refuse_addresses(options | {"model": original, "checkpoint": checkpoint}, buckets=True)
    settings = Evaluation.parse(flags_as_settings(options))
    rows = select_rows(data, settings)
    progress = Progress(settings.quiet)
    with ExitStack() as stack:
        unpinned = settings.model_copy(update={"revision": None})
        sources = [
            stack.enter_context(open_model(original, settings, tokenizer, processor)),
            stack.enter_context(open_model(checkpoint, unpinned)),
        ]
        for notice in (notice for source in sources for notice in source.notices):
            logging.getLogger("shardline").warning(notice)
        scratch = stack.enter_context(Scratch())
        pool = stack.enter_context(open_pool(settings, progress.say))
        from orchestrator.run.passes import Comparison
        from orchestrator.source.model_info import ModelInfo

        model_info = ModelInfo(sources[0], settings.trust_remote_code)
        model_info.check(model_info.encoder.small_examples(rows))
        samples = model_info.encode(rows, settings.seq_len)
        comparison = Comparison(model_info, samples)
        candidate = comparison.admit(sources[1])
        pool.start(settings, scratch)
        for each in (model_info, candidate):
            progress.notice(*each.source.provide((), each.shards, settings.address is not None))
            pool.serve(each.listing())
        dtype = pool.evaluation_dtype(settings, model_info.checkpoint.dtype)
        progress.notice(*model_info.notices, *candidate.notices, *samples.notices, *pool.notices)
        return comparison.run(pool, candidate, dtype, settings.batch_tokens, progress)


def push(folder: str | Path, repo: str, **options: Any) -> dict[str, Any]:
    """Verify an export, and upload it to the Hub. Calling again sends only what is missing."""
    refuse_addresses({"checkpoint": folder}, buckets=True)
    request = PushRequest.parse(flags_as_settings(options | {"repo": repo}))
    from orchestrator.export.verify import find_export
    from orchestrator.export.verify import verify as read_back
    from orchestrator.publishing import Repository, finished_export, push_export

    export = find_export(folder)
    finished_export(export)
    repository = Repository(request.repo, request.overwrite)
    read_back(export)
    progress = Progress(request.quiet)
    return push_export(export, repository, progress, request.include_files)


def verify(folder: str | Path, checksums: "Checksums | None" = None) -> dict[str, Any]:
    """Read an export back. Raises `RunError` if it is damaged."""
    refuse_addresses({"checkpoint": folder}, buckets=True)
    from orchestrator.export.verify import verify as read_back

    return read_back(folder, checksums)


def _check_repository(job: Job, side_files: "SideFiles") -> None:
    if job.push_to_hub is not None:
        from orchestrator.publishing import Repository, check_before_work

        check_before_work(Repository(job.push_to_hub, job.overwrite), side_files)


def _push_if_asked(job: Job, progress: Progress) -> None:
    """The export has just been verified."""
    if job.push_to_hub is not None:
        from orchestrator.export.verify import find_export
        from orchestrator.publishing import Repository, push_export

        try:
            push_export(find_export(job.out), Repository(job.push_to_hub, job.overwrite), progress)
        except InputError as error:  # the work is done, so this is no refusal
            raise RunError(f"{error}. The export is whole in {job.out}") from None


def _parse_options(
    kind: type[Options], model: Any, recipe: Any, options: dict[str, Any]
) -> tuple[Options, Recipe]:
    """Keywords are either the job's settings or laid over its recipe."""
    refuse_addresses(options | {"model": model}, buckets=True)
    settings = flags_as_settings(options)
    overrides = {name: settings.pop(name) for name in Recipe.model_fields if name in settings}
    job = kind.parse(settings, known=tuple(Recipe.model_fields))
    return job, load_recipe(recipe, overrides)
