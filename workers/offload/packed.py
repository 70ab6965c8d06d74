"""compressed-tensors' layers, whose weights stay packed until they are on the device.

Left alone, that library unpacks the whole model for good at its first forward.
"""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

log = logging.getLogger("shardline")


def is_packed(module: nn.Module) -> bool:
    state = vars(module)
    return "quantization_scheme" in state and state.get("quantization_status") == "compressed"


def unpacked(module: nn.Module, stored: Mapping[str, Tensor | None]) -> nn.Parameter | None:
    """The layer's dense weight, made on the device that its stored tensors are on."""
    from compressed_tensors.compressors import BaseCompressor

    scheme = vars(module)["quantization_scheme"]
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    with torch.no_grad():
        weight = compressor.decompress(dict(stored), scheme).get("weight")
    return None if weight is None else nn.Parameter(weight, requires_grad=False)


def keep_packed(model: nn.Module, is_dispatched: Callable[[nn.Module], object]) -> None:
    """Have the library's hook do nothing for as long as the model is dispatched."""
    handle = vars(model).get("ct_decompress_hook")
    hooks = model._forward_pre_hooks
    if handle is not None and not isinstance(hooks.get(handle.id), partial | None):
        hooks[handle.id] = partial(_unless, is_dispatched, hooks[handle.id])


def warn_of_a_part(root: nn.Module) -> None:
    """The library's hook is on the whole model, which a part of it cannot reach."""
    modules = list(root.modules())
    if any(map(is_packed, modules)) and not any("ct_decompress_hook" in vars(m) for m in modules):
        log.warning(
            "this %s has compressed layers. If it is a part of a model, dispatch the whole model: "
            "compressed-tensors fails to unpack one that is partly offloaded",
            type(root).__name__,
        )


def lift_offloading(module: nn.Module) -> bool:
    """Remove the library's own offloading, which unpacking adds, and say if there was any."""
    cache: Any = module._parameters
    if not hasattr(cache, "offloaded_values"):
        return False
    from compressed_tensors.offload.module import remove_module_offload

    on_disk = any(each is not None and each.is_meta for each in cache.offloaded_values.values())
    remove_module_offload(module, onload_tensors=on_disk)
    return True


def _unless(test: Callable[..., object], hook: Any, module: nn.Module, args: Any) -> Any:
    return None if test(module) else hook(module, args)
