"""Loading a recipe in any form, with flags as overrides and the source's earlier recipes."""

import os
import re
from collections.abc import Mapping
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from orchestrator.base.secrets import clean_settings, first_secret
from orchestrator.recipe.files import (
    parse_recipe_text,
    read_recipe_file,
    with_plain_keys,
    within_limits,
)
from orchestrator.recipe.llm_compressor import from_stages, is_staged, stages_of
from orchestrator.recipe.schema import Precision, Recipe
from workers.errors import InputError

# A flag that changes one of these keys also drops the settings that went with the old value.
_GOES_WITH = {
    "scheme": ("weights", "input_activations", "format"),
    "method": ("scale_search",),
    "guided": ("guided_tile",),
    "smoothing": ("smoothing_strength", "smoothing_steps", "duo_scaling"),
}
RECIPE = "recipe.yaml"
NOT_UNDERSTOOD = f"what is not understood as a recipe in the model's {RECIPE} is left out"
_PRUNING = ("pruning", "sparsity", "pruning_targets", "pruning_ignore", "pruning_damping")
_SMOOTHING = ("smoothing", "smoothing_strength", "smoothing_mappings", "smoothing_ignore")
_EXPERTS = ("prune_experts", "expert_score")


def ready_recipes() -> dict[str, Traversable]:
    """The recipes that come with the package, by name."""
    found = (files("orchestrator.recipe") / "ready").iterdir()
    return {e.name.removesuffix(".yaml"): e for e in found if e.name.endswith(".yaml")}


def load_recipe(source: Any, overrides: dict[str, Any]) -> Recipe:
    """Read a recipe in Shardline's or llm-compressor's form, and check it.

    Args:
        source: A path, a ready recipe's name, YAML text, a mapping, a `Recipe`, llm-compressor's
            modifiers, or None for the defaults.
        overrides: Settings that replace the recipe's. Only `ignore` is added to the recipe's own.
    """
    where = f"{source}: " if isinstance(source, str | Path) and not is_text(source) else ""
    written = _written(source)
    within_limits(overrides, "the recipe")
    try:
        settings, notes = from_stages(written) if is_staged(written) else (written, ())
        settings = with_plain_keys(settings)
    except InputError as error:
        raise InputError(f"{where}{error}") from None
    try:
        recipe = Recipe.parse(_overridden(settings, overrides))
    except InputError:
        Recipe.parse(settings, where)  # if the fault is the file's own, the message names the file
        raise
    if not is_staged(written):
        return recipe.noting(notes)
    flagged = Precision.parse({"ignore": overrides.get("ignore", ())}).ignore
    return recipe.noting(notes, recipe.ignore_patterns.difference(flagged))


def is_text(source: Any) -> bool:
    """Whether it is a recipe's YAML or JSON itself, and no name of a file."""
    if not isinstance(source, str) or os.path.exists(source):
        return False
    return "\n" in source or bool(re.match(r"\s*(\{|[\w -]+:\s)(?!.*\.ya?ml$)", source))


def _written(source: Any) -> dict[str, Any]:
    if source is None:
        return {}
    if isinstance(source, Recipe):
        return source.model_dump()
    if isinstance(source, Mapping):
        return within_limits(dict(source), "the recipe")
    if not isinstance(source, str | Path):
        return stages_of(source)
    if is_text(source):
        return parse_recipe_text(str(source), "the recipe")
    path = Path(source).expanduser()
    ready = ready_recipes()
    if path.is_file() or len(path.parts) > 1:
        return read_recipe_file(path)
    name = path.name.lower().removesuffix(".yaml").replace("_", "-")
    if name not in ready:
        raise InputError(f"no such file: {path}. The ready recipes are {', '.join(sorted(ready))}")
    return parse_recipe_text(ready[name].read_text(encoding="utf-8"), name)


def _overridden(settings: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    merged = dict(settings)
    for flag, names in _GOES_WITH.items():
        if flag in flags and str(flags[flag]).lower() != str(settings.get(flag)).lower():
            merged = {name: value for name, value in merged.items() if name not in names}
    if "scheme" in flags and not Precision.parse({"scheme": flags["scheme"]}).takes_group_size:
        merged.pop("group_size", None)
    if isinstance(groups := merged.get("groups"), list | tuple):  # they then inherit the flag
        given = {"group_size", "method", "observer"} & flags.keys()
        given |= {"scale_search"} if "method" in given else set()
        merged["groups"] = [
            {k: v for k, v in with_plain_keys(each).items() if k not in given}
            if isinstance(each, dict)
            else each
            for each in groups
        ]
    merged |= flags
    for name in ("ignore", "pruning_ignore"):
        if "ignore" in flags and name in settings:
            lists = (
                Precision.parse({"ignore": e}).ignore for e in (settings[name], flags["ignore"])
            )
            merged[name] = sum(lists, ())
    return merged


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
