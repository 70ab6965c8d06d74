"""GPTQ from one Cholesky factorization and no inverse, for a batch of matrices.

With `H = U D Uᵀ` and `U` unit upper triangular, column j is rounded from
`w_j + Σ_{i<j} (w_i - q_i) U_ij`. That is the paper's result, which it reaches through `H⁻¹`.

Shapes: B matrices, n columns, m rows, G groups. Weights are transposed, so a column is contiguous.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from workers.compress import kernels, panels
from workers.compress.factors import Factors
from workers.compress.grid import Grid
from workers.compress.panels import Columns
from workers.compress.products import add_matmul

_PANEL = 64
_FEW_ROWS = 128


class Rounded(NamedTuple):
    """GPTQ's codes in stored order, and three products for each row, where `Δ = w - q`."""

    codes_Bnm: Tensor
    loss_Bm: Tensor  # ΔᵀHΔ
    energy_Bm: Tensor  # wᵀHw
    pull_Bm: Tensor  # wᵀHΔ


def round_columns(
    w_Bnm: Tensor,
    factors: Factors,
    scale_BGm: Tensor,
    zero_BGm: Tensor | None,
    grid: Grid,
    keep_Bnm: Tensor | None = None,
    guided: bool = False,
) -> Rounded:
    """Round each matrix onto its scales, with every column's error fed to the later ones.

    Where `keep_Bnm` is false the weight is rounded to zero, and later columns make up for that.
    """
    w_Bnm = factors.in_solving_order(w_Bnm)
    work = Columns(
        grid=grid,
        order_Bn=factors.order_Bn.contiguous(),
        scale_BGm=scale_BGm.contiguous(),
        zero_BGm=None if zero_BGm is None else zero_BGm.contiguous(),
        keep_Bnm=None if keep_Bnm is None else keep_Bnm.contiguous(),
        lower_Bnn=factors.unit_Bnn.mT.contiguous(),  # as it is stored, so this is no copy
        error_Bnm=w_Bnm.clone(),
        missed_Bnm=w_Bnm.clone(),
        codes_Bnm=torch.empty_like(w_Bnm, dtype=grid.code_dtype),
        narrow=guided and w_Bnm.shape[2] <= _FEW_ROWS,
    )
    fused = kernels.for_grid(grid, w_Bnm.device)
    width = _PANEL if fused is None else fused.PANEL
    for panel in fed_panels(work.missed_Bnm, work.error_Bnm, work.lower_Bnn, width):
        (fused or panels).round_panel(work, panel)
    codes_Bnm = factors.in_stored_order(work.codes_Bnm.view(torch.int8)).view(grid.code_dtype)
    return Rounded(codes_Bnm, *_products(w_Bnm, work.error_Bnm, work.missed_Bnm, factors))


def fed_panels(
    target_Bnm: Tensor, error_Bnm: Tensor, lower_Bnn: Tensor, width: int
) -> Iterator[slice]:
    """Yield each panel once its targets have the errors of all earlier ones, by one product.

    A run of 2^k panels feeds the next 2^k at once, so most of the work is in large products.
    """
    columns = target_Bnm.shape[1]
    for number, start in enumerate(range(0, columns, width)):
        if reach := (number & -number) * width:
            done = slice(start - reach, start)
            ahead = slice(start, start + reach)
            add_matmul(target_Bnm[:, ahead], lower_Bnn[:, ahead, done], error_Bnm[:, done])
        yield slice(start, min(start + width, columns))


def _products(
    w_Bnm: Tensor, error_Bnm: Tensor, missed_Bnm: Tensor, factors: Factors
) -> tuple[Tensor, Tensor, Tensor]:
    """`ΔᵀHΔ`, `wᵀHw` and `wᵀHΔ` without the damping. It overwrites its three matrices.

    What the columns missed their targets by is `UᵀΔ`, so only `Uᵀw` is left to compute.
    """
    aims_Bnm = factors.times_unit(w_Bnm)
    pivots_B1n = factors.pivots_Bn[:, None]

    def undamped(factored_Bnm: Tensor, plain_Bnm: Tensor) -> Tensor:
        damping_Bm = factors.added_B[:, None] * plain_Bnm.sum(1)
        return (pivots_B1n @ factored_Bnm).squeeze(1) - damping_Bm

    pull_Bm = undamped(aims_Bnm * missed_Bnm, w_Bnm * error_Bnm)
    loss_Bm = undamped(missed_Bnm.square_(), error_Bnm.square_())
    energy_Bm = undamped(aims_Bnm.square_(), w_Bnm.square_())
    return loss_Bm.clamp_(min=0), energy_Bm.clamp_(min=0), pull_Bm
