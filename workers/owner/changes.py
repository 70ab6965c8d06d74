"""A block's changed tensors, under the names that a checkpoint would give them."""

from dataclasses import dataclass, field

from torch import Tensor

from workers.errors import InputError, some
from workers.model.layout import Layout
from workers.runtime.tensor_info import TensorInfo


@dataclass(frozen=True)
class Manifest:
    """How a block now differs from the source, by the checkpoint's names."""

    held: dict[str, TensorInfo] = field(default_factory=dict)  # changed or added
    deleted: frozenset[str] = frozenset()
    names: dict[str, list[str]] = field(default_factory=dict)  # the model's, behind each of `held`


def manifest_of(layout: Layout, state: dict[str, Tensor], touched: set[str]) -> Manifest:
    """Refuses a change that no checkpoint of this model could hold."""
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
    """The checkpoint's form of one tensor of the model, or of all that share an origin."""
    first = next(iter(values))
    origin = layout.origins.get(first)
    present = {name: value for name, value in values.items() if value is not None}
    if valueless := [name for name, value in present.items() if value.is_meta]:
        raise InputError(f"{some(valueless)} is on the meta device, so it has no value to keep")
    if origin is None or origin.converter is None:
        return {stored_name(layout, first): present[first]}
    if any(n not in present or present[n].shape != layout.shapes[n] for n in values):
        raise InputError(
            f"{some(values)} is made from {some(origin.keys, 2)} as it loads, so it must keep "
            "its parts and its shape"
        )
    return layout.revert(origin, present)


def stored_name(layout: Layout, name: str) -> str:
    """A new tensor is named after its nearest relative, as modules may be renamed on loading."""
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
