"""Packing for saving the modules that a user has given a compressed-tensors scheme and scales."""

from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import QuantizationScheme
from torch import Tensor, nn

from workers.errors import InputError
from workers.steps.finite import is_finite


def scheme_to_store(name: str, module: nn.Module, layout: str | None) -> QuantizationScheme | None:
    """The module's scheme with its format set: `layout`, or else the one that suits it."""
    scheme = getattr(module, "quantization_scheme", None)
    if scheme is None:
        return None
    if not isinstance(module, nn.Linear):
        raise InputError(
            f"{name} has a quantization scheme, but only Linear layers can be saved with one"
        )
    chosen = layout or scheme.format or infer_module_format(nn.Linear, scheme)
    chosen = getattr(chosen, "value", chosen)
    known = BaseCompressor.registered_names()
    if chosen not in known:
        raise InputError(f"no format is called {chosen!r}; there are {', '.join(sorted(known))}")
    if not BaseCompressor.get_value_from_registry(chosen).can_compress(nn.Linear, scheme):
        raise InputError(f"the format {chosen} cannot hold the scheme of {name}")
    return scheme.model_copy(update={"format": chosen, "targets": ["Linear"]})


def compress(stem: str, state: dict[str, Tensor], scheme: QuantizationScheme) -> dict[str, Tensor]:
    """One module's tensors, by suffix, in the scheme's format."""
    if scheme.weights is not None:
        scale = state.get("weight_scale")
        if scale is None or not is_finite(scale.float()) or not scale.float().all():
            raise InputError(
                f"{stem} has a quantization scheme, but its weight_scale is missing or holds a "
                "zero, NaN or infinity"
            )
        if not scheme.weights.symmetric and "weight_zero_point" not in state:
            raise InputError(f"{stem} has an asymmetric scheme, but no weight_zero_point")
    sides = {"weight": scheme.weights, "input": scheme.input_activations}
    unused = [f"{side}_zero_point" for side, args in sides.items() if args and args.symmetric]
    if scheme.format == "dense":  # transformers looks for zero points in this form, used or not
        return state
    stored = BaseCompressor.get_value_from_registry(scheme.format).compress(state, scheme)
    return {suffix: tensor for suffix, tensor in stored.items() if suffix not in unused}
