"""Layers that vLLM builds in a way of its own, which an export has to follow."""

from typing import Any

from orchestrator.recipe import Recipe

# By `model_type`, the modules in or below which it has matrices that it never quantizes.
_DENSE = {
    "deepseek_v32": ("indexer",),
    "glm_moe_dsa": ("indexer",),
    "deepseek_v4": ("compressor", "o_a_proj"),
}


def never_quantized(model: Any) -> str | None:
    """Return a regular expression for the layers that vLLM never quantizes, if there are any."""
    parts = _present(model)
    return _pattern(parts) if parts else None


def with_dense_layers(model: Any, recipe: Recipe) -> tuple[Recipe, list[str]]:
    """Ignore the layers that vLLM never quantizes, unless a group names them. Also list them."""
    targets = " ".join(target for group in recipe.groups or () for target in group.targets)
    parts = [part for part in _present(model) if part not in targets]
    if not parts or not any(group.quantizes for group in recipe.precisions):
        return recipe, []
    return recipe.model_copy(update={"ignore": (*recipe.ignore, f"re:{_pattern(parts)}")}), parts


def head_pattern(model: Any) -> str | None:
    """Return a target for a multimodal model's head, which vLLM puts under a prefix."""
    return None if model.config.get_text_config() is model.config else "re:.*lm_head$"


def _present(model: Any) -> list[str]:
    parts = _DENSE.get(model.config.get_text_config().model_type, ())
    return [p for p in parts if any(name.endswith(f".{p}") for name, _ in model.named_modules())]


def _pattern(parts: list[str]) -> str:
    return rf".*[.]({'|'.join(parts)})([.]|$)"
