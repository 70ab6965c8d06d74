"""Keeping CPU tensors away from the GPU-only kernels that transformers binds at import.

Where `causal_conv1d`, `fla` or `mamba_ssm` is installed, a model's file calls it whatever the
device. One process may run a twin on the CPU and a worker on a GPU, so each call has to choose.
"""

import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from transformers.integrations import hub_kernels


def choose_kernels_by_device(model: nn.Module) -> None:
    """This changes the model's Python modules for good, but only in calls that would fail."""
    for name in {base.__module__ for each in model.modules() for base in type(each).__mro__}:
        namespace = getattr(sys.modules.get(name), "__dict__", {})
        for key, value in list(namespace.items()):
            if (reference := _torch_function(value)) is not None:
                namespace[key] = _by_device(value, reference)


def _torch_function(value: Any) -> Callable[..., Any] | None:
    """The torch code that `value` stands in for, if it is a binding to an installed kernel."""
    if issubclass(type(value), nn.Module):  # the `kernels` package wraps a binding in a module
        value = _enclosed(type(value).forward).get("func")
    if type(value) is not FunctionType or value.__globals__ is not vars(hub_kernels):
        return None
    enclosed = _enclosed(value)
    reference = enclosed.get("torch_function")
    return None if enclosed.get("implementation") is reference else reference


def _enclosed(function: Any) -> dict[str, Any]:
    return dict(inspect.getclosurevars(function).nonlocals) if inspect.isfunction(function) else {}


def _by_device(kernel: Callable[..., Any], reference: Callable[..., Any]) -> Callable[..., Any]:
    taken = inspect.signature(reference).parameters

    def call(*args: Any, **kwargs: Any) -> Any:
        first = next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
        if not first.is_cpu:
            return kernel(*args, **kwargs)
        # Models pass on all their keywords, and leave it to the binding to drop the unknown ones.
        return reference(*args, **{key: each for key, each in kwargs.items() if key in taken})

    return call
