"""Rounding a quantized checkpoint's activations as its scheme says, for evaluation."""

from functools import partial
from types import SimpleNamespace
from typing import Any

from compressed_tensors.quantization import QuantizationArgs, QuantizationStatus
from compressed_tensors.quantization.lifecycle.forward import forward_quantize
from compressed_tensors.utils.match import match_name
from torch import Tensor, nn

from workers.checkpoint.source import Checkpoint
from workers.errors import InputError
from workers.model.layout import Layout

_STATIC = ("input_scale", "input_zero_point", "input_global_scale")


def input_schemes(checkpoint: Checkpoint) -> list[tuple[list[str], QuantizationArgs | None]]:
    """Each group's targets and how it rounds its inputs. Refuses what cannot be imitated."""
    settings = checkpoint.quantization or {}
    groups = list((settings.get("config_groups") or {}).values())
    if settings.get("kv_cache_scheme") or any(each.get("output_activations") for each in groups):
        raise InputError(
            f"{checkpoint.folder} quantizes its key-value cache or its outputs, which evaluation "
            "cannot imitate, so its loss would be understated"
        )
    found = [(group.get("targets") or [], group.get("input_activations")) for group in groups]
    return [(targets, args and QuantizationArgs.model_validate(args)) for targets, args in found]


def round_inputs(model: nn.Module, layout: Layout) -> None:
    schemes, stored = input_schemes(layout.checkpoint), layout.checkpoint.stored
    for name, module in model.named_modules():
        key = layout.key_of(f"{name}.weight")
        if not isinstance(module, nn.Linear) or f"{key}_scale" not in stored:
            continue
        stem = str(key).removesuffix(".weight")
        named = [a for ts, a in schemes if any(match_name(n, t) for t in ts for n in (name, stem))]
        args = next(iter(named or [a for targets, a in schemes if "Linear" in targets]), None)
        if args is not None:
            static = {s: stored[f"{stem}.{s}"].read() for s in _STATIC if f"{stem}.{s}" in stored}
            module.register_forward_pre_hook(partial(_rounded, args, static))


def _rounded(
    args: QuantizationArgs, static: dict[str, Tensor], _: nn.Module, inputs: tuple[Any, ...]
) -> tuple[Any, ...]:
    x = inputs[0]
    state = SimpleNamespace(
        quantization_status=QuantizationStatus.FROZEN,
        **{name: value.to(x.device) for name, value in static.items()},
    )
    return forward_quantize(state, x, "input", args), *inputs[1:]
