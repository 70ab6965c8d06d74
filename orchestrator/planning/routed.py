"""The pattern that stands for a mixture's routed experts, whatever its family calls them."""

import re
from typing import Any

from orchestrator.planning.model_info import ModelInfo
from orchestrator.recipe import Recipe
from workers.model.experts import find_experts

_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k")
ROUTED_EXPERTS = "RoutedExperts"


def routed_class(name: str) -> set[str]:
    """Return `{ROUTED_EXPERTS}` for a layer inside an expert that is a module of its own."""
    return {ROUTED_EXPERTS} if re.search(r"\.(local_)?experts\.\w*\d\.", name) else set()


def dense_model_notices(recipe: Recipe, model_info: ModelInfo) -> list[str]:
    groups = [group for group in recipe.groups or () if ROUTED_EXPERTS in group.targets]
    model = model_info.model
    if not groups or find_experts(model, "") or any(map(routed_class, model_info.layout.shapes)):
        return []
    return [
        f"the recipe gives routed experts {groups[0].label}, but this model has none; its other "
        f"layers get {recipe.label}. For {groups[0].label} in those, use --scheme and no --recipe"
    ]


def top_k_of(config: Any) -> int | None:
    """How many experts each token goes to."""
    counts = (getattr(config, name, None) for name in _TOP_K)
    return next((count for count in counts if isinstance(count, int)), None)
