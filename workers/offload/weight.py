"""One offloaded parameter: its views, its gradient, and its values during an operation.

Autograd sees a new copy of a weight each time that it loads. The copies' gradients are summed in
`Weight.grad`, which is the `.grad` of every tensor that stands for the weight.
"""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from workers.runtime.tensors import TensorInfo

HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")  # where a tensor keeps its own


def meta_view(like: Tensor, offset_bytes: int) -> Tensor:
    """A plain meta tensor of this shape, strides and type, that starts so far into its storage."""
    offset = offset_bytes // like.itemsize
    flat = torch.empty(offset + _span(like), dtype=like.dtype, device="meta")
    return flat.as_strided(like.shape, like.stride(), offset)


def start_of(view: Tensor) -> int:
    return int(view.storage_offset()) * view.itemsize


def laid_out(values: Tensor, strides: tuple[int, ...]) -> Tensor:
    """The values of a weight, or of some of its rows, in a memory format such as channels-last.

    The weights map is always contiguous, so this copies where the order of the elements differs.
    """
    if values.stride() == strides:
        return values
    if torch.empty_strided(values.shape, strides, device="meta").is_contiguous():
        return values.contiguous().as_strided(values.shape, strides)
    return values.new_empty_strided(values.shape, strides).copy_(values)


def has_whole_rows(weight: Tensor) -> bool:
    """Whether each index of the first dimension is one run of memory, unlike in a transpose."""
    return weight.stride(0) * weight.itemsize == TensorInfo.of(weight).row_bytes


def rows_under(views: Sequence[Tensor], weight: Tensor) -> range | None:
    """The run of the weight's first dimension that holds all these views. None for all of it."""
    info = TensorInfo.of(weight)
    row = info.row_bytes
    if not row or not has_whole_rows(weight) or not all(view.numel() for view in views):
        return None
    first = min(map(start_of, views))
    end = max(start_of(view) + _span(view) * view.itemsize for view in views)
    rows = range(first // row, -(-end // row))
    return None if len(rows) >= info.shape[0] else rows


def viewed(view: Tensor, values: Tensor, skipped_bytes: int = 0) -> Tensor:
    """The same view of `values`, which are the weight without its first `skipped_bytes`."""
    if view.dtype != values.dtype:
        values = values.as_strided((values.numel(),), (1,)).view(view.dtype)
    offset = values.storage_offset() + (start_of(view) - skipped_bytes) // view.itemsize
    return values.as_strided(view.shape, view.stride(), offset)


def shares_storage(a: Tensor, b: Tensor) -> bool:
    return a.layout == torch.strided and a.untyped_storage() is b.untyped_storage()


def has_other_views(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # the tensor's own, and `storage`


def _span(view: Tensor) -> int:
    """The elements from its first to its last."""
    if not view.numel():
        return 0
    return 1 + sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))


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


def tracked(values: Tensor, weight: Weight, rows: range | None = None) -> Tensor:
    """The loaded values of a weight, or of some of its rows, with their gradient going to it."""
    return _Tracked.apply(values.detach(), torch.empty(0, requires_grad=True), weight, rows)


def accumulate(weight: Weight, grad: Tensor, rows: range | None = None) -> None:
    """Add a gradient that the caller will not use again to the weight's."""
    _check_optimizers()
    if weight.grad is None and rows is None:
        weight.grad = grad
        return
    if weight.grad is None:
        weight.grad = grad.new_zeros(weight.parameter.shape)
    total = weight.grad if rows is None else weight.grad[rows.start : rows.stop]
    total += grad.to(total.device)


def refuse_hooks(weight: Weight) -> None:
    """A hook expects the whole gradient once, and it arrives in a part for each load."""
    if any(getattr(weight.parameter, name) for name in HOOKS):
        raise unsupported(weight, "run a hook on its gradient")


def unsupported(weight: Weight, action: str) -> RuntimeError:
    return RuntimeError(
        f"{weight.key} is offloaded, so autograd cannot {action}; do the forward and the backward "
        "inside align_modules(model.modules()), or freeze the weight"
    )


class _Tracked(torch.autograd.Function):
    """The identity. Its second input is there only to make the output require a gradient."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, _: Tensor, weight: Weight, rows: range | None) -> Tensor:
        ctx.weight, ctx.rows = weight, rows
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:  # type: ignore[override]
        refuse_hooks(ctx.weight)
        accumulate(ctx.weight, grad.clone(), ctx.rows)
        return None, None, None, None


@cache
def _check_optimizers() -> None:
    """torch's fused and foreach optimizers fail on a meta parameter without saying why."""

    def check(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            if (group.get("fused") or group.get("foreach")) and any(
                hasattr(each, "_reference") and each.is_meta and each.grad is not None
                for each in group["params"]
            ):
                raise RuntimeError(
                    "a fused or foreach optimizer cannot step offloaded weights; make it with "
                    "fused=False and foreach=False"
                )

    register_optimizer_step_pre_hook(check)


class Loan:
    def __init__(
        self, weight: Weight, views: Sequence[Tensor], device: torch.device | None = None
    ) -> None:
        """`views` are meta tensors that lie in the weight as the operation's arguments do."""
        self.weight = weight
        self.is_live = weight.live is not None
        self.values: Tensor
        self._rows = None
        if weight.live is not None:
            expose(weight.live)
            self.values = weight.live
            return
        self._rows = rows_under(views, weight.placeholder)
        self.values = weight.stored.read(weight, self._rows, device)
        self._version = self.values._version

    def values_of(self, view: Tensor | None, with_grad: bool = False) -> Tensor:
        """The values under a meta view, or all of them. `with_grad` lets autograd track them."""
        if view is None and self.is_live:
            return self.values
        if self.is_live and self.values.stride() != (strides := self.weight.strides):
            self.values.data = laid_out(self.values.data, strides)  # it was assigned to
        values = self.values.data if self.is_live else self.values
        if with_grad:
            values = tracked(values, self.weight, self._rows)
        return values if view is None else viewed(view, values, self._skipped_bytes)

    def view_of(self, values: Tensor) -> Tensor:
        """The reverse of `values_of`."""
        return meta_view(values, start_of(values) - start_of(self.values) + self._skipped_bytes)

    def give_back(self, compare: bool) -> None:
        """Store the values if their version has moved, or with `compare` if they differ."""
        if self.is_live:
            return
        stored = self.weight.stored
        changed = self.values._version != self._version
        if changed or (compare and not stored.is_stored(self.weight, self.values, self._rows)):
            stored.write(self.weight, self.values, self._rows)

    @property
    def _skipped_bytes(self) -> int:
        return 0 if self._rows is None else self._rows.start * TensorInfo.of(self.values).row_bytes
