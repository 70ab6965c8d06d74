"""The schedules by name."""

from orchestrator.base.settings import JobOptions
from orchestrator.planning.plan import Plan
from orchestrator.schedules.pipeline import Pipeline
from orchestrator.schedules.schedule import Schedule
from orchestrator.schedules.sequential import Sequential
from workers.errors import InputError

SCHEDULES = {each.name: each for each in (Pipeline(), Sequential())}


def schedule_for(job: JobOptions, plan: Plan) -> Schedule:
    """A recipe that observes nothing has no order to keep, so its blocks are dealt out."""
    schedule = SCHEDULES[job.schedule if plan.recipe.calibrator else Pipeline.name]
    segments = job.segments or 1
    if segments > 1 and not isinstance(schedule, Sequential):
        why = (
            "use --schedule sequential" if plan.recipe.calibrator else "this recipe calibrates none"
        )
        raise InputError(f"--segments cuts a chain of blocks that are calibrated in order; {why}")
    if segments > len(plan.blocks):
        raise InputError(
            f"--segments {segments} is more than the model's {len(plan.blocks)} blocks"
        )
    return schedule
