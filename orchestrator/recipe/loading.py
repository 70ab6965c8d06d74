"""Loading a recipe from a file, a name, text, a mapping or modifiers, with flags as overrides."""

import os
import re
from collections.abc import Mapping
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from orchestrator.recipe.files import (
    parse_recipe_text,
    read_recipe_file,
    with_plain_keys,
    within_limits,
)
from orchestrator.recipe.llm_compressor import from_stages, is_staged
from orchestrator.recipe.modifier_objects import stages_of
from orchestrator.recipe.schema import Precision, Recipe
from workers.errors import InputError

# A flag that changes one of these keys also drops the settings that went with the old value.
_GOES_WITH = {
    "scheme": ("weights", "input_activations", "format"),
    "method": ("scale_search",),
    "guided": ("guided_tile",),
    "smoothing": ("smoothing_strength", "smoothing_steps", "duo_scaling"),
}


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
