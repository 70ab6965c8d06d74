"""What must be decided on whole matrices: their pruning masks, and the scales that rows share.

Shapes: m rows, n columns.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from workers.compress.problem import Given, SolverSettings
from workers.compress.pruning import existing_mask, mask_of
from workers.compress.scales import spanning_scales


def decide(
    weight_mn: Tensor,
    pieces: list[slice],
    settings: SolverSettings,
    dtype: torch.dtype,
    squares_n: Tensor | None,
    spanning: Tensor | None = None,
) -> Given:
    """The masks and shared scales of the matrices stacked at the rows `pieces`.

    They are taken to be one fused layer, unless `spanning` already gives their scales.
    """
    keep = None
    grid = settings.grid
    for rows in pieces:
        mask = existing_mask(weight_mn[rows])
        if settings.pruning is not None and not settings.is_sparsegpt:
            chosen = mask_of(weight_mn[rows], settings.pruning, squares_n)
            mask = chosen if mask is None else chosen & mask
        if mask is not None:
            keep = torch.ones_like(weight_mn, dtype=torch.bool) if keep is None else keep
            keep[rows] = mask
    if grid is not None and grid.spans_rows and spanning is None:
        importance = settings.importance(squares_n, weight_mn)
        if grid.tile_rows in (None, 1):
            spanning = spanning_scales(weight_mn, importance, grid, dtype)
        else:  # each matrix starts its own blocks
            parts = [spanning_scales(weight_mn[rows], importance, grid, dtype) for rows in pieces]
            spanning = parts[0].new_empty(len(parts[0]), len(weight_mn))
            for rows, part in zip(pieces, parts, strict=True):
                spanning[:, rows] = part
    return Given(*(each if each is None else each[None] for each in (spanning, keep, squares_n)))


def batched(per_matrix: Iterable[Given]) -> Given:
    """One `Given` for matrices of one shape that are solved as a batch."""
    givens = list(per_matrix)
    masks = [given.keep_Bmn for given in givens if given.keep_Bmn is not None]
    spanning = [given.spanning_BGm for given in givens if given.spanning_BGm is not None]
    squares = [given.squares_Bn for given in givens if given.squares_Bn is not None]
    if masks:
        masks = [torch.ones_like(masks[0]) if g.keep_Bmn is None else g.keep_Bmn for g in givens]
    return Given(*(torch.cat(each) if each else None for each in (spanning, masks, squares)))
