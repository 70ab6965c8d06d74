"""Dispatching whole models, and undoing it."""

from collections.abc import Iterable, Mapping
from itertools import pairwise, product
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate.hooks import remove_hook_from_module
from torch import Tensor, nn

from workers.errors import InputError, size, some
from workers.offload.dispatch import Dispatch
from workers.offload.foreign import foreign_hook, stored_value
from workers.offload.hooks import OffloadHook, hook_of
from workers.offload.placement import Unit, choose_resident, transit_bytes
from workers.offload.stacks import block_names
from workers.offload.weights_map import Tier, WeightsMap
from workers.runtime import copies
from workers.runtime.pinning import aligned
from workers.runtime.sizes import parse_size

Models = TypeVar("Models")


def offloaded_dispatch(
    module: Models,
    execution_device: torch.device | str | int,
    offload_device: torch.device | str = "cpu",
    *,
    device_memory: int | str | None = None,
    host_memory: int | str | None = None,
    pinned_memory: int | str | None = None,
    offload_dir: Path | str | None = None,
    entry_points: Iterable[str] = ("encode", "decode"),
) -> Models:
    """Offload a module's parameters, to be onloaded block by block as it runs.

    `module` may also be a list or mapping of modules, or a pipeline with `components`; they then
    share the budgets. What `device_memory` and `host_memory` leave spare keeps blocks in that
    tier, and what passes `host_memory` goes to disk. `entry_points` are the methods, besides
    `forward`, that read parameters without calling their module. An earlier dispatch is replaced.
    """
    device = as_device(execution_device)
    tier = as_tier(offload_device)
    on_device = None if device_memory is None else parse_size(device_memory)
    on_host = None if host_memory is None else parse_size(host_memory)
    pin_cap = None if pinned_memory is None else parse_size(pinned_memory)
    roots = _roots(module)
    # All checks come first, so that a refusal leaves an earlier dispatch intact.
    limit = min((each for each in (on_device, on_host) if each is not None), default=None)
    blocks = [block for root in roots.values() for block in _blocks(root, limit)]
    units = _units(roots, blocks)
    largest = max(units, key=lambda unit: unit.nbytes, default=None)
    if limit is not None and largest is not None and largest.nbytes > limit:
        raise InputError(
            f"{largest.name or 'the module'} has {size(largest.nbytes)} of weights, which must "
            f"load together; the budget is {size(limit)}"
        )
    for root in roots.values():
        _refuse_valueless(root)
    _lift_hooks(roots.values(), copy=False)

    resident = [] if on_device is None else choose_resident(units, on_device)
    if on_host is None:
        hosted = units if tier == "cpu" else []
    else:
        hosted = choose_resident(units, on_host)
    hosted_bytes = sum(unit.nbytes for unit in hosted)
    passing = [unit for unit in units if unit not in hosted]
    spare = None if on_host is None else max(on_host - transit_bytes(passing), hosted_bytes)
    weights = WeightsMap(
        host_budget=0 if tier == "disk" and on_host is None else spare,
        folder=None if offload_dir is None else Path(offload_dir),
        copier=copies.copier_for(device, pin_cap),
    )
    weights.disk.expected_bytes = sum(unit.nbytes for unit in passing)
    staging = None if on_host is None or not passing else on_host - hosted_bytes
    weights.staging.frugal |= staging is not None
    dispatch = Dispatch(weights, device, transit_budget=on_device, staging_budget=staging)
    tiers: dict[str, Tier] = {key: "cpu" for unit in hosted for key in unit.keys}
    tiers |= {key: "disk" for unit in passing for key in unit.keys}
    weights.host.upcoming.extend(
        parameter.nbytes
        for name, root in roots.items()
        for key, parameter in root.named_parameters(name)
        if tiers.get(key) == "cpu"
    )
    try:
        for name, root in roots.items():
            dispatch.attach(root, name, blocks, tiers=tiers)
    except BaseException:  # a full disk, say: the weights moved so far come back
        _lift_hooks(roots.values(), copy=False)
        raise

    hooks = {hook.name: hook for root in roots.values() for hook in dispatch.hooks_under(root)}
    for unit in resident:
        hook = hooks[unit.name]
        dispatch.hold(dispatch.hooks_under(hook.module) if unit.is_block else [hook])
    # Until a forward has shown their order, blocks are prefetched in the order of their definition.
    dispatch.successors = dict(pairwise(filter(None, map(hook_of, blocks))))
    for hook, name in product(hooks.values(), entry_points):
        if callable(getattr(type(hook.module), name, None)):
            hook.add_entry_point(name)
    return module


def remove_dispatch(module: Models) -> Models:
    """Remove these hooks or accelerate's, and bring the weights into host memory."""
    _lift_hooks(_roots(module).values(), copy=True)
    return module


def offloaded_state_dict(module: nn.Module) -> dict[str, Tensor]:
    """A copy of the whole state on the CPU, however it is offloaded. Ties share one tensor."""
    state = module.state_dict()
    for path, each in module.named_modules(remove_duplicate=False):
        if foreign_hook(each) is not None:
            for name, value in each.state_dict(prefix=f"{path}." if path else "").items():
                if state[name].is_meta and value.is_meta:
                    local = name.removeprefix(f"{path}.") if path else name
                    state[name] = stored_value(each, local, default=value)
    if valueless := [name for name, tensor in state.items() if tensor.is_meta]:
        raise ValueError(f"no weights map has a value for {some(valueless)}")
    copies: dict[tuple[Any, ...], Tensor] = {}
    full = {}
    for name, tensor in state.items():
        identity = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        if identity not in copies:
            copies[identity] = tensor.to("cpu", copy=True)
        full[name] = copies[identity]
    return full


def as_device(device: torch.device | str | int) -> torch.device:
    found = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if found.type == "cuda" and not torch.cuda.is_available():
        raise InputError(f"the execution device is {found}, but CUDA is not available")
    if found.type == "cuda" and found.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if found.type == "cpu" else found


def as_tier(device: torch.device | str) -> Tier:
    if str(device) == "disk":
        return "disk"
    if str(device).partition(":")[0] == "cpu":
        return "cpu"
    raise InputError(f"offload_device must be 'cpu' or 'disk', not {str(device)!r}")


def _roots(models: Any) -> dict[str, nn.Module]:
    if isinstance(models, nn.Module):
        return {"": models}
    members = getattr(models, "components", models)
    if isinstance(members, list | tuple):
        members = dict(enumerate(members))
    if isinstance(members, Mapping):
        roots = {str(name): each for name, each in members.items() if isinstance(each, nn.Module)}
        if roots:
            return roots
    raise TypeError(f"expected a module, or a list or mapping of them; got {type(models).__name__}")


def _blocks(module: nn.Module, limit: int | None) -> list[nn.Module]:
    """The blocks of every stack. One that the budget cannot hold is taken apart."""
    blocks = []
    for block in map(module.get_submodule, block_names(module)):
        too_large = limit is not None and _nbytes(block.parameters()) > limit
        blocks += _blocks(block, limit) if too_large else [block]
    return blocks


def _units(roots: dict[str, nn.Module], blocks: list[nn.Module]) -> list[Unit]:
    units = []
    seen = set()
    whole = set(blocks)
    for root_name, root in roots.items():
        for name, module in root.named_modules(prefix=root_name):
            named = module.named_parameters(name, recurse=module in whole)
            own = {key: parameter for key, parameter in named if id(parameter) not in seen}
            seen |= set(map(id, own.values()))
            if own:
                units.append(Unit(name, tuple(own), _nbytes(own.values()), module in whole))
    return units


def _nbytes(parameters: Iterable[Tensor]) -> int:
    return sum(aligned(parameter.nbytes) for parameter in parameters)


def _refuse_valueless(root: nn.Module) -> None:
    hooked = {
        parameter
        for module in root.modules()
        if (hook := hook_of(module) or foreign_hook(module)) is not None
        for parameter in module.parameters(recurse=hook.place_submodules)
    }
    valueless = [name for name, p in root.named_parameters() if p.is_meta and p not in hooked]
    if valueless:
        raise InputError(
            f"these parameters are on the meta device, with no value: {some(valueless)}"
        )


def _lift_hooks(roots: Iterable[nn.Module], copy: bool) -> None:
    ours: dict[Dispatch, list[OffloadHook]] = {}
    for root in roots:
        for module in root.modules():
            if (hook := hook_of(module)) is not None:
                ours.setdefault(hook.dispatch, []).append(hook)
        if any("_hf_hook" in vars(m) and hook_of(m) is None for m in root.modules()):
            _lift_foreign_hooks(root)
    for dispatch, hooks in ours.items():
        dispatch.remove(hooks, copy)


def _lift_foreign_hooks(root: nn.Module) -> None:
    """Restore the values by hand: accelerate skips those that began as meta, and breaks ties."""
    restored: dict[int, nn.Parameter] = {}
    for module in root.modules():
        if "_hf_hook" not in vars(module) or hook_of(module) is not None:
            continue
        hook = foreign_hook(module)
        values = {}
        if hook is not None:
            for name, old in module.named_parameters(recurse=hook.place_submodules):
                value = stored_value(module, name) if old.is_meta else old.data
                parameter = nn.Parameter(value, requires_grad=old.requires_grad)
                values[name] = restored.setdefault(value.data_ptr() or id(old), parameter)
        remove_hook_from_module(module)
        for name, parameter in values.items():
            parent, _, leaf = name.rpartition(".")
            module.get_submodule(parent)._parameters[leaf] = parameter
    if vars(root).pop("hf_device_map", None) is not None and hasattr(root, "tie_weights"):
        root.tie_weights()  # type: ignore[operator]
