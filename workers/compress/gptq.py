"""GPTQ from one Cholesky factorization and no inverse, for a batch of matrices.

With `H = U D Uᵀ` and `U` unit upper triangular, column j is rounded from
`w_j + Σ_{i<j} (w_i - q_i) U_ij`. That is the paper's result, which it reaches through `H⁻¹`.

Shapes: B matrices, n columns, m rows, G groups. Weights are transposed, so a column is contiguous.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from workers.compress import kernels
from workers.compress.cholesky import Cholesky, whole
from workers.compress.grid import Grid

DAMPING_STEPS = (1, 10, 100)
_PANEL = 64
_FEW_ROWS = 128


@dataclass(frozen=True)
class Factors:
    """Damped Hessians, factored with their columns in solving order."""

    order_Bn: Tensor  # columns by falling diag(H), or as they are stored
    unit_Bnn: Tensor  # U
    pivots_Bn: Tensor  # D
    added_B: Tensor  # what damping added to the diagonal
    damping: list[float | None]  # as a fraction of the mean diagonal; None where every step failed

    @cached_property
    def stored_pivots_Bn(self) -> Tensor:
        """With the columns as they are stored."""
        return self.pivots_Bn.gather(1, self.order_Bn.argsort(dim=1))


def factorize(
    h_Bnn: Tensor, damping: float, reorder: bool = True, cholesky: Cholesky = whole, run: int = 1
) -> Factors:
    """Factor each Hessian, raising its damping in steps until that works.

    Where no step works `U` is the identity, which makes the solver round to nearest. Each `run`
    of stored columns stays together.
    """
    diagonal = h_Bnn.diagonal(dim1=1, dim2=2)
    keys = diagonal if reorder else torch.zeros_like(diagonal)
    order = _falling(keys.unflatten(1, (-1, run)))
    unit = torch.empty_like(h_Bnn)
    pivots = torch.ones_like(diagonal)
    added = diagonal.new_zeros(len(h_Bnn))
    used: list[float | None] = []
    for index, h in enumerate(h_Bnn):
        # The Cholesky factor of the reversed matrix, reversed again, is upper triangular.
        reverse = order[index].flip(0)
        for step in DAMPING_STEPS:
            extra = damping * step * diagonal[index].mean()
            damped = h.index_select(0, reverse).gather(1, reverse.expand_as(h))
            damped.diagonal().add_(extra)
            lower = cholesky(damped)
            root = lower.diagonal().flip(0)
            if root.isfinite().all():
                torch.div(lower.flip(0, 1), root, out=unit[index])
                pivots[index] = root.square()
                added[index] = extra
                used.append(damping * step)
                break
        else:
            unit[index].zero_().fill_diagonal_(1)
            used.append(None)
    return Factors(order, unit, pivots, added, used)


def _falling(keys_BRr: Tensor) -> Tensor:
    """Runs by their sums, and each run's columns by their own keys."""
    runs = keys_BRr.sum(2).argsort(dim=1, descending=True, stable=True)[..., None]
    within = keys_BRr.argsort(dim=2, descending=True, stable=True)
    return (runs * keys_BRr.shape[2] + within.gather(1, runs.expand_as(within))).flatten(1)


def panel_rounder(device: torch.device, narrow: bool = False) -> Callable[..., Tensor]:
    if (fused := kernels.for_device(device)) is not None:
        return fused.round_panel
    return _round_narrow_panel if narrow else _round_panel


def round_columns(
    w_Bnm: Tensor,
    factors: Factors,
    scale_BGm: Tensor,
    zero_BGm: Tensor | None,
    grid: Grid,
    keep_Bnm: Tensor | None = None,
    guided: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the codes `[B, n, m]` in stored order, and each row's `ΔᵀHΔ` as `[B, m]`.

    Where `keep_Bnm` is false the weight is rounded to zero, and later columns make up for that.
    """
    batch, columns, rows = w_Bnm.shape
    width = columns // scale_BGm.shape[1]
    each = torch.arange(batch, device=w_Bnm.device)[:, None]
    error_Bnm = w_Bnm[each, factors.order_Bn]  # holds w until a column is rounded, then w - q
    codes_Bnm = torch.empty(w_Bnm.shape, dtype=grid.code_dtype, device=w_Bnm.device)
    loss_Bm = w_Bnm.new_zeros(batch, rows)
    round_panel = panel_rounder(w_Bnm.device, narrow=guided and rows <= _FEW_ROWS)
    for start in range(0, columns, _PANEL):
        panel = slice(start, start + _PANEL)
        stored = factors.order_Bn[:, panel]
        scale = scale_BGm[each, stored // width]
        zero = None if zero_BGm is None else zero_BGm[each, stored // width]
        error = error_Bnm[:, panel]
        target = torch.baddbmm(error, factors.unit_Bnn[:, :start, panel].mT, error_Bnm[:, :start])
        feedback = factors.unit_Bnn[:, panel, panel].mT.contiguous()
        keep = None if keep_Bnm is None else keep_Bnm[each, stored].float()
        steps = round_panel(target, error, feedback, scale, zero, grid, keep)
        missed = target.addcmul_(steps, scale, value=-1).square_()
        loss_Bm += (factors.pivots_Bn[:, None, panel] @ missed).squeeze(1)
        loss_Bm -= factors.added_B[:, None] * error.square().sum(1)
        codes = (steps if zero is None else steps + zero).to(grid.code_dtype)
        codes_Bnm.view(torch.int8)[each, stored] = codes.view(torch.int8)
    return codes_Bnm, loss_Bm.clamp_(min=0)


def _round_panel(
    target: Tensor,
    error: Tensor,
    feedback: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    grid: Grid,
    keep: Tensor | None = None,
) -> Tensor:
    """Round a panel's columns in turn, updating `target` and `error` in place."""
    steps = torch.empty_like(target)
    zeros = [None] * target.shape[1] if zero is None else zero.split(1, 1)
    split = [each.split(1, 1) for each in (target, error, scale, steps)]
    for j, (aim, miss, size, step) in enumerate(zip(*split, strict=True)):
        if j:
            aim.baddbmm_(feedback[:, j : j + 1, :j], error[:, :j])
        grid.snap(aim / size, zeros[j], step)
        if keep is not None:
            step.mul_(keep[:, j : j + 1])
        miss.addcmul_(step, size, value=-1)
    return steps


@torch.inference_mode()  # which spares the bookkeeping of so many views
def _round_narrow_panel(
    target: Tensor,
    error: Tensor,
    feedback: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    grid: Grid,
    keep: Tensor | None = None,
) -> Tensor:
    """The same in fewer calls, which are all that a few rows cost: errors are passed on at once."""
    steps = torch.empty_like(target)
    zeros = [None] * target.shape[1] if zero is None else zero[:, :, None].unbind(1)
    split = [each[:, :, None].unbind(1) for each in (target, error, scale, steps)]
    shares = feedback.tril(-1)[..., None].unbind(2)
    for j, (aim, miss, size, step) in enumerate(zip(*split, strict=True)):
        grid.snap(torch.div(aim, size, out=step), zeros[j], step)
        if keep is not None:
            step.mul_(keep[:, j : j + 1])
        target.addcmul_(shares[j], miss.addcmul_(step, size, value=-1))
    return steps
