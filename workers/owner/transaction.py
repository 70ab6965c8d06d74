"""Undoing whatever a user's function did to a block, if it fails."""

import copy
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from workers.runtime.slabs import as_bytes
from workers.runtime.tensor_info import TensorInfo


class Transaction(AbstractContextManager["Transaction"]):
    """Copies a plain module's attributes, hooks, children and values; an error restores them."""

    def __init__(self, module: nn.Module, prefix: str) -> None:
        self._module = module
        self._code = _code_of(module)
        self._attributes = [(each, dict(vars(each))) for each in module.modules()]
        self._containers = [
            (value, copy.copy(value))
            for _, attributes in self._attributes
            for value in attributes.values()
            if isinstance(value, dict | set)
        ]
        self._values = {
            tensor: (tensor.data, tensor.detach().to("cpu", copy=True))
            for tensor in (*module.parameters(), *module.buffers())
        }
        state = module.state_dict(prefix=prefix, keep_vars=True)
        self._state = {
            name: self._values[tensor][1] if tensor in self._values else tensor
            for name, tensor in state.items()
        }

    def differences(self, state: dict[str, Tensor]) -> set[str]:
        """The names that were added, deleted or given another value."""
        kept = state.keys() & self._state.keys()
        changed = {name for name in kept if not _same(state[name], self._state[name])}
        return changed | (state.keys() ^ self._state.keys())

    def adds_code(self) -> bool:
        """Whether the module now runs other code: hooks, forwards or children of the user's."""
        return _code_of(self._module) != self._code

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            return
        for module, attributes in self._attributes:
            vars(module).clear()
            vars(module).update(attributes)
        for container, contents in self._containers:
            container.clear()
            container.update(contents)
        for tensor, (data, value) in self._values.items():
            tensor.data = data.copy_(value)


def _code_of(module: nn.Module) -> list[object]:
    return [
        (type(each), vars(each).get("forward"), *each._forward_pre_hooks, *each._forward_hooks)
        for each in module.modules()
    ]


def _same(a: Tensor, b: Tensor) -> bool:
    return TensorInfo.of(a) == TensorInfo.of(b) and torch.equal(as_bytes(a.cpu()), as_bytes(b))
