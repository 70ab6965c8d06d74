"""Rounding a quantized checkpoint's activations as its scheme says, for evaluation."""

from functools import partial
from types import SimpleNamespace
from typing import Any

from compressed_tensors.quantization import QuantizationArgs, QuantizationStatus
from compressed_tensors.quantization.lifecycle.forward import forward_quantize
from torch import Tensor, nn

from workers.errors import InputError
from workers.model.caches import attention_stems, through_cache
from workers.model.layout import Layout
from workers.model.pieces import stored_stems
from workers.storage.checkpoint import Checkpoint
from workers.storage.decode import TargetIndex


def input_schemes(checkpoint: Checkpoint) -> list[tuple[list[str], QuantizationArgs | None]]:
    """Each group's targets and how it rounds its inputs. Refuses what cannot be imitated."""
    settings = checkpoint.quantization or {}
    groups = list((settings.get("config_groups") or {}).values())
    scaled = any(key.endswith(".k_scale") for key in checkpoint.stored)
    unscaled_cache = settings.get("kv_cache_scheme") and not scaled
    if unscaled_cache or any(each.get("output_activations") for each in groups):
        raise InputError(
            f"{checkpoint.folder} quantizes its outputs, or its key-value cache without stored "
            "scales, which evaluation cannot imitate, so its loss would be understated"
        )
    found = [(group.get("targets") or [], group.get("input_activations")) for group in groups]
    return [(targets, args and QuantizationArgs.model_validate(args)) for targets, args in found]


def round_inputs(model: nn.Module, layout: Layout, caches: bool = True) -> None:
    """With `caches`, keys and values are rounded too, and the model cannot generate."""
    schemes = TargetIndex(input_schemes(layout.checkpoint))
    stored = layout.checkpoint.stored

    def static(stem: str, *bases: str) -> dict[str, Tensor]:
        names = [f"{b}_{part}" for b in bases for part in ("scale", "zero_point", "global_scale")]
        return {n: stored[f"{stem}.{n}"].read() for n in names if f"{stem}.{n}" in stored}

    for name, module in model.named_modules():
        stem = next(iter(stored_stems(layout, name)), name)  # joined matrices share their input
        if not isinstance(module, nn.Linear) or f"{stem}.weight_scale" not in stored:
            continue
        if (args := schemes.find(name, stem)) is not None:
            module.register_forward_pre_hook(partial(_on_input, args, static(stem, "input")))
    if caches and (cache := (layout.checkpoint.quantization or {}).get("kv_cache_scheme")):
        args = QuantizationArgs.model_validate(cache)
        for name, stem in attention_stems(model, "", layout).items():
            if scales := static(stem, "k", "v"):
                through_cache(model.get_submodule(name), partial(_rounded, args, scales))


def _on_input(
    args: QuantizationArgs, static: dict[str, Tensor], _: nn.Module, inputs: tuple[Any, ...]
) -> tuple[Any, ...]:
    return _rounded(args, static, "input", inputs[0]), *inputs[1:]


def _rounded(args: QuantizationArgs, static: dict[str, Tensor], base: str, x: Tensor) -> Tensor:
    values = {name: value.to(x.device) for name, value in static.items()}
    values |= {n: v.to(x.dtype) for n, v in values.items() if n == f"{base}_scale"}
    state = SimpleNamespace(quantization_status=QuantizationStatus.FROZEN, **values)
    return forward_quantize(state, x, base, args).to(x.dtype)
