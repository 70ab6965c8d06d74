"""Gradients of offloaded weights.

Autograd sees a new copy of a weight each time that it loads. The copies' gradients are summed in
`Weight.grad`, which is the `.grad` of every tensor that stands for the weight.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from workers.offload.weight import Weight

HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")  # where a tensor keeps its own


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
