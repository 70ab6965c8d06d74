"""Scales and zero points for groups of weights.

Shapes: G groups, g columns in a group, m rows. Weights are transposed, as the solver has them.
"""

import torch
from torch import Tensor

from workers.compress.grid import Grid

# Elements scored at a time: on a CPU, few enough to stay in a core's own cache.
_CHUNK = {"cpu": 40_000, "cuda": 1 << 26}


def min_max_scales(w_Ggm: Tensor, grid: Grid, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The scales `[G, m]` that span each group, and zero points if the grid has them."""
    scale, zero = _candidates(w_Ggm, grid, dtype, w_Ggm.new_ones(1))
    return scale[0], None if zero is None else zero[0]


def search_scales(
    w_Ggm: Tensor, importance_Gg: Tensor, grid: Grid, dtype: torch.dtype, negative: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The candidates with the least squared error, weighted by each column's importance.

    Candidates are rounded to `dtype` first, so the score is that of the scale as stored. With
    `negative`, a group whose largest weight is positive is mirrored, to reach the grid's longer
    negative side.
    """
    groups, width, rows = w_Ggm.shape
    factors = _factors(grid, width)
    count = len(factors)
    scale_CGm, zero_CGm = _candidates(w_Ggm, grid, dtype, factors.to(w_Ggm.device), negative)
    loss_CGm = torch.empty_like(scale_CGm)
    budget = _CHUNK.get(w_Ggm.device.type, _CHUNK["cuda"])
    row_step = min(rows, max(64, budget // width))
    group_step = max(1, budget // (width * row_step))
    for g0 in range(0, groups, group_step):
        for r0 in range(0, rows, row_step):
            gs, rs = slice(g0, g0 + group_step), slice(r0, r0 + row_step)
            w = w_Ggm[gs, :, rs].contiguous()
            importance = importance_Gg[gs, None, :]
            steps, snapped = torch.empty_like(w), torch.empty_like(w)
            inverses = scale_CGm[:, gs, None, rs].reciprocal()
            zeros = [None] * count if zero_CGm is None else zero_CGm[:, gs, None, rs].unbind()
            losses = w.new_empty(inverses.shape)
            for inverse, zero, loss in zip(inverses, zeros, losses, strict=True):
                torch.mul(w, inverse, out=steps)
                steps.sub_(grid.snap(steps, zero, snapped))
                torch.bmm(importance, steps.mul_(steps), out=loss)
            loss_CGm[:, gs, rs] = losses.squeeze(2)
    best = loss_CGm.mul_(scale_CGm).mul_(scale_CGm).min(0, keepdim=True).indices
    return scale_CGm.gather(0, best)[0], None if zero_CGm is None else zero_CGm.gather(0, best)[0]


def _factors(grid: Grid, width: int) -> Tensor:
    """What to try, as multiples of the scale that spans a group."""
    if grid.bits >= 8:
        return torch.linspace(1.08, 0.94, 8)  # clipping gains little here
    if grid.symmetric and width <= 128:
        # Deeper clipping scores well, but cuts large weights that rare tokens need.
        return torch.linspace(1.2, 0.85, 24)
    return torch.linspace(1.08, 0.7, 24)


def _candidates(
    w_Ggm: Tensor, grid: Grid, dtype: torch.dtype, factors_C: Tensor, negative: bool = False
) -> tuple[Tensor, Tensor | None]:
    least, most = w_Ggm.amin(1).clamp(max=0), w_Ggm.amax(1).clamp(min=0)
    span = 2 * torch.maximum(most, -least) if grid.symmetric else most - least
    scale = span / (grid.high - grid.low) * factors_C[:, None, None]
    # A group of zeros still needs a scale that survives storage and can be divided by.
    scale = scale.clamp(min=2.0**-24 if dtype == torch.float16 else 2.0**-60).to(dtype).float()
    if grid.symmetric:
        mirrored = negative and grid.kind == "int"
        return (torch.where(most > -least, -scale, scale) if mirrored else scale), None
    middle = (grid.high + grid.low) / 2 - (most + least) / 2 / scale
    return scale, middle.round_().clamp_(grid.low, grid.high)
