"""What vLLM 0.35 loads, and on which GPUs. `scripts/vllm_check` tests these rules against vLLM."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from compressed_tensors.quantization import QuantizationScheme

from orchestrator.base.gpus import GPUS
from orchestrator.plan.plan import Plan
from orchestrator.plan.schemes import reads_packed, reads_unpacked
from orchestrator.plan.targets import fused_layers
from orchestrator.recipe import Recipe
from workers.compress.grids import grid_of
from workers.compress.problem import SolverSettings
from workers.formats.encodings import can_interleave

# By `model_type`, the modules in or below which it has matrices that it never quantizes.
_NEVER_QUANTIZED = {
    "deepseek_v32": ("indexer",),
    "glm_moe_dsa": ("indexer",),
    "deepseek_v4": ("compressor", "o_a_proj"),
}
_ALL = tuple(GPUS)
_HOPPER = tuple(name for name, gpu in GPUS.items() if gpu.capability == 90)
_NOT_HOPPER = tuple(name for name in GPUS if name not in _HOPPER)
_BEFORE_HOPPER = tuple(name for name, gpu in GPUS.items() if gpu.capability < 90)
_AMPERE = tuple(name for name, gpu in GPUS.items() if gpu.capability < 89)
_MARLIN_GROUP_SIZES = (None, 32, 64, 128)
_SPARSE_ATTENTION = ("deepseek_v32", "glm_moe_dsa")


@dataclass(frozen=True, kw_only=True)
class ExportTraits:
    """What decides whether vLLM loads an export rightly."""

    model: Any  # with no weights
    schemes: list[QuantizationScheme]  # the config's groups
    sparse_format: str | None
    projections: dict[str, QuantizationScheme]  # the blocks' quantized ones, by name
    experts: dict[str, QuantizationScheme | None]  # by module; None: they are only pruned
    is_packed: bool
    dtype: str  # of the dense weights
    head: QuantizationScheme | None
    cache_strategy: str | None  # None: the cache is not quantized
    interleaves_experts: bool  # wherever their scheme allows it


def planned_export(plan: Plan) -> ExportTraits:
    """Describe the export that a plan will give, so that a run can name its faults at the start."""
    in_blocks = plan.targets[:-1] if plan.head else plan.targets
    return ExportTraits(
        model=plan.model_info.model,
        dtype=str(plan.model_info.checkpoint.dtype).removeprefix("torch."),
        head=plan.head and plan.targets[-1].scheme,
        cache_strategy={"fp8": "tensor", "fp8_head": "attn_head"}.get(plan.recipe.kv_cache or ""),
        interleaves_experts=True,
        schemes=plan.schemes,
        sparse_format=plan.recipe.sparse_format,
        projections={t.name: t.scheme for t in in_blocks if t.scheme and t.experts is None},
        experts={t.name: t.scheme for t in plan.targets if t.experts is not None},
        is_packed=plan.storage == "packed",
    )


def vllm_problem(export: ExportTraits, gpu: str | None = None) -> str | None:
    """Say why vLLM cannot load an export on `gpu`, or on some GPU if none is named."""
    faults = (each for each in dict.fromkeys(_faults(export)) if gpu in (None, *each.gpus))
    return ". Also, ".join(map(str, faults)) or None


def unserved_gpus(export: ExportTraits) -> frozenset[str]:
    """Return the GPUs on which vLLM cannot load an export."""
    return frozenset(gpu for fault in _faults(export) for gpu in fault.gpus)


def kernel_notices(settings: SolverSettings) -> list[str]:
    """Warn of settings that vLLM runs only with slower or newer kernels, or may misread."""
    if (grid := settings.grid) is None:
        return []
    found = []
    if grid.kind == "int" and grid.group_size not in _MARLIN_GROUP_SIZES:
        found.append(
            f"vLLM's Marlin kernels take groups of 32, 64 or 128, not {grid.group_size}, which "
            "need its Humming kernels, as in 0.35"
        )
    if grid.tile_rows not in (None, 1) and (grid.tile_rows, grid.group_size) != (128, 128):
        found.append("vLLM's fastest FP8 kernels take blocks of 128 by 128")
    if grid.kind == "int" and grid.bits not in (4, 8):
        found.append("only vLLM's Humming kernels, as in 0.35, take other than 4 or 8 bits")
    if settings.negative_scales:
        found.append("vLLM is reported to misread negative scales when activations are int8")
    return found


def with_dense_layers(model: Any, recipe: Recipe) -> tuple[Recipe, list[str]]:
    """Ignore the layers that vLLM never quantizes, unless a group names them. Also list them."""
    targets = " ".join(target for group in recipe.groups or () for target in group.targets)
    parts = [part for part in _never_quantized(model) if part not in targets]
    if not parts or not any(group.quantizes for group in recipe.precisions):
        return recipe, []
    return recipe.model_copy(update={"ignore": (*recipe.ignore, f"re:{_pattern(parts)}")}), parts


def head_pattern(model: Any) -> str | None:
    """Return a target for a multimodal model's head, which vLLM puts under a prefix."""
    return None if model.config.get_text_config() is model.config else "re:.*lm_head$"


def marlin_takes_experts(scheme: QuantizationScheme, hidden: int) -> bool:
    """Say whether vLLM's Marlin kernel runs experts of this scheme and `hidden` size."""
    grid = grid_of(scheme)
    has_type = grid.bits == 4 or (grid.bits == 8 and grid.symmetric)
    return has_type and grid.group_size in _MARLIN_GROUP_SIZES and hidden % 128 == 0


def _never_quantized(model: Any) -> list[str]:
    """List the kinds of module in this model whose matrices vLLM never quantizes."""
    parts = _NEVER_QUANTIZED.get(model.config.get_text_config().model_type, ())
    return [p for p in parts if any(name.endswith(f".{p}") for name, _ in model.named_modules())]


def _pattern(parts: list[str]) -> str:
    return rf".*[.]({'|'.join(parts)})([.]|$)"


@dataclass(frozen=True)
class _Fault:
    """One reason why vLLM cannot load an export on some GPUs."""

    why: str
    instead: str  # the nearest thing that works
    gpus: tuple[str, ...] = _ALL

    def __str__(self) -> str:
        where = "" if self.gpus == _ALL else f"on {', '.join(self.gpus).upper()}, "
        return f"{where}{self.why}; {self.instead}"


def _faults(export: ExportTraits) -> Iterator[_Fault]:
    config = export.model.config.get_text_config()
    if config.model_type in _SPARSE_ATTENTION:
        why = "it has no kernel for this family's sparse attention"
        yield _Fault(why, "any scheme needs an H100 or later", _BEFORE_HOPPER)
    yield from _cache_faults(export, config)
    if export.sparse_format is not None:
        yield _Fault(f"it has no reader for {export.sparse_format}", "drop --sparse-format")
        return
    if not export.schemes:
        return
    if not export.is_packed:
        yield _Fault("it has no scheme for unpacked weights", "drop --no-compress")
        return
    for scheme in _distinct(export.experts.values()):
        if config.model_type == "gpt_oss":
            yield from _gpt_oss_faults(scheme, export)
        yield from _experts_faults(scheme, config, export)
    for scheme in _distinct([*export.projections.values(), export.head]):
        yield from _linear_faults(scheme, export)
    yield from _layer_faults(export)
    if export.head is not None:
        yield from _head_faults(export)


def _distinct(schemes: Iterable[QuantizationScheme | None]) -> list[QuantizationScheme]:
    return list({id(scheme): scheme for scheme in schemes if scheme}.values())


def _cache_faults(export: ExportTraits, config: Any) -> Iterator[_Fault]:
    if export.cache_strategy == "attn_head":
        why = "it has no attention kernel for cache scales by head"
        yield _Fault(why, "use --kv-cache fp8", _BEFORE_HOPPER)
    if export.cache_strategy and config.model_type == "gpt_oss":
        why = "its attention kernel for gpt-oss takes no FP8 cache"
        yield _Fault(why, "drop --kv-cache", _AMPERE)
    # Its loader renames the scales to `self_attn.attn.*`, whatever they are called in the file.
    is_latent = getattr(config, "kv_lora_rank", None) and config.model_type != "minicpm3"
    if export.cache_strategy and is_latent and config.model_type not in _SPARSE_ATTENTION:
        why = "version 0.35 drops the cache scales of latent attention, and takes them for 1"
        yield _Fault(why, "drop --kv-cache, or serve with 0.32")


def _linear_faults(scheme: QuantizationScheme, export: ExportTraits) -> Iterator[_Fault]:
    grid = grid_of(scheme)
    inputs = scheme.input_activations
    if grid.kind == "float":
        yield from _float_faults(scheme)
    elif inputs is None:
        if not grid.packed or grid.tile_rows != 1:
            why = "it takes integer weights only packed, with scales by row or group"
            yield _Fault(why, f"use W{grid.bits}A16 as it is")
    elif inputs.type == "float":
        yield from _w4afp8_faults(scheme, export)
    elif not (reads_packed(scheme) if grid.packed else reads_unpacked(scheme)):
        why = f"it has no kernel for W{grid.bits}A{inputs.num_bits} in this form"
        yield _Fault(why, f"use W{grid.bits}A8 or W8A8, with no format and no input_activations")


def _float_faults(scheme: QuantizationScheme) -> Iterator[_Fault]:
    grid = grid_of(scheme)
    inputs = scheme.input_activations
    if grid.scale_format == "float" and scheme.weights.strategy == "group":
        yield _Fault("it has no kernel for FP8 weights in groups", "use FP8_BLOCK or MXFP8")
    if grid.scale_format == "e4m3" and inputs is not None and inputs.strategy != "tensor_group":
        yield _Fault("NVFP4 weights take only NVFP4 inputs", "use NVFP4 or NVFP4A16")


def _w4afp8_faults(scheme: QuantizationScheme, export: ExportTraits) -> Iterator[_Fault]:
    grid = grid_of(scheme)
    inputs = scheme.input_activations
    by_token = inputs.dynamic is True and inputs.strategy == "token" and inputs.num_bits == 8
    is_w4 = grid.packed and grid.symmetric and grid.bits == 4 and grid.group_size == 128
    if not (by_token and is_w4):
        why = "FP8 inputs need symmetric 4-bit weights, packed, in groups of 128"
        yield _Fault(why, "use --recipe w4afp8 on an H100 or H200, and else W4A16")
    elif export.dtype == "float16":  # float32 is served as bfloat16
        yield _Fault("its W4AFP8 kernel is only for bfloat16 models", "use W4A16")
    else:
        yield _Fault("it has no W4AFP8 kernel", "use W4A16", _NOT_HOPPER)


def _experts_faults(
    scheme: QuantizationScheme, config: Any, export: ExportTraits
) -> Iterator[_Fault]:
    grid = grid_of(scheme)
    inputs = scheme.input_activations
    weights = scheme.weights
    if grid.kind == "float":
        yield from _float_faults(scheme)
        pair = (weights.strategy, inputs and inputs.strategy)
        served = [("tensor", "tensor"), ("channel", "token"), ("block", "group")]
        if grid.scale_format == "float" and pair not in served:
            why = "it has no kernel for FP8 experts with such inputs"
            yield _Fault(why, "use FP8, FP8_DYNAMIC or FP8_BLOCK as they are")
    elif inputs is None:
        yield from _linear_faults(scheme, export)
        yield from _weight_only_experts_faults(scheme, config.hidden_size)
    elif inputs.type == "float":
        yield from _w4afp8_faults(scheme, export)
        shapes = (export.model.get_parameter(f"{name}.down_proj").shape for name in export.experts)
        if any(width % 256 for shape in shapes for width in shape[1:]):
            yield _Fault("W4AFP8 experts need widths that 256 divides", "use W4A16")
    elif not (
        (grid.bits, weights.strategy, inputs.strategy) == (8, "channel", "token")
        and not grid.packed
        and reads_unpacked(scheme)
    ):
        why = "it has no GPU kernel for experts with integer inputs but that of plain W8A8"
        yield _Fault(why, "use W8A8" if grid.bits == 8 else f"use W{grid.bits}A16 for the experts")


def _weight_only_experts_faults(scheme: QuantizationScheme, hidden: int) -> Iterator[_Fault]:
    grid = grid_of(scheme)
    if grid.bits == 8 and not grid.symmetric:
        yield _Fault("it has no kernel for 8-bit experts with zero points", "use W8A16")
    elif grid.group_size is None:
        # Only Marlin takes them, and Hopper prefers Humming wherever that has the type.
        gpus = _HOPPER if grid.symmetric else ()
        gpus = gpus if marlin_takes_experts(scheme, hidden) else _ALL
        if gpus:
            why = "its kernel for these experts takes no scale per row"
            yield _Fault(why, f"use --group-size {64 if hidden % 128 else 128}", gpus)


def _gpt_oss_faults(scheme: QuantizationScheme, export: ExportTraits) -> Iterator[_Fault]:
    if not can_interleave(grid_of(scheme), scheme.input_activations is not None):
        why = "it takes gpt-oss's experts only as symmetric integers with 16-bit inputs"
        yield _Fault(why, f"use W{scheme.weights.num_bits}A16 with --group-size 64")
    elif not export.interleaves_experts:
        why = "it skips gpt-oss's experts as they are named here, and computes garbage"
        yield _Fault(why, "quantize the model again")


def _layer_faults(export: ExportTraits) -> Iterator[_Fault]:
    linear = export.projections
    family = export.model.config.get_text_config().model_type
    parts = _never_quantized(export.model)
    pattern = _pattern(parts)
    if parts and (name := next((n for n in linear if re.match(pattern, n)), None)):
        yield _Fault(f"it never quantizes layers such as {name}", f"--ignore 're:{pattern}'")
    ragged: dict[tuple[str, ...], _Fault] = {}  # one fault for each kind of layer
    for (parent, leaves), names in fused_layers(linear).items():
        ordered = [name for leaf in leaves if (name := f"{parent}.{leaf}") in names]
        rows = [export.model.get_submodule(name).out_features for name in ordered]
        scheme = linear[ordered[0]]
        ignore = f"--ignore 're:.*[.]({'|'.join(leaves)})$'"
        block = scheme.weights.block_structure
        if block and any(each % block[0] for each in rows[:-1]):  # the last may end in a part
            why = f"it fuses {', '.join(leaves)}, whose rows in {parent} are not whole blocks"
            ragged.setdefault(leaves, _Fault(why, f"use FP8_DYNAMIC, or {ignore}"))
        if block and "q_proj" in leaves and family == "llama4_text":
            why = "it reorders the rows of Llama 4's q_proj and k_proj, which fails for blocks"
            ragged.setdefault(leaves, _Fault(why, f"use FP8_DYNAMIC, or {ignore}"))
        inputs = scheme.input_activations
        if inputs and (scheme.weights.type, inputs.type) == ("int", "float") and sum(rows) % 128:
            why = f"128 does not divide the {sum(rows)} rows of {ordered[0]}'s W4AFP8 layer"
            ragged.setdefault(leaves, _Fault(why, f"use W4A16, or {ignore}", _HOPPER))
    yield from ragged.values()


def _head_faults(export: ExportTraits) -> Iterator[_Fault]:
    pattern = head_pattern(export.model)
    if export.model.config.model_type == "gpt_oss":
        yield _Fault(
            "it never quantizes gpt-oss's head", "leave lm_head out of the recipe's groups"
        )
    elif pattern and not any(pattern in scheme.targets for scheme in export.schemes):
        why = "no target covers the head under vLLM's name for it, language_model.lm_head"
        yield _Fault(
            why, f"quantize again, or add {pattern} to that group's targets in config.json"
        )
