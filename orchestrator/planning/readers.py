"""The known faults of readers: correct exports that one of them would misread.

A plan and an export's folder are both described as an `Export`, so a run warns at its start of what
`verify` warns of later. A reader's faults are one function, listed in `READERS`.
"""

import copy
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from orchestrator.planning.export_traits import Export
from orchestrator.planning.plan import Plan
from orchestrator.planning.targets import Targets
from orchestrator.planning.vllm_faults import vllm_problem
from workers.compress.grid import Grid
from workers.compress.packing import grid_of
from workers.model.caches import heads_differ_by_layer
from workers.model.experts import find_experts
from workers.model.layout import Layout
from workers.model.pieces import stored_stems


def planned_export(plan: Plan, targets: Targets) -> Export:
    schemes = {member.name: member.treatment.scheme for member in plan.members}
    problems = (step.transformers_problem(bool(plan.schemes)) for step in plan.steps)
    return Export(
        model=plan.model_info.model,
        layout=plan.model_info.layout,
        dtype=str(plan.model_info.checkpoint.dtype).removeprefix("torch."),
        head=plan.head and schemes[plan.head.name],
        cache_strategy={"fp8": "tensor", "fp8_head": "attn_head"}.get(plan.recipe.kv_cache or ""),
        interleaves_experts=True,
        schemes=plan.schemes,
        sparse_format=plan.recipe.sparse_format,
        step_problems=list(filter(None, problems)),
        projections={
            block.name: {p.name: schemes[p.name] for p in block.projections if schemes[p.name]}
            for block in targets.blocks
        },
        experts={m.name: m.treatment.scheme for m in plan.members if m.experts is not None},
        compressed={key for block in targets.blocks for key in block.replaced},
        is_packed=plan.storage == "packed",
    )


def transformers_problem(export: Export) -> str | None:
    if export.sparse_format is not None:
        return f"it has no reader for {export.sparse_format}"
    if export.step_problems:
        return export.step_problems[0]
    if export.cache_strategy and heads_differ_by_layer(export.model):
        return "it fails on a quantized cache where the heads differ between layers"
    if not export.schemes:
        return None
    experts = export.experts
    if len(set(map(str, experts.values()))) > 1:
        return "it decodes all experts by one scheme, and these have several"
    # Dense tensors that pass through a converter are also read by the experts' scheme.
    quantized = list(filter(None, experts.values()))
    grid = grid_of((quantized or export.schemes)[0])
    if experts and not quantized and not _is_fp8(grid):
        return "it takes experts that are only pruned for missing, and leaves them random"
    if any(export.layout.expert_leaves(f"{name}.down_proj") is None for name in experts):
        return "it has no reader for this family's quantized experts, and would leave them random"
    if experts and (problem := _experts_problem(grid)):
        return problem
    if not _is_fp8(grid) and (dense := joined_on_loading(export.layout, export.compressed)):
        return f"it takes dense tensors such as {dense[0]} for missing, and leaves them random"
    if problem := _joined_problem(export, grid) or _identities_problem(export.model):
        return problem
    for schemes in export.projections.values() if export.is_packed else ():
        for name, scheme in schemes.items():
            if _has_one_row_of_zero_points(export.model.get_submodule(name), grid_of(scheme)):
                return f"it fails to unpack the zero points of so few rows as {name} has"
    kinds = {}  # blocks with the same packed projections are initialized alike
    for block, schemes in export.projections.items():
        packed = (name for name, scheme in schemes.items() if _is_packed(grid_of(scheme)))
        kinds[tuple(name.removeprefix(f"{block}.") for name in packed)] = block
    if export.is_packed and any(
        _initializes_weights(export.model, block, leaves)
        for leaves, block in kinds.items()
        if leaves
    ):
        return "this family's code fails on layers that are packed (--no-compress avoids that)"
    return None


MISREAD = "cannot load this export"
READERS: dict[str, Callable[[Export], str | None]] = {
    "transformers": transformers_problem,
    "vLLM": vllm_problem,
}


def reader_warnings(export: Export) -> list[str]:
    problems = {reader: problem_of(export) for reader, problem_of in READERS.items()}
    return [f"{reader} {MISREAD}: {why}" for reader, why in problems.items() if why]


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


def _joined_problem(export: Export, usual: Grid) -> str | None:
    """It joins only the codes and scales by row, and looks for those of the `usual` grid."""
    for schemes in export.projections.values():
        for name, scheme in schemes.items():
            if len(stored_stems(export.layout, name)) < 2:
                continue
            grid = grid_of(scheme)
            inputs = scheme.input_activations
            is_static = inputs is not None and inputs.dynamic is not True
            is_unlike = _is_fp8(grid) != _is_fp8(usual)
            if is_static or is_unlike or grid.spans_rows or _experts_problem(grid):
                return f"it cannot join the matrices of {name} in this scheme"
    return None


def _identities_problem(model: Any) -> str | None:
    for spec in find_experts(model, ""):
        if spec.identities and len(model.get_parameter(f"{spec.name}.{spec.up}")) == spec.count:
            return "it wants weights for the identity experts, which the source lacks too"
    return None


def _has_one_row_of_zero_points(layer: Any, grid: Grid) -> bool:
    is_grouped = (grid.group_size or layer.in_features) < layer.in_features
    is_packed = grid.packed and not grid.symmetric
    return is_packed and is_grouped and layer.out_features * grid.bits <= 32


def _is_fp8(grid: Grid) -> bool:
    return grid.kind == "float" and grid.bits == 8


def _is_packed(grid: Grid) -> bool:
    return grid.packed and not _is_fp8(grid)


def joined_on_loading(layout: Layout, compressed: Collection[str]) -> list[str]:
    """Weights that stay dense and pass through a converter, which then expects them quantized."""
    return [
        origin.keys[0]
        for origin in layout.origins.values()
        if origin.converter is not None and origin.keys[0] not in compressed
        if all(pattern.endswith(".weight") for pattern in origin.converter.source_patterns)
    ]


def _initializes_weights(model: Any, block: str, packed: tuple[str, ...]) -> bool:
    """Loading runs the family's initializer on every module, and a packed one has no `weight`."""
    path = block.split(".")
    parents = (model.get_submodule(".".join(path[:depth])) for depth in range(len(path))[::-1])
    owner = next(each for each in parents if isinstance(each, PreTrainedModel))
    original = model.get_submodule(block)
    # A plain deepcopy would allocate each of the skeleton's weights at its full size.
    placeholders = {id(p): nn.Parameter(p.to("meta"), False) for p in original.parameters()}
    stripped = copy.deepcopy(original, placeholders).to("meta")
    for name in packed:
        del stripped.get_submodule(name).weight
    for module in stripped.modules():
        with suppress(RuntimeError):  # an operation that needs values, which says nothing here
            try:
                owner._init_weights(module)
            except AttributeError:
                return True
    return False
