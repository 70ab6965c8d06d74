"""Plain rounding of one matrix, a few rows at a time, so that every pass stays in the cache.

Shapes: m rows, n columns.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from workers.compress.grid import Grid
from workers.compress.problem import (
    MasksAndScales,
    Solution,
    SolverSettings,
    masks_and_shared_scales,
)
from workers.compress.pruning import mask_of
from workers.compress.rounding import round_plainly
from workers.compress.scales import shared_scales

# Weights for each thread of a CPU; on a GPU, only so that the float32 copies stay small.
_WEIGHTS_PER_THREAD = 1 << 20
_WEIGHTS_ON_GPU = 1 << 27


def round_to_nearest(weight_mn: Tensor, grid: Grid, dtype: torch.dtype) -> Solution:
    """Round with min-max scales stored as `dtype` and no mask, to see what a grid would lose."""
    settings = SolverSettings(grid=grid, method="rtn", search="none")
    shared = shared_scales(weight_mn, None, grid, dtype)[None] if grid.spans_rows else None
    return solve_plainly(weight_mn, settings, dtype, MasksAndScales(shared))


def round_without_data(
    weight_mn: Tensor,
    settings: SolverSettings,
    dtype: torch.dtype,
    pieces: Sequence[slice] = (slice(None),),
) -> Solution:
    """Prune and round a fused layer that sees no data. Each of `pieces` is one matrix's rows."""
    fixed = masks_and_shared_scales(weight_mn, settings, dtype, pieces)
    return solve_plainly(weight_mn, settings, dtype, fixed)


def solve_plainly(
    weight_mn: Tensor, settings: SolverSettings, dtype: torch.dtype, fixed: MasksAndScales
) -> Solution:
    """Round to nearest, with no Hessian and so no error feedback. The error is the weights'."""
    keep = None if fixed.keep_Bmn is None else fixed.keep_Bmn[0]
    if settings.pruning is not None and settings.is_sparsegpt:  # that needs a Hessian
        chosen = mask_of(weight_mn, settings.pruning, None)
        keep = chosen if keep is None else chosen & keep
    kept_mn = weight_mn if keep is None else weight_mn.masked_fill(~keep, 0)
    if settings.needs.hessian:  # a fallback: nothing is known of the inputs
        settings = replace(settings, search="none")

    def solve_rows(rows: slice) -> Solution:
        kept = kept_mn[rows].float()
        weight = kept if keep is None else weight_mn[rows].float()
        (quantized,), (rounded_nm,) = round_plainly(
            kept.T[None], settings, dtype, fixed.part(rows=rows)
        )
        loss = rounded_nm.T.sub_(weight).norm(dim=1).square_()
        return Solution(quantized, loss, weight.norm(dim=1).square_(), None)

    at_once = _WEIGHTS_PER_THREAD * torch.get_num_threads() if weight_mn.is_cpu else _WEIGHTS_ON_GPU
    height = max(1, at_once // weight_mn.shape[1])
    starts = range(0, len(weight_mn), height)
    return Solution.stack_rows([solve_rows(slice(at, at + height)) for at in starts])
