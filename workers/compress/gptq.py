"""GPTQ from one Cholesky factorization, and what Shardline adds to the classic algorithm.

With `H = U D Uᵀ` and `U` unit upper triangular, column j is rounded from
`w_j + Σ_{i<j} (w_i - q_i) U_ij`. That is the paper's result, which it reaches through `H⁻¹`.

Shapes: B matrices, n columns, m rows, G groups. Weights are transposed, so a column is contiguous.

Drift is how far the compressed model's activations already are from the original's. Let `X̃` be a
layer's original input, `X` its compressed one, and `R` the drift of the residual stream that its
output is added to. Before rounding, the weight takes a least-squares step toward the original
output: along `G H⁻¹`, with `G = (W (X̃ - X)ᵀ + Rᵀ) X`.

Shapes: B matrices, m rows, n columns.

With 16 weights to a scale, the best one depends on just where each weight lies, and GPTQ's feedback
moves them. So groups are rounded whole, one after another, and each nearby E4M3 value is scored by
the group's own block of the Hessian. A second pass then rounds each group again, given all others.

Shapes: B matrices, G groups, g columns in a group, m rows, n columns, s columns of a strip.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from workers.compress import kernels, panels
from workers.compress.grid import Grid
from workers.compress.hessian import Factors
from workers.compress.panels import GROUP, Columns, Groups
from workers.compress.products import add_matmul, as_factor, linear

_PANEL = 64
_FEW_ROWS = 128
STRENGTH = 0.9  # the fraction of the least-squares step that is taken
_SHRINKAGE = 0.7
_MOST_GAIN = 1.1
_LONGEST_MOVE = 0.2  # the step's limit, as a fraction of a row's norm
_LOCAL_PANEL = 128  # columns that take the feedback of all others in one product
# To save memory, the Hessian is put in solving order in this many strips, or in more if it is wide.
_STRIPS = 16
_TALLEST_STRIP = 8 * _LOCAL_PANEL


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


@dataclass(frozen=True)
class Correction:
    """Turns on Hessian shrinkage, unbiased scales and, given `G`, the drift correction."""

    tokens: list[float]  # how many were summed into each Hessian
    gradient_Bmn: Tensor | None = None  # G, where the compressed model's activations are known


class Drift:
    """The running sum for `G`: `[m, n]` if `by_outputs`, else `[n, n]` from the inputs alone.

    By outputs, `G` is a small difference of two large sums, one of them `W H`. Sums of 16-bit
    products are too coarse for that. Given the `weight`, it takes the difference for each token
    instead, at the cost of one more product.
    """

    def __init__(
        self,
        rows: int,
        columns: int,
        by_outputs: bool,
        device: torch.device,
        weight: Tensor | None = None,
    ) -> None:
        self.by_outputs = by_outputs
        self.total = torch.zeros(rows if by_outputs else columns, columns, device=device)
        self._weight = weight

    def term(self, x: Tensor, partner: Tensor) -> Tensor:
        """What `total` sums against `x`. The `partner` is `X̃`, or by outputs `W X̃ + R`."""
        if not self.by_outputs:
            return partner - as_factor(x)
        return partner if self._weight is None else partner - linear(x, self._weight)

    def gradient(self, weight_mn: Tensor, hessian_nn: Tensor, rows: slice = slice(None)) -> Tensor:
        """`G` for some rows, of which `weight_mn` is the weight, as a new tensor."""
        if not self.by_outputs:
            return linear(self.total.T, weight_mn.float()).T
        gradient_nm = self.total[rows].T.clone(memory_format=torch.contiguous_format)
        if self._weight is None:
            add_matmul(gradient_nm[None], hessian_nn[None], weight_mn.float().T[None], -1)
        return gradient_nm.T


def shrink(h_Bnn: Tensor, tokens: list[float]) -> None:
    """Raise each diagonal in place, by about the sampling noise in the correlations.

    Otherwise GPTQ and the correction would overfit to directions that the sample happens to lack.
    """
    noise = (h_Bnn.shape[1] / h_Bnn.new_tensor(tokens).clamp(min=1)).sqrt()
    h_Bnn.diagonal(dim1=1, dim2=2).mul_(1 + _SHRINKAGE * noise[:, None])


def drift_corrected(w_Bnm: Tensor, gradient_Bmn: Tensor, factors: Factors) -> Tensor:
    """The transposed weight after the correction step. It reuses GPTQ's factorization of `H`."""
    step = factors.solve_in_place(factors.in_solving_order(gradient_Bmn.mT.contiguous()))
    step = factors.in_stored_order(step)
    # Limit the step: a layer with small outputs would have to change entirely to cancel the drift.
    room = _LONGEST_MOVE * w_Bnm.square().sum(1, True).sqrt() / step.square().sum(1, True).sqrt()
    share = room.nan_to_num_(0).clamp_(max=STRENGTH)
    return torch.addcmul(w_Bnm, step, share, out=step)


def unbiased(rounded: Rounded) -> tuple[Tensor, Tensor]:
    """Each row's scale gain that undoes clipping's bias toward zero, and its new loss.

    The bias is small in one matrix, but it has the same sign in all, so it adds up.
    """
    _, loss, energy, pull = rounded
    gain = (energy / (energy - pull)).nan_to_num_(1).clamp_(1 / _MOST_GAIN, _MOST_GAIN)
    more = gain - 1
    # The new error is `gain Δ - more w`.
    loss = gain * (gain * loss - 2 * more * pull) + more * more * energy
    return gain, loss.clamp_(min=0)


def plain_gain(w_Bnm: Tensor, q_Bnm: Tensor, importance_Bn: Tensor) -> Tensor:
    """The gain of `unbiased`, where only the Hessian's diagonal is known."""
    product = w_Bnm * importance_Bn[..., None]
    gain = (product * w_Bnm).sum(1) / product.mul_(q_Bnm).sum(1)
    return gain.nan_to_num_(1).clamp_(1 / _MOST_GAIN, _MOST_GAIN)


class LocalScales:
    """Rounds any rows against one batch of Hessians, whose groups' blocks are prepared once.

    The `factors` must have each group's columns side by side.
    """

    def __init__(self, hessian_Bnn: Tensor, factors: Factors, grid: Grid) -> None:
        assert grid.group_size == GROUP
        self._hessian_Bnn = hessian_Bnn
        self._factors = factors
        self.grid = grid
        self._each_B1 = torch.arange(len(hessian_Bnn), device=hessian_Bnn.device)[:, None]
        self._lower_Bnn = factors.unit_Bnn.mT.contiguous()  # as it is stored, so this is no copy
        by_group = self._lower_Bnn.unflatten(2, (-1, GROUP)).unflatten(1, (-1, GROUP))
        lower_BGgg = by_group.diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2).contiguous()
        pivots_BG1g = factors.pivots_Bn.unflatten(1, (-1, 1, GROUP))
        self._own_BGgg = lower_BGgg.mT * pivots_BG1g @ lower_BGgg
        stored_BGg1 = factors.order_Bn.unflatten(1, (-1, GROUP, 1))
        damped_BGgg = hessian_Bnn[self._each_B1[..., None, None], stored_BGg1, stored_BGg1.mT]
        damped_BGgg.diagonal(dim1=2, dim2=3).add_(factors.added_B[:, None, None])
        self._inverse_BGgg = torch.linalg.inv_ex(damped_BGgg).inverse.contiguous()

    def round(
        self, w_Bnm: Tensor, keep_Bnm: Tensor | None, global_B1m: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The codes `[B, n, m]`, their steps `[B, G, m]` and the errors `w - q`."""
        factors = self._factors
        error_Bnm = factors.in_solving_order(w_Bnm)
        work = Groups(
            grid=self.grid,
            global_B1m=global_B1m.contiguous(),
            keep_Bnm=None if keep_Bnm is None else factors.in_solving_order(keep_Bnm),
            lower_Bnn=self._lower_Bnn,
            own_BGgg=self._own_BGgg,
            inverse_BGgg=self._inverse_BGgg,
            error_Bnm=error_Bnm,
            codes_Bnm=error_Bnm.clone(),
            step_BGm=torch.empty_like(error_Bnm[:, ::GROUP]),
        )
        rounder = kernels.for_device(w_Bnm.device) or panels
        for panel in fed_panels(work.codes_Bnm, error_Bnm, self._lower_Bnn, _LOCAL_PANEL):
            rounder.round_groups(work, panel)
        for panel, hessian_Bpn in self._damped_panels():
            rounder.refine_groups(work, panel, hessian_Bpn, torch.bmm(hessian_Bpn, error_Bnm))
        codes_Bnm = work.codes_Bnm.to(self.grid.code_dtype).view(torch.int8)
        step_BGm = work.step_BGm[self._each_B1, factors.places_Bn[:, ::GROUP] // GROUP]
        del work
        codes_Bnm = factors.in_stored_order(codes_Bnm).view(self.grid.code_dtype)
        return codes_Bnm, step_BGm, factors.in_stored_order(error_Bnm)

    def _damped_panels(self) -> Iterator[tuple[slice, Tensor]]:
        """Each panel, with its rows of the damped Hessian in solving order."""
        order_Bn = self._factors.order_Bn
        columns = order_Bn.shape[1]
        height = min(_TALLEST_STRIP, -(-columns // (_STRIPS * _LOCAL_PANEL)) * _LOCAL_PANEL)
        for first in range(0, columns, height):
            strip_Bsn = self._hessian_Bnn[self._each_B1, order_Bn[:, first : first + height]]
            strip_Bsn = strip_Bsn.gather(2, order_Bn[:, None].expand_as(strip_Bsn))
            strip_Bsn.diagonal(first, 1, 2).add_(self._factors.added_B[:, None])
            for number, part in enumerate(strip_Bsn.split(_LOCAL_PANEL, 1)):
                start = first + number * _LOCAL_PANEL
                yield slice(start, start + part.shape[1]), part
