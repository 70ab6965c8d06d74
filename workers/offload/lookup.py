"""A module's dictionary of parameters, which acts when a running forward looks one up."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from workers.offload import packed
from workers.offload.placeholder import value_of


class Loading(dict[str, nn.Parameter | None]):
    """Parameters that load when a running parent reads them without calling their module."""

    def __init__(self, parameters: dict[str, nn.Parameter | None], borrow: Callable[[], bool]):
        """`borrow` onloads the module if a forward is running, and says whether one is."""
        super().__init__(parameters)
        self._borrow = borrow

    def __getitem__(self, name: str) -> nn.Parameter | None:
        self._borrow()
        return super().__getitem__(name)


class Unpacking(Loading):
    """In a forward, `weight` is dense. It lasts only while the code that asked for it keeps it."""

    def __init__(
        self,
        parameters: dict[str, nn.Parameter | None],
        borrow: Callable[[], bool],
        module: nn.Module,
    ) -> None:
        super().__init__(parameters, borrow)
        self._module = module
        self._dense: Callable[[], nn.Parameter | None] = lambda: None

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or self._is_dense(name)

    @torch.compiler.disable
    def __getitem__(self, name: str) -> nn.Parameter | None:
        if not self._is_dense(name):
            return super().__getitem__(name)
        if (dense := self._dense()) is None:
            stored: dict[str, Any] = {**self._module._buffers, **dict(self.items())}
            values = {key: each if each is None else value_of(each) for key, each in stored.items()}
            if (dense := packed.unpacked(self._module, values)) is None:
                raise AttributeError(f"{type(self._module).__name__} has no weight")
            self._dense = weakref.ref(dense)
        return dense

    @torch.compiler.disable
    def _is_dense(self, name: object) -> bool:
        return name == "weight" and packed.is_packed(self._module) and self._borrow()
