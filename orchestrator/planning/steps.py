"""The steps that run on a block before smoothing and rounding. Add a new one here."""

from orchestrator.planning.model_info import ModelInfo
from orchestrator.recipe import Recipe
from workers.steps.cache_scales import plan_cache_scales
from workers.steps.step import StepPlan


def plan_steps(model_info: ModelInfo, recipe: Recipe) -> list[StepPlan]:
    """List the steps that the recipe asks for, in the order in which a block gets them."""
    model = (model_info.model, model_info.layout, list(model_info.traits.blocks))
    steps: list[StepPlan] = []
    if recipe.kv_cache:
        observer = recipe.kv_observer or recipe.observer
        steps.append(plan_cache_scales(*model, recipe.kv_cache, observer))
    return steps
