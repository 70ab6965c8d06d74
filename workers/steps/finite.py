"""Stopping a run at the first NaN or infinity, with a message that says where it is."""

import torch
from torch import Tensor

from workers.errors import RunError
from workers.model.local import LocalModel
from workers.runtime.tensors import is_finite, is_finite_or_exempt


def require_finite_weight(weight: Tensor, name: str) -> None:
    if not is_finite_or_exempt(name, weight):
        raise RunError(f"the source's {name} holds NaN or infinity")


def require_finite_block(model: LocalModel, index: int) -> None:
    """Check the weights of a block that is on the device, apart from its experts."""
    for name, parameter in model.blocks[index].named_parameters(model.names[index]):
        require_finite_weight(parameter, model.layout.key_of(name) or name)


def require_finite_activations(values: Tensor, where: str, dtype: torch.dtype) -> None:
    if not is_finite(values):
        advice = "; try --dtype bfloat16 or float32" if dtype == torch.float16 else ""
        kind = str(dtype).removeprefix("torch.")
        raise RunError(f"the {kind} activations at {where} overflowed or are NaN{advice}")
