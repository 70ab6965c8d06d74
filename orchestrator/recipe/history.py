"""Recipe history: an export's recipe lists, under `earlier`, those that made its source."""

from pathlib import Path
from typing import Any

from orchestrator.base.secrets import clean_settings, first_secret
from orchestrator.recipe.files import read_recipe_file
from orchestrator.recipe.loading import load_recipe
from orchestrator.recipe.schema import Recipe
from workers.errors import InputError

RECIPE = "recipe.yaml"
NOT_UNDERSTOOD = f"what is not understood as a recipe in the model's {RECIPE} is left out"
_PRUNING = ("pruning", "sparsity", "pruning_targets", "pruning_ignore", "pruning_damping")
_SMOOTHING = ("smoothing", "smoothing_strength", "smoothing_mappings", "smoothing_ignore")
_EXPERTS = ("prune_experts", "expert_score")


def with_history(recipe: Recipe, source: Path) -> Recipe:
    """The recipe as it runs on this source, with the source's own recipes as `earlier`.

    An export's recipe may be run on a model that has not had its earlier steps. Pruning and
    smoothing are then done again in this run.
    """
    history, is_complete = read_history(source)
    values = recipe.model_dump()
    notes = recipe.notes
    if not is_complete:
        notes += (NOT_UNDERSTOOD,)
    for entry in map(_understood, recipe.earlier or ()):
        if entry in history:
            continue
        if entry is None or (steps := _repeatable(entry, Recipe.parse(values))) is None:
            notes += ("an entry under the recipe's `earlier` is only a record, and is not run",)
        else:
            values |= steps
            notes += ("the source lacks the recipe's earlier steps, so they are done in this run",)
    whole = Recipe.parse(values | {"earlier": history or None})
    if first_secret([whole.to_yaml().encode()]):
        raise InputError("the recipe holds a token or a key, which the export would publish")
    return whole.noting(notes, recipe.optional_ignores)


def _understood(entry: Any) -> dict[str, Any] | None:
    """Return the settings that Shardline reads from a written recipe, or None if it is no recipe.

    Only these are carried on. The text itself may be anything, such as a trainer's settings.
    """
    if not isinstance(entry, dict) or not entry.keys() - {"earlier"}:
        return None
    try:
        recipe = load_recipe(entry, {})
    except InputError:
        return None
    settings = recipe.model_dump(mode="json")
    settings.pop("earlier", None)
    return None if clean_settings(settings)[1] else settings


def read_history(source: Path) -> tuple[list[dict[str, Any]], bool]:
    """Return the recipes that made a model, oldest first, and whether its file held only those."""
    if not (source / RECIPE).is_file():
        return [], True
    try:
        last = read_recipe_file(source / RECIPE)
    except InputError:
        return [], False
    before = last.pop("earlier") if isinstance(last.get("earlier"), list) else []
    entries = [_understood(each) for each in (*before, last)]
    return [each for each in entries if each is not None], None not in entries


def _repeatable(entry: dict[str, Any], now: Recipe) -> dict[str, Any] | None:
    """The settings of an earlier run that only pruned or smoothed, unless `now` conflicts."""
    then = load_recipe(entry, {})
    if then.rounds_anything:
        return None
    if (then.sparsity and now.sparsity) or (then.smoothing and now.smoothing_method):
        return None
    if then.prune_experts and now.prune_experts:
        return None
    names = _PRUNING + _SMOOTHING + _EXPERTS
    steps = {name: value for name, value in then.model_dump().items() if name in names}
    if then.sparsity:
        steps = {"pruning_ignore": then.ignore, "pruning_damping": then.damping} | steps
    return steps
