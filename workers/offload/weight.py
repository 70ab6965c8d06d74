"""One offloaded parameter, and what it needs of the dispatch that keeps it."""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn


class Owner(Protocol):
    """The hook of a module that has the weight."""

    holds: int

    @property
    def parameters(self) -> dict[str, nn.Parameter | None]: ...


class Access(Protocol):
    """Reads and writes of weights that are not onloaded. `rows` are of the first dimension."""

    device: torch.device

    def read(
        self, weight: "Weight", rows: range | None = None, device: torch.device | None = None
    ) -> Tensor: ...

    def each_row(self, weight: "Weight", rows: Sequence[int]) -> Iterator[Tensor]: ...

    def write(self, weight: "Weight", value: Tensor, rows: range | None = None) -> None: ...

    def is_stored(self, weight: "Weight", value: Tensor, rows: range | None = None) -> bool: ...

    def is_in_place(self, weight: "Weight") -> bool: ...

    def copy_of(self, weight: "Weight") -> "Weight": ...

    def onload(self, weight: "Weight") -> None: ...


@dataclass(eq=False)
class Weight:
    """One parameter, however many modules and names it has.

    With no owners left, its value stays in the map for as long as a tensor refers to it.
    """

    key: str
    placeholder: nn.Parameter  # on the meta device; what modules hold while it is offloaded
    access: Access | None  # None once it has left the dispatch; `live` is then its value
    owners: list[tuple[Owner, str]] = field(default_factory=list)
    live: nn.Parameter | None = None  # on the execution device, while it is onloaded
    stamp: tuple[int, int] = (0, 0)  # `live`'s version and address when it last matched the map
    lent: bool = False  # modules have let `live` go, but someone still has a view of its memory
    loaded_at: int = 0  # the address to which it was last loaded
    routed: bool = False  # of experts: a forward loads only the rows that it uses
    views: "weakref.ref[Any] | None" = None  # the `Reference` that all of its views share
    expiry: "weakref.finalize[Any, Any] | None" = None  # deletes the value of an ownerless one
    _offloaded_grad: Tensor | None = None

    @property
    def parameter(self) -> nn.Parameter:
        return self.placeholder if self.live is None or self.lent else self.live

    @property
    def strides(self) -> tuple[int, ...]:
        """The memory format in which the weight loads, and to which its views refer."""
        with torch._C.DisableTorchFunctionSubclass():
            if self.live is None or self.live.shape == self.placeholder.shape:
                return self.placeholder.stride()
        return torch.empty(self.live.shape, device="meta").stride()

    @property
    def stored(self) -> Access:
        assert self.access is not None, "a weight that has left its dispatch is live"
        return self.access

    @property
    def is_held(self) -> bool:
        return any(owner.holds for owner, _ in self.owners)

    @property
    def grad(self) -> Tensor | None:
        """The gradient, which outlasts each onloaded copy. It is never offloaded itself."""
        return self._offloaded_grad if self.live is None else self.live.grad

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if self.live is None:
            self._offloaded_grad = grad
        else:
            self.live.grad = None if grad is None else grad.to(self.live)

    def set_live(self, parameter: nn.Parameter) -> None:
        """Make this parameter the weight's value, and hand it the gradient so far."""
        grad, self._offloaded_grad = self._offloaded_grad, None
        self.live = parameter
        if grad is not None and grad.shape == parameter.shape:
            self.grad = grad

    def install(self) -> None:
        for owner, name in self.owners:
            owner.parameters[name] = self.parameter


@dataclass(eq=False)
class Reference:
    """What a tensor that stands for a weight, or for a view of one, knows of it."""

    target: Weight
    is_view: bool = False

    @property
    def weight(self) -> Weight:
        """A weight that has left its dispatch may since have joined another."""
        while (onward := getattr(self.target.live, "_reference", None)) is not None:
            self.target = onward.target
        return self.target

    @staticmethod
    def for_views(weight: Weight) -> "Reference":
        shared = None if weight.views is None else weight.views()
        if shared is None:
            shared = Reference(weight, is_view=True)
            weight.views = weakref.ref(shared)
        return shared


def expose(live: Tensor) -> None:
    """Note that an onloaded weight may be changed in a way that leaves its version as it is."""
    vars(live)["_exposed"] = True


def was_exposed(live: Tensor) -> bool:
    return "_exposed" in vars(live)
