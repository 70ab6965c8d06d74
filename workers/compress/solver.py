"""From weights and statistics to compressed matrices: the move against drift, masks, then GPTQ.

Shapes: B matrices, m rows, n columns, G groups.
"""

from dataclasses import replace

import torch
from torch import Tensor

from workers.compress.cholesky import Cholesky
from workers.compress.correction import STRENGTH, Correction, drift_corrected, shrink
from workers.compress.factors import factorize
from workers.compress.guided import OutputTile, round_guided
from workers.compress.plain import solve_plainly
from workers.compress.problem import MasksAndScales, Solution, SolverSettings
from workers.compress.pruning import sparsegpt
from workers.compress.rounding import Gptq, round_plainly

WEIGHTS_AT_ONCE = 1 << 28  # of one matrix; the solver holds several float32 copies of them
_TRANSPOSED_ROWS = 64


def solve(
    weight_Bmn: Tensor,
    hessian_Bnn: Tensor,
    settings: SolverSettings,
    dtype: torch.dtype,
    correction: Correction | None = None,
    fixed: MasksAndScales | None = None,
    cholesky: Cholesky | None = None,
    tiles: list[OutputTile] | None = None,
) -> list[Solution]:
    """Run GPTQ, SparseGPT or both on a batch of matrices. The error is that of their outputs.

    Args:
        weight_Bmn: The matrices, or any of their rows.
        hessian_Bnn: `XᵀX` of each one's input. With a `correction`, it is changed in place.
        settings: How they are pruned and quantized.
        dtype: The type in which float scales are stored.
        correction: Turns on shrinkage, unbiased scales and, given a gradient, drift correction.
            Without it the algorithms are the published ones.
        fixed: The masks and shared scales of these rows. A grid that `spans_rows` needs it.
        cholesky: Shares the factorization among workers.
        tiles: For guided rounding, the output-side factors of one matrix's rows. It is empty if
            the run is guided but these matrices have none.
    """
    fixed = fixed or MasksAndScales()
    if correction is not None:
        shrink(hessian_Bnn, correction.tokens)
    for_pruning = ((settings.pruning and settings.pruning.damping) or settings.damping, False)
    for_rounding = (settings.damping, settings.reorder) if settings.is_gptq else for_pruning
    run = settings.grid.group_size if settings.grid and settings.has_local_scales else None
    factors = factorize(hessian_Bnn, *for_rounding, cholesky, run or 1)
    in_order = None
    if settings.is_sparsegpt or fixed.keep_Bmn is not None:
        is_same = for_rounding == for_pruning
        in_order = factors if is_same else factorize(hessian_Bnn, *for_pruning, cholesky)
    gptq = Gptq(hessian_Bnn, factors, settings, dtype, correction is not None, tiles is not None)
    gradient_Bmn = None if correction is None else correction.gradient_Bmn

    def solve_rows(rows: slice) -> list[Solution]:
        own = fixed.part(rows=rows)
        w_Bnm = _transposed(weight_Bmn[:, rows])
        if gradient_Bmn is not None:
            w_Bnm = drift_corrected(w_Bnm, gradient_Bmn[:, rows], factors)
        dense_Bnm = w_Bnm
        keep_Bnm = None if own.keep_Bmn is None else own.keep_Bmn.mT
        if in_order is not None:
            pruning = settings.pruning if settings.is_sparsegpt else None
            w_Bnm, keep_Bnm = sparsegpt(w_Bnm, in_order, pruning, keep_Bnm)
        if not settings.is_gptq:
            matrices, rounded_Bnm = round_plainly(w_Bnm, settings, dtype, own)
        elif tiles:
            matrices, loss_Bm, energy_Bm = round_guided(gptq, w_Bnm, keep_Bnm, own, tiles)
        else:
            matrices, loss_Bm, energy_Bm = gptq.round(w_Bnm, keep_Bnm, own)
        if keep_Bnm is not None:  # the error counts from the weight before it was pruned
            if settings.is_gptq:
                rounded_Bnm = torch.stack([each.dense().T for each in matrices])
            loss_Bm, energy_Bm = gptq.energies(rounded_Bnm.sub_(dense_Bnm), dense_Bnm)
        solved = zip(matrices, loss_Bm, energy_Bm, factors.damping, strict=True)
        return [Solution(*each, None if gradient_Bmn is None else STRENGTH) for each in solved]

    _, rows, columns = weight_Bmn.shape
    height = rows if tiles else max(1, WEIGHTS_AT_ONCE // columns)
    parts = [solve_rows(slice(at, at + height)) for at in range(0, rows, height)]
    solutions = [Solution.stack_rows(list(each)) for each in zip(*parts, strict=True)]
    for at, damping in enumerate(factors.damping):
        if damping is None:
            plain = solve_plainly(weight_Bmn[at], settings, dtype, fixed.part(slice(at, at + 1)))
            solutions[at] = replace(plain, idle=not hessian_Bnn[at].any())
    return solutions


def _transposed(weight_Bmn: Tensor) -> Tensor:
    """Transpose to float32 `[B, n, m]`, which a CPU does far faster a few rows at a time."""
    w_Bnm = weight_Bmn.new_empty(weight_Bmn.mT.shape, dtype=torch.float32)
    if not weight_Bmn.is_cpu:
        return w_Bnm.copy_(weight_Bmn.mT)
    for at in range(0, weight_Bmn.shape[1], _TRANSPOSED_ROWS):
        rows = slice(at, at + _TRANSPOSED_ROWS)
        w_Bnm[..., rows] = weight_Bmn[:, rows].mT
    return w_Bnm
