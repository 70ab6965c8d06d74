"""A changed block in the checkpoint's form: its tensors' names, and its layers compressed."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import QuantizationScheme
from torch import Tensor, nn

from workers.errors import InputError, some
from workers.model.layout import Layout
from workers.model.local import LocalModel
from workers.runtime.tensors import TensorInfo
from workers.steps.finite import is_finite


@dataclass(frozen=True)
class Manifest:
    """How a block now differs from the source, by the checkpoint's names."""

    held: dict[str, TensorInfo] = field(default_factory=dict)  # changed or added
    deleted: frozenset[str] = frozenset()
    names: dict[str, list[str]] = field(default_factory=dict)  # the model's, behind each of `held`


def manifest_of(layout: Layout, state: dict[str, Tensor], touched: set[str]) -> Manifest:
    """Describe the `touched` tensors of a block. Refuses what no checkpoint could hold."""
    _refuse_broken_ties(layout, state, touched)
    held: dict[str, TensorInfo] = {}
    names: dict[str, list[str]] = {}
    deleted: set[str] = set()
    for name in sorted(touched):
        origin = layout.origins.get(name)
        group = layout.made_with(name)
        if not any(each in state for each in group):
            deleted.update(origin.keys if origin else ())
            continue
        for key, value in as_stored(layout, {n: state.get(n) for n in group}).items():
            held[key] = TensorInfo.of(value)
            names[key] = group
    return Manifest(held, frozenset(deleted - held.keys()), names)


def as_stored(layout: Layout, values: dict[str, Tensor | None]) -> dict[str, Tensor]:
    """Return the checkpoint's form of one tensor of the model, or of all that share an origin."""
    first = next(iter(values))
    origin = layout.origins.get(first)
    present = {name: value for name, value in values.items() if value is not None}
    if valueless := [name for name, value in present.items() if value.is_meta]:
        raise InputError(f"{some(valueless)} is on the meta device, so it has no value to keep")
    if origin is None or origin.converter is None:
        return {_stored_name(layout, first): present[first]}
    if any(n not in present or present[n].shape != layout.shapes[n] for n in values):
        raise InputError(
            f"{some(values)} is made from {some(origin.keys, 2)} as it loads, so it must keep "
            "its parts and its shape"
        )
    return layout.revert(origin, present)


def write_block(
    model: LocalModel,
    index: int,
    dtypes: dict[str, torch.dtype],
    format_name: str | None,
    read: Callable[[str], Tensor],
    add: Callable[[str, Tensor], object],
) -> dict[str, QuantizationScheme]:
    """`add` each tensor named in `dtypes`. Returns the schemes that modules were stored with."""
    left = dict(dtypes)
    schemes = {}

    def take(key: str) -> Tensor:
        return read(key).to(left.pop(key))

    for name, module in model.blocks[index].named_modules(prefix=model.names[index]):
        if (scheme := _scheme_to_store(name, module, format_name)) is None:
            continue
        stem = _stored_name(model.layout, f"{name}.weight").removesuffix(".weight")
        keys = [key for key in left if key.rpartition(".")[0] == stem]
        if f"{stem}.weight" not in keys:
            raise InputError(f"{name} is not stored as a matrix of its own, to be compressed")
        state = {key.rpartition(".")[2]: take(key) for key in keys}
        for suffix, tensor in _compress(stem, state, scheme).items():
            add(f"{stem}.{suffix}", tensor)
        schemes[name] = scheme
    for key in list(left):
        add(key, take(key))
    return schemes


def _stored_name(layout: Layout, name: str) -> str:
    """Return a tensor's name on disk. A new one's follows its nearest relative's."""
    if (key := layout.key_of(name)) is not None:
        return key
    parent = name
    while parent := parent.rpartition(".")[0]:
        for relative in (each for each in layout.origins if each.startswith(f"{parent}.")):
            key = layout.key_of(relative)
            ending = relative.removeprefix(parent)
            if key is not None and key.endswith(ending):
                return key.removesuffix(ending) + name.removeprefix(parent)
    return name


def _refuse_broken_ties(layout: Layout, state: dict[str, Tensor], touched: set[str]) -> None:
    for names in (names for names in layout.ties if touched.intersection(names)):
        if not all(n in state and state[n].equal(state[names[0]]) for n in names):
            raise InputError(
                f"{some(names)} are one weight, so it cannot be changed in one place alone"
            )


def _scheme_to_store(
    name: str, module: nn.Module, format_name: str | None
) -> QuantizationScheme | None:
    """Return the module's scheme with its format set, by default to the one that suits it."""
    scheme = getattr(module, "quantization_scheme", None)
    if scheme is None:
        return None
    if not isinstance(module, nn.Linear):
        raise InputError(
            f"{name} has a quantization scheme, but only Linear layers can be saved with one"
        )
    chosen = format_name or scheme.format or infer_module_format(nn.Linear, scheme)
    chosen = getattr(chosen, "value", chosen)
    known = BaseCompressor.registered_names()
    if chosen not in known:
        raise InputError(f"no format is called {chosen!r}; there are {', '.join(sorted(known))}")
    if not BaseCompressor.get_value_from_registry(chosen).can_compress(nn.Linear, scheme):
        raise InputError(f"the format {chosen} cannot hold the scheme of {name}")
    return scheme.model_copy(update={"format": chosen, "targets": ["Linear"]})


def _compress(stem: str, state: dict[str, Tensor], scheme: QuantizationScheme) -> dict[str, Tensor]:
    """Return one module's tensors, by suffix, in the scheme's format."""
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
