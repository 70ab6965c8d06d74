"""A module's dictionary of parameters, which acts when a running forward looks one up."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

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


class _Dense(nn.Parameter):
    """Its version also counts the writes through `.data`."""

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:  # compressed-tensors' own forward swaps it
        torch._C.TensorBase.data.__set__(self, value)  # type: ignore[attr-defined]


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
        self._versions: list[Tensor] = []  # each shares a dense weight's count of writes

    def was_written(self) -> bool:
        """Since this was last asked."""
        versions, self._versions = self._versions, []
        return any(each._version for each in versions)

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or self._is_dense(name)

    @torch.compiler.disable
    def __getitem__(self, name: str) -> nn.Parameter | None:
        if not self._is_dense(name):
            return super().__getitem__(name)
        if (dense := self._dense()) is None:
            stored: dict[str, Any] = {**self._module._buffers, **dict(self.items())}
            values = {key: each if each is None else value_of(each) for key, each in stored.items()}
            with torch.inference_mode(False):  # inference tensors have no version
                if (weight := packed.unpacked(self._module, values)) is None:
                    raise AttributeError(f"{type(self._module).__name__} has no weight")
                dense = _Dense(weight.data, requires_grad=False)
                self._versions.append(dense.detach())
                self._versions[-1].data = weight.new_empty(0)
            self._dense = weakref.ref(dense)
        return dense

    @torch.compiler.disable
    def _is_dense(self, name: object) -> bool:
        return name == "weight" and packed.is_packed(self._module) and self._borrow()
