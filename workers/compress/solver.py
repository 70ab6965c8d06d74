"""From weights and statistics to quantized matrices: scales, then GPTQ or plain rounding.

Shapes: B matrices, m rows, n columns, G groups.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from workers.compress.correction import STRENGTH, Correction, moved, shrink, unbiased
from workers.compress.gptq import factorize, round_columns
from workers.compress.grid import Grid, Quantized
from workers.compress.hessian import row_energy
from workers.compress.scales import min_max_scales, search_scales


@dataclass(frozen=True, kw_only=True)
class SolverSettings:
    grid: Grid
    damping: float = 0.01
    negative_scales: bool = False


@dataclass(frozen=True)
class Solution:
    """One solved matrix. `loss / energy`, summed over rows, is its relative squared error."""

    quantized: Quantized
    loss: Tensor  # [m]
    energy: Tensor  # [m]
    damping: float | None  # None: rounded plainly
    correction: float | None = None  # the strength of the move against drift, if one was made
    idle: bool = False  # every input was zero, so there was nothing to solve for

    def rows(self, rows: slice) -> "Solution":
        quantized = self.quantized.rows(rows)
        return replace(self, quantized=quantized, loss=self.loss[rows], energy=self.energy[rows])

    @property
    def error(self) -> float:
        energy = float(self.energy.sum())
        return float(self.loss.sum()) / energy if energy > 0 else 0.0


def round_to_nearest(weight_mn: Tensor, grid: Grid, dtype: torch.dtype) -> Solution:
    """Plain rounding with min-max scales stored as `dtype`. The error is that of the weights."""
    weight = weight_mn.float()
    grouped = weight.T.unflatten(0, (-1, grid.group_size or weight.shape[1]))
    scale, zero = min_max_scales(grouped, grid, dtype)
    steps = grouped / scale[:, None]
    grid.snap(steps, None if zero is None else zero[:, None], steps)
    codes = (steps if zero is None else steps + zero[:, None]).flatten(0, 1).to(grid.code_dtype)
    quantized = _untransposed(codes, scale, zero, dtype)
    loss = (quantized.dense() - weight).square().sum(1)
    return Solution(quantized, loss, weight.square().sum(1), None)


def solve(
    weight_Bmn: Tensor,
    hessian_Bnn: Tensor,
    settings: SolverSettings,
    dtype: torch.dtype,
    correction: Correction | None = None,
) -> list[Solution]:
    """GPTQ with searched scales stored as `dtype`. The error is that of the outputs.

    Without a `correction` it is classic GPTQ. With one, the Hessians are changed in place.
    """
    grid = settings.grid
    batch, rows, columns = weight_Bmn.shape
    width = grid.group_size or columns
    if correction is not None:
        shrink(hessian_Bnn, correction.tokens)
    factors = factorize(hessian_Bnn, settings.damping)
    w_Bnm = weight_Bmn.mT.to(torch.float32).contiguous()
    strength = None
    if correction is not None and correction.gradient_Bmn is not None:
        w_Bnm, strength = moved(w_Bnm, correction.gradient_Bmn, factors).contiguous(), STRENGTH
    importance = hessian_Bnn.diagonal(dim1=1, dim2=2) + factors.added_B[:, None]
    scale, zero = search_scales(
        w_Bnm.view(-1, width, rows),
        importance.reshape(-1, width),
        grid,
        dtype,
        settings.negative_scales,
    )
    scale_BGm = scale.view(batch, -1, rows)
    zero_BGm = None if zero is None else zero.view(batch, -1, rows)
    codes_Bnm, loss_Bm = round_columns(w_Bnm, factors, scale_BGm, zero_BGm, grid)
    if correction is None:
        energy_Bm = row_energy(w_Bnm, hessian_Bnn)
    else:
        steps = codes_Bnm.float().view(batch, -1, width, rows)
        if zero_BGm is not None:
            steps -= zero_BGm[:, :, None]
        q_Bnm = steps.mul_(scale_BGm[:, :, None]).view_as(w_Bnm)
        gain_Bm, loss_Bm, energy_Bm = unbiased(w_Bnm, q_Bnm, hessian_Bnn, loss_Bm)
        scale_BGm = scale_BGm * gain_Bm[:, None]
    solutions = []
    for index, damping in enumerate(factors.damping):
        if damping is None:
            plain = round_to_nearest(weight_Bmn[index], grid, dtype)
            solutions.append(replace(plain, idle=not hessian_Bnn[index].any()))
            continue
        zero = None if zero_BGm is None else zero_BGm[index]
        quantized = _untransposed(codes_Bnm[index], scale_BGm[index], zero, dtype)
        solutions.append(Solution(quantized, loss_Bm[index], energy_Bm[index], damping, strength))
    return solutions


def _untransposed(
    codes_nm: Tensor, scale_Gm: Tensor, zero_Gm: Tensor | None, dtype: torch.dtype
) -> Quantized:
    zero = None if zero_Gm is None else zero_Gm.T.to(torch.int8).contiguous()
    return Quantized(codes_nm.T.contiguous(), scale_Gm.T.to(dtype).contiguous(), zero)
