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

from workers.offload.hooks import OffloadHook

paused: WeakSet[Any] = WeakSet()  # foreign hooks that leave their modules onloaded for now


def align_hook(module: nn.Module) -> Any:
    """The module's `AlignDevicesHook`, which may lie in a chain of hooks, or None."""
    found = [hook for hook in _chain(module) if isinstance(hook, AlignDevicesHook)]
    return next((hook for hook in found if hook.offload), found[0] if found else None)


def remove_placing_hooks(module: nn.Module) -> None:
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


def foreign_hook(module: nn.Module) -> Any:
    """accelerate's own offloading hook on the module, or None."""
    hook = align_hook(module)
    if hook is None or isinstance(hook, OffloadHook):
        return None
    return hook if hook.offload or hook in paused else None


def stored_value(module: nn.Module, name: str, default: Tensor | None = None) -> Tensor:
    try:
        return foreign_hook(module).weights_map[name]
    except KeyError:
        if default is None:
            raise
        return default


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


@contextmanager
def onloaded(module: nn.Module, hook: Any) -> Iterator[None]:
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


def _unprefixed(weights_map: Any, key: str) -> tuple[Any, str]:
    while isinstance(weights_map, PrefixedDataset):
        key = weights_map.prefix + key
        weights_map = weights_map.dataset
    return weights_map, key
