"""Where stock transformers would misread a right export, found before the run."""

import copy
from contextlib import suppress
from typing import Any

from transformers import PreTrainedModel

from orchestrator.survey import Survey
from orchestrator.targets import Targets
from workers.compress.grid import Grid
from workers.model.expert_layout import ExpertLayout
from workers.model.targets import BlockPlan


def transformers_problem(
    survey: Survey, targets: Targets, experts: list[ExpertLayout], grid: Grid, packed: bool
) -> str | None:
    if not all(layout.transformers_reads_pieces for layout in experts):
        return "it has no reader for this family's quantized experts, and would leave them random"
    if experts and not grid.symmetric:
        return "it cannot decode experts that have zero points"
    if grid.kind != "int":
        return None
    if dense := joined_on_loading(survey, targets):
        return f"it takes dense tensors such as {dense[0]} for missing, and leaves them random"
    # Blocks with the same projections are initialized alike.
    kinds = {tuple(p.name.removeprefix(b.name) for p in b.projections): b for b in targets.blocks}
    if packed and any(_initializes_weights(survey.model, block) for block in kinds.values()):
        return "this family's code fails on layers that are packed (--no-compress avoids that)"
    return None


def joined_on_loading(survey: Survey, targets: Targets) -> list[str]:
    """Weights that stay dense and pass through a converter, which then expects them quantized."""
    replaced = {key for block in targets.blocks for key in block.replaced}
    return [
        origin.keys[0]
        for origin in survey.layout.origins.values()
        if origin.converter is not None and origin.keys[0] not in replaced
        if all(pattern.endswith(".weight") for pattern in origin.converter.source_patterns)
    ]


def _initializes_weights(model: Any, block: BlockPlan) -> bool:
    """Loading runs the family's initializer on every module, and a packed one has no `weight`."""
    path = block.name.split(".")
    parents = (model.get_submodule(".".join(path[:depth])) for depth in range(len(path))[::-1])
    owner = next(each for each in parents if isinstance(each, PreTrainedModel))
    twin = copy.deepcopy(model.get_submodule(block.name)).to("meta")
    for projection in block.projections:
        del twin.get_submodule(projection.name.removeprefix(f"{block.name}.")).weight
    for module in twin.modules():
        with suppress(RuntimeError):  # an operation that needs values, which says nothing here
            try:
                owner._init_weights(module)
            except AttributeError:
                return True
    return False
