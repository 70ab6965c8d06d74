"""The search for scales and zero points, among the candidates that a grid offers.

Shapes: C candidates, G groups, g columns in a group, m rows, n columns. Weights are transposed, as
the solver has them.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from workers.compress import kernels
from workers.compress.grid import MANY_FACTORS, Grid

_NARROW_GROUP = 32
# The largest group's E4M3 scale. It is below 448 to leave room for the search and the correction.
_LARGEST_LOCAL = 256.0


def search_scales(
    w_Ggm: Tensor,
    importance_Gg: Tensor | None,
    grid: Grid,
    dtype: torch.dtype,
    negative: bool = False,
    global_Gm: Tensor | None = None,
    coarse: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Return the scales `[G, m]` and zero points with the least importance-weighted squared error.

    Without an importance there is no search, and they span each group. Each candidate is scored as
    it would be stored. `dtype`, `negative` and `global_Gm` are those of `Grid.candidate_scales`.

    A `coarse` search tries every third candidate, and then the two beside the best. It may miss a
    scale that happens to fit the weights, which is no loss if GPTQ then moves them.
    """
    extremes = _extremes(w_Ggm)
    if importance_Gg is None:
        one = w_Ggm.new_ones(1, 1, 1)
        scale, zero = grid.candidate_scales(*extremes, one, dtype, global_Gm=global_Gm)
        return scale[0], None if zero is None else zero[0]
    score = kernels.for_grid(grid, w_Ggm.device).score

    def scored(factors_CGm: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        scale, zero = grid.candidate_scales(*extremes, factors_CGm, dtype, negative, global_Gm)
        return score(w_Ggm, importance_Gg, scale, zero, grid), scale, zero

    factors_C11 = _factors(grid, w_Ggm.shape[1], w_Ggm.device)
    if coarse and len(factors_C11) == MANY_FACTORS:
        thirds_C3 = factors_C11.view(-1, 3)
        loss, scale, zero = scored(factors_C11[1::3])
        loss, best = loss.min(0, keepdim=True)
        beside = scored(thirds_C3.T[::2, best[0]])
        loss = torch.cat([loss, beside[0]])
        scale = torch.cat([scale.gather(0, best), beside[1]])
        if zero is not None and beside[2] is not None:
            zero = torch.cat([zero.gather(0, best), beside[2]])
    else:
        loss, scale, zero = scored(factors_C11)
    best = loss.min(0, keepdim=True).indices
    return scale.gather(0, best)[0], None if zero is None else zero.gather(0, best)[0]


def shared_scales(
    weight_mn: Tensor, importance_n: Tensor | None, grid: Grid, dtype: torch.dtype
) -> Tensor:
    """Return the scales that rows share, repeated for each: `[G, m]`, or a global `[1, m]`.

    With an importance, the scales of a tensor or of its blocks are searched.
    """
    rows, columns = weight_mn.shape
    if grid.has_global_scale:
        largest = torch.stack(weight_mn.aminmax()).abs().amax().float()
        return grid.global_scale(largest, _LARGEST_LOCAL).expand(1, rows)
    height = min(grid.tile_rows or rows, rows)
    width = grid.group_size or columns
    w_Ggm = weight_mn.T.unflatten(0, (-1, width))

    def by_tile(values: Tensor) -> Tensor:
        return F.pad(values, (0, -rows % height)).unflatten(-1, (-1, height))

    def by_row(values: Tensor) -> Tensor:
        return values.repeat_interleave(height, -1)[..., :rows]

    least, most = _extremes(w_Ggm)
    most = by_row(by_tile(torch.maximum(most, -least).float()).amax(-1))
    if importance_n is None:
        return grid.candidate_scales(-most, most, most.new_ones(1, 1, 1), dtype)[0][0]
    factors = _factors(grid, width * height, most.device)
    scale_CGm, _ = grid.candidate_scales(-most, most, factors, dtype)
    score = kernels.for_grid(grid, most.device).score
    loss_CGm = score(w_Ggm.float(), importance_n.view(-1, width), scale_CGm, None, grid)
    return scale_CGm.gather(0, by_row(by_tile(loss_CGm).sum(-1).argmin(0, keepdim=True)))[0]


@cache
def _factors(grid: Grid, width: int, device: torch.device) -> Tensor:
    """The grid's search factors as `[C, 1, 1]`, kept on the device since a copy would sync."""
    return grid.search_factors(width).view(-1, 1, 1).to(device)


def _extremes(w_Ggm: Tensor) -> tuple[Tensor, Tensor]:
    """Return the least and the greatest weight of each group, widened to include zero."""
    width = w_Ggm.shape[1]
    w_mGg = w_Ggm.permute(2, 0, 1)
    if w_Ggm.is_cpu and width <= _NARROW_GROUP and w_mGg.is_contiguous():
        # torch reduces so short a last dimension several times more slowly than it pools it.
        w_mn = w_mGg.flatten(1)
        least, most = -F.max_pool1d(-w_mn, width).T, F.max_pool1d(w_mn, width).T
    else:
        least, most = w_Ggm.amin(1), w_Ggm.amax(1)
    return least.clamp(max=0), most.clamp(min=0)
