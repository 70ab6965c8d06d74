"""Predicting, before the run, whether stock transformers would misread a correct export."""

import copy
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from orchestrator.planning.model_info import ModelInfo
from orchestrator.planning.plan import Plan
from orchestrator.planning.targets import Targets
from workers.compress.grid import Grid
from workers.compress.packing import grid_of
from workers.model.targets import BlockPlan


def reading_problem(plan: Plan, targets: Targets) -> str | None:
    if plan.recipe.sparse_format is not None:
        return f"it has no reader for {plan.recipe.sparse_format}"
    for step in plan.steps:
        if problem := step.transformers_problem(bool(plan.schemes)):
            return problem
    if not plan.schemes:
        return None
    experts = [member for member in plan.members if member.experts is not None]
    if len({str(member.treatment.scheme) for member in experts}) > 1:
        return "it decodes all experts by one scheme, and these have several"
    # Dense tensors that pass through a converter are also read by the experts' scheme.
    quantized = [member for member in experts if member.treatment.scheme is not None]
    grid = quantized[0].treatment.solver.grid if quantized else grid_of(plan.schemes[0])
    assert grid is not None
    layouts = [member.experts for member in experts if member.experts is not None]
    if experts and not quantized and not _is_fp8(grid):
        return "it takes experts that are only pruned for missing, and leaves them random"
    if not all(layout.transformers_reads_pieces for layout in layouts):
        return "it has no reader for this family's quantized experts, and would leave them random"
    if experts and (problem := _experts_problem(grid)):
        return problem
    if not _is_fp8(grid) and (dense := joined_on_loading(plan.model_info, targets)):
        return f"it takes dense tensors such as {dense[0]} for missing, and leaves them random"
    grids = {m.name: m.treatment.solver.grid for m in plan.members}
    kinds = {}  # blocks with the same packed projections are initialized alike
    for block in targets.blocks:
        chosen = [p for p in block.projections if _is_packed(grids.get(p.name, grid))]
        leaves = tuple(p.name.removeprefix(block.name) for p in chosen)
        kinds[leaves] = replace(block, projections=tuple(chosen))
    if plan.storage == "packed" and any(
        _initializes_weights(plan.model_info.model, b) for key, b in kinds.items() if key
    ):
        return "this family's code fails on layers that are packed (--no-compress avoids that)"
    return None


def _experts_problem(grid: Grid) -> str | None:
    if not grid.symmetric:
        return "it cannot decode experts that have zero points"
    if grid.scale_format == "e4m3":
        return "it drops the global scale of NVFP4 experts, with no error"
    if _is_fp8(grid) and grid.scale_format == "e8m0":
        return "it takes the exponents of MXFP8 experts for their scales"
    if _is_fp8(grid) and grid.group_size:
        return "it cannot decode FP8 experts that have scales by block or group"
    return None if grid.packed else "it cannot decode integer experts that are not packed"


def _is_fp8(grid: Grid) -> bool:
    return grid.kind == "float" and grid.bits == 8


def _is_packed(grid: Grid | None) -> bool:
    return grid is not None and grid.packed and not _is_fp8(grid)


def joined_on_loading(model_info: ModelInfo, targets: Targets) -> list[str]:
    """Weights that stay dense and pass through a converter, which then expects them quantized."""
    replaced = {key for block in targets.blocks for key in block.replaced}
    return [
        origin.keys[0]
        for origin in model_info.layout.origins.values()
        if origin.converter is not None and origin.keys[0] not in replaced
        if all(pattern.endswith(".weight") for pattern in origin.converter.source_patterns)
    ]


def _initializes_weights(model: Any, block: BlockPlan) -> bool:
    """Loading runs the family's initializer on every module, and a packed one has no `weight`."""
    path = block.name.split(".")
    parents = (model.get_submodule(".".join(path[:depth])) for depth in range(len(path))[::-1])
    owner = next(each for each in parents if isinstance(each, PreTrainedModel))
    original = model.get_submodule(block.name)
    # A plain deepcopy would allocate each of the skeleton's weights at its full size.
    placeholders = {id(p): nn.Parameter(p.to("meta"), False) for p in original.parameters()}
    stripped = copy.deepcopy(original, placeholders).to("meta")
    for projection in block.projections:
        del stripped.get_submodule(projection.name.removeprefix(f"{block.name}.")).weight
    for module in stripped.modules():
        with suppress(RuntimeError):  # an operation that needs values, which says nothing here
            try:
                owner._init_weights(module)
            except AttributeError:
                return True
    return False
