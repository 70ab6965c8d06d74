"""Having a dispatched model's `device` name the device that it runs on.

transformers and diffusers answer with their first parameter's, which is meta while that is
offloaded, and some forwards then move their activations there.
"""

from typing import Any

import torch
from torch import nn

from workers.offload.hooks import hook_of


class _ExecutionDevice(property):
    """Marks a property that has been wrapped."""


def report_execution_device(module: nn.Module) -> None:
    """An instance cannot override a property, and libraries look models up by their very class.

    So the class's property is wrapped, and answers as before for modules that are not dispatched.
    """
    kind: Any = type(module)
    own = getattr(kind, "device", None)
    if not isinstance(own, property) or isinstance(own, _ExecutionDevice):
        return

    def device(self: nn.Module) -> Any:
        found = own.__get__(self)
        hook = hook_of(self)
        return hook.execution_device if hook and found == torch.device("meta") else found

    kind.device = _ExecutionDevice(device, own.fset, own.fdel, own.__doc__)
