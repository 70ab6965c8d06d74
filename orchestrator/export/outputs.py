"""Choosing a job's kind of output."""

import os
from pathlib import Path
from typing import Any

from orchestrator.base.addresses import BucketUrl, bucket_url
from orchestrator.base.progress import Progress
from orchestrator.base.settings import Job
from orchestrator.data.sources import local_paths, sources_of
from orchestrator.export.bucket_output import JOURNAL, BucketOutput
from orchestrator.export.destination import Destination
from orchestrator.export.output import Output
from orchestrator.export.ownership import finish_replacing, read_report
from workers.errors import refusing
from workers.storage.bucket import Bucket


def output_for(job: Job, inputs: list[Any], progress: Progress) -> Output:
    """Refuse one that holds the job's data, or any of the other `inputs`."""
    if isinstance(job.out, BucketUrl):
        named = [each for each in inputs if isinstance(each, str | Path)]
        named += [source.data for each in _data(job) for source in sources_of(each)]
        return BucketOutput(job.out, job.overwrite, filter(None, map(bucket_url, named)), progress)
    paths = _local_inputs(job, inputs)
    return Destination(job.out, job.overwrite, paths, job.scratch_dir, progress.notice)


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
