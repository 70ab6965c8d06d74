"""Finding any module's stacks: the containers of repeated blocks, such as decoder layers."""

from collections import Counter

from torch import nn

CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


def find_stacks(model: nn.Module, prefix: str = "") -> dict[str, list[str]]:
    """The outermost stacks, each with the names of its blocks."""
    members = {name: child for name, child in model.named_children() if _has_weights(child)}
    if isinstance(model, CONTAINERS) and _is_stack(model, list(members.values())):
        return {prefix.removesuffix("."): [prefix + name for name in members]}
    stacks: dict[str, list[str]] = {}
    for name, child in members.items():
        stacks |= find_stacks(child, f"{prefix}{name}.")
    return stacks


def block_names(model: nn.Module) -> list[str]:
    return [name for names in find_stacks(model).values() for name in names]


def _is_stack(container: nn.Module, members: list[nn.Module]) -> bool:
    # A list or dictionary cannot be called, so it cannot be a block; its members may be stacks.
    if not members or any(isinstance(each, nn.ModuleList | nn.ModuleDict) for each in members):
        return False
    if isinstance(container, nn.ModuleList):  # hybrids mix classes in one list
        return True
    repeats = Counter(type(member) for member in members).most_common(1)[0][1]
    return repeats > 1 and 2 * repeats > len(members)


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
