"""llm-compressor's modifier objects as the stages that it would write. It is never imported."""

import json
from collections.abc import Iterator
from typing import Any

from orchestrator.recipe.llm_compressor import EXECUTION_SETTINGS
from workers.errors import InputError


def stages_of(source: Any) -> dict[str, Any]:
    """Write each modifier as a stage of its own, so that two of one class both stay."""
    stages = {
        f"object_stage_{at}": {"object_modifiers": {type(each).__name__: _settings(each)}}
        for at, each in enumerate(_flattened(source))
    }
    if not stages:
        raise InputError("the recipe has no modifiers")
    return stages


def _flattened(source: Any) -> Iterator[Any]:
    if any(kind.__name__ == "Modifier" for kind in type(source).__mro__):
        yield source
    elif isinstance(listed := getattr(source, "modifiers", source), list | tuple):
        for each in listed:
            yield from _flattened(each)
    else:
        raise InputError(
            "a recipe is a file, a name, YAML text, a mapping or llm-compressor's modifiers, not "
            f"{type(source).__name__}"
        )


def _settings(modifier: Any) -> dict[str, Any]:
    given = modifier.model_fields_set
    settings = {
        name: value
        for name, value in modifier.model_dump().items()
        if not name.endswith("_")  # its state in a session
        if name in given or (value is not None and name not in EXECUTION_SETTINGS)
    }
    return json.loads(json.dumps(settings, default=str))  # enums and torch's types become text
