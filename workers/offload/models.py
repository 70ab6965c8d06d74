"""Dispatching whole models: finding their blocks, placing their weights, and undoing it."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from workers.errors import InputError, size, some
from workers.offload import packed
from workers.offload.checkpoints import CheckpointSource, Files
from workers.offload.contexts import without_our_hooks
from workers.offload.dispatch import Dispatch, as_device
from workers.offload.foreign import foreign_hook, remove_placing_hooks, stored_value
from workers.offload.hooks import OffloadHook, hook_of
from workers.offload.operations import find_routed, passing_bytes
from workers.offload.placeholder import StandIn, is_valueless, parameter_like, value_of, weight_of
from workers.offload.weights_map import Tier, WeightsMap
from workers.runtime import copies
from workers.runtime.machine import parse_size
from workers.runtime.pinning import aligned

CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
Models = TypeVar("Models")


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


@dataclass(frozen=True)
class Unit:
    """Weights that load together: a block, or one module outside any. Or a layer's experts."""

    name: str
    keys: tuple[str, ...]
    nbytes: int
    is_block: bool
    passing_bytes: int | None = None  # of experts, which load a few at a time

    @property
    def loaded_bytes(self) -> int:
        return self.nbytes if self.passing_bytes is None else self.passing_bytes


def transit_bytes(units: list[Unit]) -> int:
    """Room to run any of these units while the next is loading."""
    whole = sorted((unit.nbytes for unit in units if unit.passing_bytes is None), reverse=True)
    return sum(whole[:2]) + max((unit.passing_bytes or 0 for unit in units), default=0)


def choose_resident(units: list[Unit], budget: int) -> list[Unit]:
    """The units that stay, leaving room for the others to pass through.

    Modules outside the blocks come first, as a large embedding needs its room either way. Blocks
    are evenly spaced, so that each one that stays gives the loader time to catch up. Experts come
    last, as a token needs only a few of them.
    """

    def fits(staying: list[Unit]) -> bool:
        names = {unit.name for unit in staying}
        passing = [unit for unit in units if unit.name not in names]
        return sum(unit.nbytes for unit in staying) + transit_bytes(passing) <= budget

    if fits(units):
        return units
    kept: list[Unit] = []
    experts = [unit for unit in units if unit.passing_bytes is not None]
    loose = [unit for unit in units if not unit.is_block and unit.passing_bytes is None]
    for unit in sorted(loose, key=lambda unit: -unit.nbytes):
        if fits([*kept, unit]):
            kept.append(unit)
    for alike in ([unit for unit in units if unit.is_block], experts):
        for count in range(len(alike), 0, -1):
            spaced = [alike[index * len(alike) // count] for index in range(count)]
            if fits(kept + spaced):
                kept += spaced
                break
    return kept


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
    checkpoint: Path | str | CheckpointSource | None = None,
) -> Models:
    """Offload a module's parameters, to be onloaded block by block as it runs.

    `module` may also be a list or mapping of modules, or a pipeline with `components`; they then
    share the budgets. What `device_memory` and `host_memory` leave spare keeps blocks in that
    tier, and what passes `host_memory` goes to disk. `entry_points` are the methods, besides
    `forward`, that read parameters without calling their module. An earlier dispatch is replaced.
    Parameters on the meta device take their values from `checkpoint`, which is only read.
    """
    device = as_device(execution_device)
    tier = as_tier(offload_device)
    on_device = None if device_memory is None else parse_size(device_memory)
    on_host = None if host_memory is None else parse_size(host_memory)
    pin_cap = None if pinned_memory is None else parse_size(pinned_memory)
    roots = _roots(module)
    for each in (inner for root in roots.values() for inner in root.modules()):
        packed.lift_offloading(each)
    # All checks come first, so that a refusal leaves an earlier dispatch intact.
    source = _source(checkpoint, roots)
    for root in roots.values():
        if source is None:
            _refuse_valueless(root)
        else:
            source.prepare(root)
    limit = min((each for each in (on_device, on_host) if each is not None), default=None)
    experts = {
        name: each for prefix in roots for name, each in find_routed(roots[prefix], prefix).items()
    }
    routed = {key: id(each) for matrices in experts.values() for key, each in matrices.items()}
    apart = set(routed.values())
    blocks = [block for root in roots.values() for block in _blocks(root, limit, apart)]
    units = _units(roots, blocks, experts)
    largest = max(units, key=lambda unit: unit.loaded_bytes, default=None)
    if limit is not None and largest is not None and largest.loaded_bytes > limit:
        raise InputError(
            f"{largest.name or 'the module'} has {size(largest.loaded_bytes)} of weights, which "
            f"must load together; the budget is {size(limit)}"
        )
    _lift_hooks(roots.values(), copy=False)
    if any(packed.is_packed(each) for root in roots.values() for each in root.modules()):
        packed.unpack_inside(without_our_hooks)

    resident = [] if on_device is None else choose_resident(units, on_device)
    if on_host is None:
        hosted = units if tier == "cpu" else []
    else:
        hosted = choose_resident(units, on_host)
    if source is not None:  # in the map they would be decoded, and so cross to the device larger
        hosted = [unit for unit in hosted if not any(map(source.is_packed, unit.keys))]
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
    dispatch = Dispatch(weights, device, on_device, staging, watchful=True)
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
            dispatch.attach(root, name, blocks, source, tiers, routed=routed)
    except BaseException:  # a full disk, say: the weights moved so far come back
        _lift_hooks(roots.values(), copy=False)
        raise

    hooks = {hook.name: hook for root in roots.values() for hook in dispatch.hooks_under(root)}
    for unit in resident:
        hook = hooks[unit.name]
        are_experts = unit.passing_bytes is not None
        held = dispatch.hooks_under(hook.module) if unit.is_block or are_experts else [hook]
        dispatch.hold(held, experts=are_experts, watched=True)
    # Until a forward has shown their order, blocks are prefetched in the order of their definition.
    dispatch.forwards.successors = dict(pairwise(filter(None, map(hook_of, blocks))))
    for hook, name in product(hooks.values(), entry_points):
        if callable(getattr(type(hook.module), name, None)):
            hook.add_entry_point(name)
    for name in roots.keys() & hooks.keys():
        _save_through_source(hooks[name])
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
                if is_valueless(state[name]) and value.is_meta:
                    local = name.removeprefix(f"{path}.") if path else name
                    state[name] = stored_value(each, local, default=value)
    if valueless := [name for name, tensor in state.items() if is_valueless(tensor)]:
        raise ValueError(f"no weights map has a value for {some(valueless)}")
    copies: dict[tuple[Any, ...], Tensor] = {}
    full = {}
    for name, tensor in state.items():
        place = (weight_of(tensor) or name) if tensor.is_meta else tensor.data_ptr()
        identity = (tensor.device, place, tensor.shape, tensor.stride(), tensor.dtype)
        if identity not in copies:
            copies[identity] = tensor.to("cpu", copy=True)
        full[name] = copies[identity]
    return full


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


def _save_through_source(root: OffloadHook) -> None:
    """A model that reads a checkpoint must not overwrite it, or be read whole in order to save."""
    dispatch = root.dispatch
    weights = (each for hook in dispatch.hooks_under(root.module) for each in hook.weights.values())
    links = filter(None, (dispatch.weights.link_of(weight.key) for weight in weights))
    source = next((link.source for link in links), None)
    if not isinstance(source, CheckpointSource) or not hasattr(root.module, "save_pretrained"):
        return

    model: Any = root.module
    plain = model.save_pretrained

    def save_pretrained(save_directory: Path | str, *args: Any, **options: Any) -> Any:
        if hook_of(model) is None:  # another library's wrapper has outlived the dispatch
            return plain(save_directory, *args, **options)
        return source.save(model, Path(save_directory), *args, **options)

    root.override("save_pretrained", save_pretrained)


def _source(checkpoint: Any, roots: dict[str, nn.Module]) -> CheckpointSource | None:
    if checkpoint is not None and list(roots) != [""]:
        raise InputError("a checkpoint is of one module; dispatch each with its own")
    return Files(Path(checkpoint)) if isinstance(checkpoint, Path | str) else checkpoint


def _blocks(module: nn.Module, limit: int | None, routed: set[int]) -> list[nn.Module]:
    """The blocks of every stack. One that the budget cannot hold is taken apart."""
    blocks = []
    for block in map(module.get_submodule, block_names(module)):
        whole = (each for each in block.parameters() if id(each) not in routed)
        too_large = limit is not None and _nbytes(whole) > limit
        blocks += _blocks(block, limit, routed) if too_large else [block]
    return blocks


def _units(
    roots: dict[str, nn.Module],
    blocks: list[nn.Module],
    experts: dict[str, dict[str, nn.Parameter]],
) -> list[Unit]:
    units = [
        Unit(name, tuple(own), _nbytes(own.values()), False, passing_bytes([*own.values()]))
        for name, own in experts.items()
    ]
    seen = {id(each) for own in experts.values() for each in own.values()}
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
    valueless = [name for name, p in root.named_parameters() if is_valueless(p) and p not in hooked]
    if valueless:
        raise InputError(
            f"these parameters are on the meta device, with no value: {some(valueless)}"
        )


def _lift_hooks(roots: Collection[nn.Module], copy: bool) -> None:
    ours: dict[Dispatch, list[OffloadHook]] = {}
    for root in roots:
        for module in root.modules():
            if (hook := hook_of(module)) is not None:
                ours.setdefault(hook.dispatch, []).append(hook)
        if any("_hf_hook" in vars(m) and hook_of(m) is None for m in root.modules()):
            _lift_foreign_hooks(root)
    for dispatch, hooks in ours.items():
        dispatch.remove(hooks, copy)
    if copy:
        _make_plain(roots)


def _make_plain(roots: Iterable[nn.Module]) -> None:
    """For weights that were moved to modules with no hook, as parametrizations move them."""
    made: dict[object, nn.Parameter] = {}
    for module in (each for root in roots for each in root.modules()):
        for name, old in list(module._parameters.items()):
            if not isinstance(old, StandIn):
                continue
            weight = weight_of(old)
            identity = weight or id(old)
            if weight is not None and weight.access is None and weight.live is not None:
                made[identity] = weight.live
            elif identity not in made:
                made[identity] = parameter_like(value_of(old).to("cpu", copy=True), old)
            module._parameters[name] = made[identity]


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
                parameter = parameter_like(value, old)
                values[name] = restored.setdefault(value.data_ptr() or id(old), parameter)
        remove_placing_hooks(module)
        for name, parameter in values.items():
            parent, _, leaf = name.rpartition(".")
            module.get_submodule(parent)._parameters[leaf] = parameter
    if vars(root).pop("hf_device_map", None) is not None and hasattr(root, "tie_weights"):
        root.tie_weights()  # type: ignore[operator]
