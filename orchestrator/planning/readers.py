"""What the readers will make of a plan's export, so that a run can say so at its start."""

from collections.abc import Collection

from orchestrator.planning.export_config import config_entries
from orchestrator.planning.export_traits import ExportTraits
from orchestrator.planning.plan import Plan
from orchestrator.planning.transformers_load import stored_parts
from workers.model.layout import Layout
from workers.runtime.tensor_info import TensorInfo
from workers.storage.checkpoint import TRANSFORMERS_WEIGHTS


def planned_export(plan: Plan) -> ExportTraits:
    schemes = {target.name: target.scheme for target in plan.targets}
    return ExportTraits(
        model=plan.model_info.model,
        dtype=str(plan.model_info.checkpoint.dtype).removeprefix("torch."),
        head=plan.head and schemes[plan.head.name],
        cache_strategy={"fp8": "tensor", "fp8_head": "attn_head"}.get(plan.recipe.kv_cache or ""),
        interleaves_experts=True,
        schemes=plan.schemes,
        sparse_format=plan.recipe.sparse_format,
        projections={
            block.name: {p.name: schemes[p.name] for p in block.projections if schemes[p.name]}
            for block in plan.blocks
        },
        experts={t.name: t.scheme for t in plan.targets if t.experts is not None},
        is_packed=plan.storage == "packed",
    )


def planned_refusal(plan: Plan) -> str | None:
    """The error that transformers will give for the export, or None if it will load it."""
    entries = config_entries(
        plan.model_info,
        _planned_tensors(plan),
        plan.schemes,
        {target.name for target in plan.quantized},
        {key: value for step in plan.steps for key, value in step.config.items()},
        {"format": plan.recipe.sparse_format} if plan.recipe.sparse_format else None,
    )
    return entries.get(TRANSFORMERS_WEIGHTS)


def _planned_tensors(plan: Plan) -> dict[str, TensorInfo]:
    replaced = {key for block in plan.blocks for key in block.replaced}
    if plan.head is not None:
        replaced.add(f"{plan.head.stem}.weight")
    source = plan.model_info.checkpoint.tensors
    tensors: dict[str, TensorInfo] = {key: source[key] for key in source if key not in replaced}
    forms: dict[tuple[int, tuple[int, int]], dict[str, TensorInfo]] = {}
    for target in plan.targets:
        scheme = target.scheme if plan.schemes else None
        if scheme is not None and plan.storage != "packed":
            stored_as = scheme.model_copy(update={"format": "dense"})
        else:
            stored_as = scheme
        for stem, shape in target.matrices.items():
            if (form := (id(scheme), shape)) not in forms:
                forms[form] = {"weight": TensorInfo(shape, target.dtype)}
                if stored_as is not None:
                    forms[form] = stored_parts(stored_as, shape, target.dtype)
            tensors.update((f"{stem}.{suffix}", part) for suffix, part in forms[form].items())
    for step in plan.steps:
        tensors |= step.added_tensors
    return tensors


def joined_on_loading(layout: Layout, compressed: Collection[str]) -> list[str]:
    """Weights that stay dense and pass through a converter, which then expects them quantized."""
    return [
        origin.keys[0]
        for origin in layout.origins.values()
        if origin.converter is not None and origin.keys[0] not in compressed
        if all(pattern.endswith(".weight") for pattern in origin.converter.source_patterns)
    ]
