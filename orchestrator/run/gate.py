"""`--max-kl`: the most loss at which an export may take its name."""

from typing import Any

from orchestrator.base.settings import Job
from workers.errors import RunError


def is_past_gate(job: Job, report: dict[str, Any]) -> bool:
    return job.max_kl is not None and report["evaluation"]["kl"] > job.max_kl


def require_within_gate(job: Job, report: dict[str, Any], consequence: str) -> None:
    if is_past_gate(job, report):
        kl = report["evaluation"]["kl"]
        raise RunError(
            f"the export's KL of {kl:.5g} is past --max-kl {job.max_kl:g}. {consequence}"
        )
