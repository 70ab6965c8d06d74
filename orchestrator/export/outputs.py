"""Choosing a job's kind of output."""

import os
from pathlib import Path
from typing import Any

from orchestrator.base.addresses import BucketUrl, bucket_url
from orchestrator.base.progress import Progress
from orchestrator.base.settings import Job
from orchestrator.data.sources import local_paths, sources_of
from orchestrator.export import bucket_publishing
from orchestrator.export.bucket_output import BucketOutput
from orchestrator.export.destination import Destination
from orchestrator.export.output import Output
from orchestrator.export.ownership import read_report
from workers.errors import refusing


def output_for(job: Job, inputs: list[Any], progress: Progress) -> Output:
    """Refuse one that holds the job's data, or any of the other `inputs`."""
    data = [each for each in (job.data, job.eval_data) if each is not None]
    named = [each for each in inputs if isinstance(each, str | Path)]
    if isinstance(job.out, BucketUrl):
        named += [source.data for each in data for source in sources_of(each)]
        return BucketOutput(job.out, job.overwrite, filter(None, map(bucket_url, named)), progress)
    paths = [Path(os.path.expanduser(each)) for each in named]
    paths += [path for each in data for path in local_paths(each)]
    existing = [path for path in paths if os.path.exists(path)]  # a recipe may be text
    return Destination(job.out, job.overwrite, existing, job.scratch_dir, progress.notice)


def finished_report(out: Path | BucketUrl) -> dict[str, Any]:
    """Empty unless the output holds an export."""
    if isinstance(out, Path):
        return read_report(out)
    with refusing():
        return bucket_publishing.finished_report(out)
