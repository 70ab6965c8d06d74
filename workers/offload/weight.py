"""One offloaded parameter: its views, its gradient, and its values during an operation.

Autograd sees a new copy of a weight each time that it loads. The copies' gradients are summed in
`Weight.grad`, which is the `.grad` of every tensor that stands for the weight.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from workers.runtime.tensors import TensorInfo

if TYPE_CHECKING:
    from workers.offload.dispatch import Dispatch
    from workers.offload.hooks import OffloadHook

HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")  # where a tensor keeps its own


@dataclass(eq=False)
class Weight:
    """One parameter, however many modules and names it has.

    With no owners left, its value stays in the map for as long as a tensor refers to it.
    """

    key: str
    placeholder: nn.Parameter  # on the meta device; what modules hold while it is offloaded
    dispatch: "Dispatch | None"  # None once it has left; `live` is then its value
    owners: list[tuple["OffloadHook", str]] = field(default_factory=list)  # and its name in each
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
        """The object that the weight's modules hold now."""
        return self.placeholder if self.live is None or self.lent else self.live

    @property
    def strides(self) -> tuple[int, ...]:
        """The memory format in which the weight loads, and to which its views refer."""
        with torch._C.DisableTorchFunctionSubclass():
            if self.live is None or self.live.shape == self.placeholder.shape:
                return self.placeholder.stride()
        return torch.empty(self.live.shape, device="meta").stride()

    @property
    def home(self) -> "Dispatch":
        """The dispatch of a weight that is not onloaded, which always has one."""
        assert self.dispatch is not None
        return self.dispatch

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
        """Put `parameter` into every module that has the weight."""
        for owner, name in self.owners:
            owner.parameters[name] = self.parameter


@dataclass(eq=False)
class Reference:
    """Points from a stand-in tensor to its weight. All views of a weight share one."""

    target: Weight
    is_view: bool = False

    @property
    def weight(self) -> Weight:
        """The weight, followed into another dispatch if it has joined one since it left its own."""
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


class Operand:
    """A weight's values for the length of one operation: only the rows that it can reach."""

    def __init__(
        self, weight: Weight, views: Sequence[Tensor], device: torch.device | None = None
    ) -> None:
        """`views` are meta tensors that lie in the weight as the operation's arguments do."""
        self.weight = weight
        self.is_live = weight.live is not None
        self._rows = None
        if weight.live is not None:
            expose(weight.live)
            self.values: Tensor = weight.live
            return
        self._rows = _rows_under(views, weight.placeholder)
        self.values = weight.home.read(weight, self._rows, device)
        self._version = self.values._version

    def values_of(self, view: Tensor | None, with_grad: bool = False) -> Tensor:
        """Return the values under a meta view, or all. `with_grad` lets autograd track them."""
        if view is None and self.is_live:
            return self.values
        if self.is_live and self.values.stride() != (strides := self.weight.strides):
            self.values.data = laid_out(self.values.data, strides)  # it was assigned to
        values = self.values.data if self.is_live else self.values
        if with_grad:
            values = tracked(values, self.weight, self._rows)
        return values if view is None else viewed(view, values, self._skipped_bytes)

    def view_of(self, values: Tensor) -> Tensor:
        """Return the meta view that lies in the weight as `values` do in what was loaded."""
        return meta_view(values, start_of(values) - start_of(self.values) + self._skipped_bytes)

    def write_back(self, compare: bool) -> None:
        """Store the values if their version has moved, or with `compare` if they differ."""
        if self.is_live:
            return
        home = self.weight.home
        changed = self.values._version != self._version
        if changed or (compare and not home.is_stored(self.weight, self.values, self._rows)):
            home.write(self.weight, self.values, self._rows)

    @property
    def _skipped_bytes(self) -> int:
        return 0 if self._rows is None else self._rows.start * TensorInfo.of(self.values).row_bytes


def expose(live: Tensor) -> None:
    """Note that an onloaded weight may be changed in a way that leaves its version as it is."""
    vars(live)["_exposed"] = True


def was_exposed(live: Tensor) -> bool:
    return "_exposed" in vars(live)


def tracked(values: Tensor, weight: Weight, rows: range | None = None) -> Tensor:
    """Return a weight's loaded values, or some rows of them, with their gradient going to it."""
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
    """Raise if the gradient has a hook, which expects it whole and would get a part per load."""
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
    """Have fused and foreach optimizers say why they fail on a meta parameter."""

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


def meta_view(like: Tensor, offset_bytes: int) -> Tensor:
    """Make a plain meta tensor of this shape, strides and type, so far into its storage."""
    offset = offset_bytes // like.itemsize
    flat = torch.empty(offset + _span(like), dtype=like.dtype, device="meta")
    return flat.as_strided(like.shape, like.stride(), offset)


def start_of(view: Tensor) -> int:
    """Return how many bytes into its storage a view starts."""
    return int(view.storage_offset()) * view.itemsize


def laid_out(values: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Give the values of a weight, or of some of its rows, a memory format such as channels-last.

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


def viewed(view: Tensor, values: Tensor, skipped_bytes: int = 0) -> Tensor:
    """Take the same view of `values`, which are the weight without its first `skipped_bytes`."""
    if view.dtype != values.dtype:
        values = values.as_strided((values.numel(),), (1,)).view(view.dtype)
    offset = values.storage_offset() + (start_of(view) - skipped_bytes) // view.itemsize
    return values.as_strided(view.shape, view.stride(), offset)


def shares_storage(a: Tensor, b: Tensor) -> bool:
    return a.layout == torch.strided and a.untyped_storage() is b.untyped_storage()


def has_other_views(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # the tensor's own, and `storage`


def _rows_under(views: Sequence[Tensor], weight: Tensor) -> range | None:
    """Return the run of the weight's first dimension that holds these views, or None for all."""
    info = TensorInfo.of(weight)
    row = info.row_bytes
    if not row or not has_whole_rows(weight) or not all(view.numel() for view in views):
        return None
    first = min(map(start_of, views))
    end = max(start_of(view) + _span(view) * view.itemsize for view in views)
    rows = range(first // row, -(-end // row))
    return None if len(rows) >= info.shape[0] else rows


def _span(view: Tensor) -> int:
    """Count the elements of storage from a view's first to its last."""
    if not view.numel():
        return 0
    return 1 + sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))
