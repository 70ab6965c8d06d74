"""From weights and statistics to compressed matrices: masks, scales, then GPTQ or plain rounding.

Shapes: B matrices, m rows, n columns, G groups.
"""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from workers.compress.cholesky import Cholesky, whole
from workers.compress.correction import STRENGTH, Correction, moved, plain_gain, shrink, unbiased
from workers.compress.gptq import Factors, factorize, round_columns
from workers.compress.grid import Grid, Quantized, nearest_float
from workers.compress.hessian import row_energy
from workers.compress.inputs import InputGrid
from workers.compress.pruning import Pruning, mask_of, sweep
from workers.compress.ranges import Needs
from workers.compress.scales import min_max_scales, search_scales, spanning_scales

Search = Literal["none", "mse", "weighted"]


@dataclass(frozen=True, kw_only=True)
class SolverSettings:
    """How one matrix is pruned and quantized."""

    grid: Grid | None  # None: it is only pruned
    damping: float = 0.01
    negative_scales: bool = False
    method: Literal["gptq", "rtn"] = "gptq"
    search: Search = "weighted"  # by the inputs' energy
    reorder: bool = True
    unbias: bool = False  # after plain rounding; with GPTQ, that is part of the correction
    pruning: Pruning | None = None
    inputs: InputGrid | None = None

    @property
    def label(self) -> str | None:
        """Such as `int4`, or `nvfp4, inputs nvfp4`."""
        if self.grid is None or self.inputs is None:
            return self.grid.label if self.grid else None
        return f"{self.grid.label}, inputs {self.inputs.grid.label}"

    @property
    def is_gptq(self) -> bool:
        return self.grid is not None and self.method == "gptq"

    @property
    def is_sparsegpt(self) -> bool:
        return self.pruning is not None and self.pruning.method == "sparsegpt"

    @property
    def needs(self) -> Needs:
        weighted = self.grid is not None and self.search == "weighted"
        from_hessian = self.is_gptq and self.grid is not None and self.grid.tile_rows == 1
        wanda = self.pruning is not None and self.pruning.method == "wanda"
        own = Needs(self.is_gptq or self.is_sparsegpt, wanda or (weighted and not from_hessian))
        return own if self.inputs is None else own | self.inputs.needs

    def importance(self, squares: Tensor | None, like: Tensor) -> Tensor | None:
        """Each column's weight in the scale search, if there is one. `like` gives the shape."""
        if self.search == "none":
            return None
        if self.search == "mse" or squares is None:
            return torch.ones_like(like[..., 0, :], dtype=torch.float32)
        return squares + self.damping * squares.mean(-1, keepdim=True) + 1e-30


@dataclass(frozen=True)
class Given:
    """What is decided for whole matrices, before their rows are split among ranks."""

    spanning_BGm: Tensor | None = None  # from `spanning_scales`
    keep_Bmn: Tensor | None = None  # false where a weight must be zero
    squares_Bn: Tensor | None = None  # Σx² of each input channel

    def part(self, matrices: slice = slice(None), rows: slice = slice(None)) -> "Given":
        return Given(
            None if self.spanning_BGm is None else self.spanning_BGm[matrices, :, rows],
            None if self.keep_Bmn is None else self.keep_Bmn[matrices, rows],
            None if self.squares_Bn is None else self.squares_Bn[matrices],
        )


@dataclass(frozen=True)
class Solution:
    """One solved matrix. `loss / energy`, summed over rows, is its relative squared error."""

    quantized: Quantized
    loss: Tensor  # [m]
    energy: Tensor  # [m]
    damping: float | None  # None: no Hessian was factored
    correction: float | None = None  # the strength of the drift correction, if there was one
    idle: bool = False  # every input was zero, so there was nothing to solve for
    kept: bool = False  # the codes and scales are the source's own

    @staticmethod
    def from_source(quantized: Quantized) -> "Solution":
        nothing = torch.zeros(len(quantized.codes), device=quantized.codes.device)
        return Solution(quantized, nothing, nothing, None, kept=True)

    def rows(self, rows: slice) -> "Solution":
        quantized = self.quantized.rows(rows)
        return replace(self, quantized=quantized, loss=self.loss[rows], energy=self.energy[rows])

    @staticmethod
    def stack_rows(parts: "list[Solution]") -> "Solution":
        return replace(
            parts[0],
            quantized=Quantized.stack_rows([part.quantized for part in parts]),
            loss=torch.cat([part.loss for part in parts]),
            energy=torch.cat([part.energy for part in parts]),
        )

    @property
    def error(self) -> float:
        energy = float(self.energy.sum())
        return float(self.loss.sum()) / energy if energy > 0 else 0.0


def round_to_nearest(weight_mn: Tensor, grid: Grid, dtype: torch.dtype) -> Solution:
    """Plain rounding with min-max scales stored as `dtype`. The error is that of the weights."""
    return solve_plainly(weight_mn, SolverSettings(grid=grid, method="rtn", search="none"), dtype)


def solve_plainly(
    weight_mn: Tensor, settings: SolverSettings, dtype: torch.dtype, given: Given | None = None
) -> Solution:
    """Round to nearest, with no Hessian and so no error feedback. The error is the weights'."""
    weight = weight_mn.float()
    given = given or Given()
    keep = None if given.keep_Bmn is None else given.keep_Bmn[0]
    if settings.pruning is not None and (settings.is_sparsegpt or keep is None):
        chosen = mask_of(weight, settings.pruning, None)
        keep = chosen if keep is None else chosen & keep
    kept = weight if keep is None else weight.masked_fill(~keep, 0)
    if settings.needs.hessian:  # a fallback: nothing is known of the inputs
        settings = replace(settings, search="none")
    (quantized,) = _rounded_plainly(kept.T[None], settings, dtype, given)
    loss = (quantized.dense() - weight).square().sum(1)
    return Solution(quantized, loss, weight.square().sum(1), None)


def solve(
    weight_Bmn: Tensor,
    hessian_Bnn: Tensor,
    settings: SolverSettings,
    dtype: torch.dtype,
    correction: Correction | None = None,
    given: Given | None = None,
    cholesky: Cholesky = whole,
) -> list[Solution]:
    """GPTQ, SparseGPT or both, with scales stored as `dtype`. The error is that of the outputs.

    Without a `correction` they are the classic ones. With one, the Hessians are changed in place.
    """
    given = given or Given()
    if correction is not None:
        shrink(hessian_Bnn, correction.tokens)
    for_pruning = ((settings.pruning and settings.pruning.damping) or settings.damping, False)
    for_rounding = (settings.damping, settings.reorder) if settings.is_gptq else for_pruning
    factors = factorize(hessian_Bnn, *for_rounding, cholesky)
    w_Bnm = weight_Bmn.mT.to(torch.float32).contiguous()
    strength = None
    if correction is not None and correction.gradient_Bmn is not None:
        w_Bnm = moved(w_Bnm, correction.gradient_Bmn, factors).contiguous()
        strength = STRENGTH
    dense_Bnm = w_Bnm
    keep_Bnm = None if given.keep_Bmn is None else given.keep_Bmn.mT
    if settings.is_sparsegpt or keep_Bnm is not None:
        in_order = factors
        if for_rounding != for_pruning:
            in_order = factorize(hessian_Bnn, *for_pruning, cholesky)
        pruning = settings.pruning if settings.is_sparsegpt else None
        w_Bnm, keep_Bnm = sweep(w_Bnm, in_order, pruning, keep_Bnm)
        del in_order
    if settings.is_gptq:
        matrices, loss_Bm, energy_Bm = _gptq(
            w_Bnm, keep_Bnm, hessian_Bnn, factors, settings, dtype, given, correction is not None
        )
    else:
        matrices = _rounded_plainly(w_Bnm, settings, dtype, given)
    if keep_Bnm is not None:
        missed_Bnm = torch.stack([each.dense().T for each in matrices]).sub_(dense_Bnm)
        loss_Bm, energy_Bm = (row_energy(each, hessian_Bnn) for each in (missed_Bnm, dense_Bnm))
    solutions = []
    for at, damping in enumerate(factors.damping):
        if damping is None:
            plain = solve_plainly(weight_Bmn[at], settings, dtype, given.part(slice(at, at + 1)))
            solutions.append(replace(plain, idle=not hessian_Bnn[at].any()))
        else:
            solutions.append(Solution(matrices[at], loss_Bm[at], energy_Bm[at], damping, strength))
    return solutions


@dataclass(frozen=True)
class _Scales:
    step_BGm: Tensor  # what a code is multiplied by
    zero_BGm: Tensor | None
    global_B1m: Tensor | None

    def steps(self, codes_Bnm: Tensor) -> Tensor:
        """`code - zero point`, as `[B, G, columns of a group, m]`."""
        steps = codes_Bnm.float().unflatten(1, (self.step_BGm.shape[1], -1))
        return steps if self.zero_BGm is None else steps.sub_(self.zero_BGm[:, :, None])

    def matrices(self, codes_Bnm: Tensor, dtype: torch.dtype) -> list[Quantized]:
        overall = self.global_B1m
        scale = self.step_BGm if overall is None else nearest_float(self.step_BGm * overall, 8)
        return [
            Quantized(
                codes.T.contiguous(),
                scale[at].T.to(dtype).contiguous(),
                None if self.zero_BGm is None else self.zero_BGm[at].T.to(torch.int8).contiguous(),
                None if overall is None else overall[at].T.contiguous(),
            )
            for at, codes in enumerate(codes_Bnm)
        ]


def _scales(
    w_Bnm: Tensor,
    importance_Bn: Tensor | None,
    settings: SolverSettings,
    dtype: torch.dtype,
    spanning: Tensor | None,
) -> _Scales:
    batch, columns, rows = w_Bnm.shape
    grid = settings.grid
    assert grid is not None
    if grid.spans_rows and spanning is None:
        weights = [None] * batch if importance_Bn is None else importance_Bn
        pairs = zip(w_Bnm, weights, strict=True)
        spanning = torch.stack([spanning_scales(w.T, each, grid, dtype) for w, each in pairs])
    if grid.tile_rows != 1:
        assert spanning is not None
        return _Scales(spanning, None, None)
    width = grid.group_size or columns
    w_Ggm = w_Bnm.reshape(-1, width, rows)
    overall = None if spanning is None else spanning.expand(-1, columns // width, -1).flatten(0, 1)
    if importance_Bn is None:
        scale, zero = min_max_scales(w_Ggm, grid, dtype, overall)
    else:
        by_group = importance_Bn.reshape(-1, width)
        scale, zero = search_scales(w_Ggm, by_group, grid, dtype, settings.negative_scales, overall)
    zero = None if zero is None else zero.view(batch, -1, rows)
    return _Scales(scale.view(batch, -1, rows), zero, spanning)


def _rounded_plainly(
    w_Bnm: Tensor, settings: SolverSettings, dtype: torch.dtype, given: Given
) -> list[Quantized]:
    if (grid := settings.grid) is None:  # only pruned: the weights are their own codes, at scale 1
        weights = (w.T.to(dtype).contiguous() for w in w_Bnm)
        return [Quantized(w, w.new_ones(len(w), 1), None) for w in weights]
    importance = settings.importance(given.squares_Bn, w_Bnm.mT)
    scales = _scales(w_Bnm, importance, settings, dtype, given.spanning_BGm)
    steps = w_Bnm.unflatten(1, (scales.step_BGm.shape[1], -1)) / scales.step_BGm[:, :, None]
    zero = None if scales.zero_BGm is None else scales.zero_BGm[:, :, None]
    grid.snap(steps, zero, steps)
    codes = (steps if zero is None else steps + zero).flatten(1, 2).to(grid.code_dtype)
    if settings.unbias and importance is not None and grid.has_free_scales:
        q_Bnm = steps.mul_(scales.step_BGm[:, :, None]).flatten(1, 2)
        gain_Bm = plain_gain(w_Bnm, q_Bnm, importance)
        scales = replace(scales, step_BGm=scales.step_BGm * gain_Bm[:, None])
    return scales.matrices(codes, dtype)


def _gptq(
    w_Bnm: Tensor,
    keep_Bnm: Tensor | None,
    hessian_Bnn: Tensor,
    factors: Factors,
    settings: SolverSettings,
    dtype: torch.dtype,
    given: Given,
    unbias: bool,
) -> tuple[list[Quantized], Tensor, Tensor]:
    """The matrices, with each row's loss and energy."""
    grid = settings.grid
    assert grid is not None
    if settings.search == "weighted":
        importance: Tensor | None = hessian_Bnn.diagonal(dim1=1, dim2=2) + factors.added_B[:, None]
    else:
        importance = settings.importance(None, w_Bnm.mT)
    scales = _scales(w_Bnm, importance, settings, dtype, given.spanning_BGm)
    step = scales.step_BGm
    codes_Bnm, loss_Bm = round_columns(w_Bnm, factors, step, scales.zero_BGm, grid, keep_Bnm)
    if unbias and grid.has_free_scales:
        q_Bnm = scales.steps(codes_Bnm).mul_(step[:, :, None]).view_as(w_Bnm)
        gain_Bm, loss_Bm, energy_Bm = unbiased(w_Bnm, q_Bnm, hessian_Bnn, loss_Bm)
        scales = replace(scales, step_BGm=step * gain_Bm[:, None])
    else:
        energy_Bm = row_energy(w_Bnm, hessian_Bnn)
    return scales.matrices(codes_Bnm, dtype), loss_Bm, energy_Bm
