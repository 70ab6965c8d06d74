"""The schedules by name."""

from orchestrator.recipe import Recipe
from orchestrator.schedules.pipeline import Pipeline
from orchestrator.schedules.schedule import Schedule
from orchestrator.schedules.sequential import Sequential

SCHEDULES = {each.name: each for each in (Pipeline(), Sequential())}


def schedule_for(name: str, recipe: Recipe) -> Schedule:
    """A recipe that observes nothing has no order to keep, so its blocks are dealt out."""
    return SCHEDULES[name if recipe.calibrator else Pipeline.name]
