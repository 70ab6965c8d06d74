"""compressed-tensors' layers, whose weights stay packed until they are on the device.

Left alone, that library unpacks the whole model for good at its first forward.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor, nn


def is_packed(module: nn.Module) -> bool:
    state = vars(module)
    return "quantization_scheme" in state and state.get("quantization_status") == "compressed"


def unpacked(module: nn.Module, stored: Mapping[str, Tensor | None]) -> nn.Parameter | None:
    """Return the layer's dense weight, made on the device that its stored tensors are on."""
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


@cache
def unpack_inside(context: Callable[[nn.Module], AbstractContextManager[None]]) -> None:
    """Have the library unpack a model only inside this context, which makes the model plain.

    Its hook is on the whole model, so `keep_packed` cannot reach it if only a part is dispatched,
    and it fails on offloaded weights. A part does not know its model, so the class is changed.
    """
    from compressed_tensors.compressors import ModelCompressor

    unpack = ModelCompressor.decompress_model

    @wraps(unpack)
    def decompress_model(self: Any, model: nn.Module) -> None:
        with context(model):
            unpack(self, model)

    ModelCompressor.decompress_model = decompress_model  # type: ignore[method-assign]


def lift_offloading(module: nn.Module) -> bool:
    """Remove the library's own offloading, which unpacking adds, and say if there was any."""
    stored: Any = module._parameters
    if not hasattr(stored, "offloaded_values"):
        return False
    from compressed_tensors.offload.module import remove_module_offload

    on_disk = any(each is not None and each.is_meta for each in stored.offloaded_values.values())
    remove_module_offload(module, onload_tensors=on_disk)
    return True


def _unless(test: Callable[..., object], hook: Any, module: nn.Module, args: Any) -> Any:
    return None if test(module) else hook(module, args)
