"""Contexts in which weights stay onloaded. Changes made inside are kept, as on a plain module."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from accelerate.hooks import add_hook_to_module, remove_hook_from_module
from torch import nn

from workers.offload import foreign, packed
from workers.offload.dispatch import Dispatch, as_device
from workers.offload.forwards import Keeper, kept_onloaded
from workers.offload.hooks import OffloadHook, hook_of, hooks_by_dispatch


@contextmanager
def align_module_device(
    module: nn.Module, execution_device: torch.device | str | None = None
) -> Iterator[None]:
    """Keep a module's own parameters onloaded, or all of a block's. Changes to them are kept.

    Args:
        module: A module that is plain, dispatched, or offloaded by accelerate.
        execution_device: Where the parameters go; by default the device that the module runs on.
    """
    device = None if execution_device is None else as_device(execution_device)
    with ExitStack() as stack:
        if (hook := hook_of(module)) is not None:
            hooks = hook.dispatch.unit(hook)
            hook.dispatch.hold(hooks, device, unit=hook)
            stack.callback(hook.dispatch.release, hooks, thorough=True)
        elif (theirs := foreign.offloading_hook(module)) is not None:
            stack.enter_context(foreign.onloaded(module, theirs))
        if device is not None:
            stack.enter_context(_moved(module, device))
        yield


@contextmanager
def align_modules(
    modules: nn.Module | Iterable[nn.Module], execution_device: torch.device | str | None = None
) -> Iterator[None]:
    """Do `align_module_device` for several modules at once.

    Args:
        modules: One module or several. Pass `model.modules()` for all of a model.
        execution_device: Where the parameters go; by default the device that each module runs on.
    """
    with ExitStack() as stack:
        for module in [modules] if isinstance(modules, nn.Module) else modules:
            stack.enter_context(align_module_device(module, execution_device))
        yield


@contextmanager
def disable_offloading() -> Iterator[None]:
    """Keep every module that runs onloaded until the end, and then write its changes back."""
    if kept_onloaded.get() is not None:
        yield
        return
    with Keeper(thorough=True) as keeper, keeper.active(), foreign.keeping_onloaded():
        yield


@contextmanager
def disable_hf_hook(module: nn.Module) -> Iterator[None]:
    """Make a module plain, on the CPU. What is changed or added inside is offloaded at the end.

    Args:
        module: It and all modules below it lose their hooks, accelerate's too.
    """
    with ExitStack() as stack:
        for each in filter(foreign.has_foreign_hook, module.modules()):
            stack.enter_context(_without_foreign_hook(each))
        stack.enter_context(without_our_hooks(module))
        yield


@contextmanager
def without_our_hooks(module: nn.Module) -> Iterator[None]:
    """Do `disable_hf_hook`, except that accelerate's own hooks stay."""
    with ExitStack() as stack:
        for dispatch, hooks in hooks_by_dispatch(module.modules()).items():
            stack.enter_context(without_hooks(dispatch, hooks, torch.device("cpu")))
        yield


@contextmanager
def without_hooks(
    dispatch: Dispatch, hooks: list[OffloadHook], device: torch.device
) -> Iterator[None]:
    """Make these modules plain on `device`. On exit, their changes and new children are stored."""
    dispatch.hold(hooks, device, unit=hooks[0])
    try:
        with ExitStack() as stack:
            for hook in hooks:
                hook.detach()
                stack.enter_context(_moved(hook.module, device, buffers=True))
            yield
    finally:
        for hook in hooks:
            if packed.lift_offloading(hook.module):
                hook.watch_lookups()
            hook.attach()
        for hook in hooks:
            for name, child in hook.module.named_children():
                if hook_of(child) is None:
                    dispatch.attach(child, f"{hook.name}.{name}", parent=hook)
        dispatch.release(hooks, thorough=True)
        dispatch.remove_unused(hooks)


@contextmanager
def _without_foreign_hook(module: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        if (theirs := foreign.offloading_hook(module)) is not None:
            stack.enter_context(foreign.onloaded(module, theirs))
            stack.enter_context(_moved(module, torch.device("cpu"), buffers=True))
        hook = vars(module)["_hf_hook"]
        remove_hook_from_module(module)
        try:
            yield
        finally:
            add_hook_to_module(module, hook)


@contextmanager
def _moved(module: nn.Module, device: torch.device, buffers: bool = False) -> Iterator[None]:
    """Move a module's own tensors for a while. The objects stay the same, and so do ties."""
    tensors: list[torch.Tensor] = list(module.parameters(recurse=False))
    if buffers:
        tensors += module.buffers(recurse=False)
    homes = [(tensor, tensor.device) for tensor in tensors if tensor.device != device]
    try:
        for tensor, _ in homes:
            tensor.data = tensor.data.to(device)
        yield
    finally:
        for tensor, home in homes:
            tensor.data = tensor.data.to(home)
