"""Support for "foreign" modules: those that accelerate offloaded, as `device_map="auto"` does."""

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any
from weakref import WeakSet

import torch
from accelerate.hooks import AlignDevicesHook, CpuOffload, SequentialHook, remove_hook_from_module
from accelerate.utils import OffloadedWeightsLoader, PrefixedDataset
from torch import Tensor, nn

from workers.offload.hooks import OffloadHook, hook_of
from workers.offload.placeholder import parameter_like

paused: WeakSet[Any] = WeakSet()  # foreign hooks that leave their modules onloaded for now


def offloading_hook(module: nn.Module) -> Any:
    """Return accelerate's own offloading hook on the module, or None."""
    hook = align_hook(module)
    if hook is None or isinstance(hook, OffloadHook):
        return None
    return hook if hook.offload or hook in paused else None


def align_hook(module: nn.Module) -> Any:
    """Return the module's `AlignDevicesHook`, which may lie in a chain of hooks, or None."""
    found = [hook for hook in _chain(module) if isinstance(hook, AlignDevicesHook)]
    return next((hook for hook in found if hook.offload), found[0] if found else None)


def has_foreign_hook(module: nn.Module) -> bool:
    """Whether the module has one of accelerate's own hooks, of any kind."""
    return "_hf_hook" in vars(module) and hook_of(module) is None


def remove_hooks(root: nn.Module) -> None:
    """Remove accelerate's hooks from a model, and give its modules their weights back.

    The values are restored here, as accelerate skips those that began as meta and breaks ties.
    """
    if not (hooked := list(filter(has_foreign_hook, root.modules()))):
        return
    restored: dict[int, nn.Parameter] = {}
    for module in hooked:
        values = {}
        if (hook := offloading_hook(module)) is not None:
            for name, old in module.named_parameters(recurse=hook.place_submodules):
                value = hook.weights_map[name] if old.is_meta else old.data
                parameter = parameter_like(value, old)
                values[name] = restored.setdefault(value.data_ptr() or id(old), parameter)
        _remove_placing_hooks(module)
        for name, parameter in values.items():
            parent, _, leaf = name.rpartition(".")
            module.get_submodule(parent)._parameters[leaf] = parameter
    if vars(root).pop("hf_device_map", None) is not None and hasattr(root, "tie_weights"):
        root.tie_weights()  # type: ignore[operator]


def is_on_disk(weights_map: Mapping[str, Tensor], key: str) -> bool:
    inner, key = _unprefixed(weights_map, key)
    return isinstance(inner, OffloadedWeightsLoader) and key not in inner.state_dict


def store(
    weights_map: Mapping[str, Tensor], key: str, value: Tensor, device: torch.device | str | None
) -> None:
    """Set an item of one of accelerate's maps: in place if possible, as tied names share it."""
    inner, key = _unprefixed(weights_map, key)
    if str(device) == "disk":
        raise ValueError(
            "accelerate's weights maps cannot take new values on disk; "
            "use offloaded_dispatch(module, device, 'disk')"
        )
    if isinstance(inner, OffloadedWeightsLoader):
        # Its files may be the user's checkpoint, so a changed value is kept in memory instead.
        if key not in inner.all_keys:
            inner.all_keys.append(key)
        inner = inner.state_dict
    if not isinstance(inner, MutableMapping):
        raise TypeError(f"cannot write to a weights map of type {type(inner).__name__}")
    old = inner.get(key)
    like = old if old is not None else next(iter(inner.values()), None)
    target = torch.device(device or ("cpu" if like is None else like.device))
    if old is not None and (old.shape, old.dtype, old.device) == (value.shape, value.dtype, target):
        old.data.copy_(value.detach())
    else:
        inner[key] = value.detach().to(target, copy=True)


def discard(weights_map: Mapping[str, Tensor], key: str) -> None:
    inner, key = _unprefixed(weights_map, key)
    if isinstance(inner, OffloadedWeightsLoader):
        if key not in inner.all_keys:
            raise KeyError(key)
        inner.all_keys.remove(key)
        inner.state_dict.pop(key, None)
        inner.index.pop(key, None)
    elif isinstance(inner, MutableMapping):
        del inner[key]
    else:
        raise TypeError(f"cannot delete from a weights map of type {type(inner).__name__}")


@contextmanager
def onloaded(module: nn.Module, hook: Any) -> Iterator[None]:
    """Keep a foreign module onloaded, and write its changes back at the end."""
    if hook in paused:
        yield
        return
    hook.pre_forward(module)
    _pause(hook)
    try:
        yield
    finally:
        _resume(module, hook)


@contextmanager
def keeping_onloaded() -> Iterator[None]:
    """Keep every foreign module that runs onloaded until the end.

    There is no list of such modules, so their hook class is overridden for as long as this lasts.
    """
    original = AlignDevicesHook.post_forward
    held: list[tuple[nn.Module, Any]] = []

    def post_forward(hook: Any, module: nn.Module, output: Any) -> Any:
        if hook.offload:
            _pause(hook)
            held.append((module, hook))
        return original(hook, module, output)

    AlignDevicesHook.post_forward = post_forward
    try:
        yield
    finally:
        AlignDevicesHook.post_forward = original
        for module, hook in held:
            _resume(module, hook)


def _pause(hook: Any) -> None:
    hook.offload = False  # so that its forwards neither reload nor offload
    paused.add(hook)


def _resume(module: nn.Module, hook: Any) -> None:
    """Write back what changed while the hook was paused, and offload the module."""
    hook.offload = True
    paused.discard(hook)
    for name, value in module.named_parameters(recurse=hook.place_submodules):
        try:
            stored = hook.weights_map[name]
        except KeyError:
            stored = None
        hook.original_devices.setdefault(name, torch.device("cpu"))
        if stored is None or not torch.equal(stored.to(value), value):
            store(hook.weights_map, name, value, None)
    hook.post_forward(module, None)


def _remove_placing_hooks(module: nn.Module) -> None:
    """Remove accelerate's hooks from a module. Those that do not place weights go on running."""
    placing = (AlignDevicesHook, CpuOffload, OffloadHook)
    if others := [hook for hook in _chain(module) if not isinstance(hook, placing)]:
        chain = SequentialHook(*(hook for hook in _chain(module) if hook not in others))
        vars(module)["_hf_hook"] = chain
    remove_hook_from_module(module)
    if others:
        forward = partial(_run_hooked, SequentialHook(*others), module, module.forward)
        vars(module)["forward"] = update_wrapper(forward, module.forward)


def _run_hooked(hook: Any, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = hook.pre_forward(module, *args, **kwargs)
    return hook.post_forward(module, forward(*args, **kwargs))


def _chain(module: nn.Module) -> list[Any]:
    hooks = [vars(module).get("_hf_hook")]
    while any(isinstance(hook, SequentialHook) for hook in hooks):
        hooks = [inner for hook in hooks for inner in getattr(hook, "hooks", [hook])]
    return hooks


def _unprefixed(weights_map: Any, key: str) -> tuple[Any, str]:
    while isinstance(weights_map, PrefixedDataset):
        key = weights_map.prefix + key
        weights_map = weights_map.dataset
    return weights_map, key
