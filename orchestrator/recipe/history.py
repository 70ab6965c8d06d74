"""Recipe history: an export's recipe lists, under `earlier`, those that made its source."""

import json
from pathlib import Path
from typing import Any

from orchestrator.recipe.files import MAX_BYTES, read_recipe_file
from orchestrator.recipe.loading import load_recipe
from orchestrator.recipe.schema import Recipe
from workers.errors import InputError

RECIPE = "recipe.yaml"
_PRUNING = ("pruning", "sparsity", "pruning_targets", "pruning_ignore", "pruning_damping")
_SMOOTHING = ("smoothing", "smoothing_strength", "smoothing_mappings", "smoothing_ignore")
_EXPERTS = ("prune_experts", "expert_score")


def with_history(recipe: Recipe, source: Path) -> Recipe:
    """The recipe as it runs on this source, with the source's own recipes as `earlier`.

    An export's recipe may be run on a model that has not had its earlier steps. Pruning and
    smoothing are then done again in this run.
    """
    history = _history(source)
    values = recipe.model_dump()
    notes = recipe.notes
    for entry in recipe.earlier or ():
        if entry in history:
            continue
        if (steps := _repeatable(entry, Recipe.parse(values))) is None:
            notes += ("an entry under the recipe's `earlier` is only a record, and is not run",)
        else:
            values |= steps
            notes += ("the source lacks the recipe's earlier steps, so they are done in this run",)
    whole = Recipe.parse(values | {"earlier": history or None})
    return whole.noting(notes, recipe.optional_ignores)


def _history(source: Path) -> list[Any]:
    path = source / RECIPE
    if not path.is_file():
        return []
    try:
        last = read_recipe_file(path)
    except InputError:  # it is only a record here, so it is kept as it is written
        with path.open(encoding="utf-8", errors="replace") as file:
            return [file.read(MAX_BYTES // 4)]
    before = last.pop("earlier") if isinstance(last.get("earlier"), list) else []
    return json.loads(json.dumps([*before, last], default=str, skipkeys=True))


def _repeatable(entry: Any, now: Recipe) -> dict[str, Any] | None:
    """The settings of an earlier run that only pruned or smoothed, unless `now` conflicts."""
    try:
        then = load_recipe(entry, {}) if isinstance(entry, dict) else None
    except InputError:
        return None
    if then is None or then.rounds_anything:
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
