"""Finding a matrix's scales and codes: plainly, or with GPTQ's error feedback.

Shapes: B matrices, m rows, n columns, G groups.

Shapes: m rows, n columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from workers.compress.gptq import LocalScales, plain_gain, round_columns, unbiased
from workers.compress.grid import Grid, Quantized, nearest_float
from workers.compress.hessian import Factors, row_energy
from workers.compress.problem import (
    MasksAndScales,
    Solution,
    SolverSettings,
    masks_and_shared_scales,
)
from workers.compress.pruning import mask_of
from workers.compress.scales import min_max_scales, search_scales, shared_scales

# Weights for each thread of a CPU; on a GPU, only so that the float32 copies stay small.
_WEIGHTS_PER_THREAD = 1 << 20
_WEIGHTS_ON_GPU = 1 << 27


@dataclass(frozen=True)
class _Scales:
    step_BGm: Tensor  # what a code is multiplied by
    zero_BGm: Tensor | None
    global_B1m: Tensor | None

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
    shared: Tensor | None,
) -> _Scales:
    batch, columns, rows = w_Bnm.shape
    grid = settings.grid
    assert grid is not None
    assert (shared is not None) == grid.spans_rows, "shared scales are chosen on whole matrices"
    if shared is not None and grid.tile_rows != 1:
        return _Scales(shared, None, None)
    width = grid.group_size or columns
    w_Ggm = w_Bnm.reshape(-1, width, rows)
    overall = None if shared is None else shared.expand(-1, columns // width, -1).flatten(0, 1)
    if importance_Bn is None:
        scale, zero = min_max_scales(w_Ggm, grid, dtype, overall)
    else:
        by_group = importance_Bn.reshape(-1, width)
        scale, zero = search_scales(
            w_Ggm, by_group, grid, dtype, settings.negative_scales, overall, settings.is_gptq
        )
    zero = None if zero is None else zero.reshape(batch, -1, rows)
    return _Scales(scale.reshape(batch, -1, rows), zero, shared)


def round_plainly(
    w_Bnm: Tensor, settings: SolverSettings, dtype: torch.dtype, fixed: MasksAndScales
) -> tuple[list[Quantized], Tensor]:
    """Round to nearest. Returns the matrices, and their float32 values as a new tensor."""
    if (grid := settings.grid) is None:  # only pruned: the weights are their own codes, at scale 1
        weights = [w.T.to(dtype).contiguous() for w in w_Bnm]
        matrices = [Quantized(w, w.new_ones(len(w), 1), None) for w in weights]
        return matrices, torch.stack(weights).mT.float()
    importance = settings.importance(fixed.squares_Bn, w_Bnm.mT)
    scales = _scales(w_Bnm, importance, settings, dtype, fixed.shared_BGm)
    steps = w_Bnm.unflatten(1, (scales.step_BGm.shape[1], -1)) / scales.step_BGm[:, :, None]
    zero = None if scales.zero_BGm is None else scales.zero_BGm[:, :, None]
    grid.snap(steps, zero, steps)
    codes = (steps if zero is None else steps + zero).flatten(1, 2).to(grid.code_dtype)
    if settings.unbias and importance is not None and grid.has_free_scales:
        q_Bnm = (steps * scales.step_BGm[:, :, None]).flatten(1, 2)
        gain_Bm = plain_gain(w_Bnm, q_Bnm, importance)
        scales = replace(scales, step_BGm=scales.step_BGm * gain_Bm[:, None])
    matrices = scales.matrices(codes, dtype)
    stored_BGm = torch.stack([each.step for each in matrices]).mT
    return matrices, steps.mul_(stored_BGm[:, :, None]).flatten(1, 2)


@dataclass(frozen=True)
class Gptq:
    """Rounds any rows with error feedback, against one batch of factored Hessians.

    A column's error costs its diagonal entry if nothing makes up for it, and its pivot if later
    columns do all they can. If `guided`, the scale search takes the geometric mean of the two.
    """

    hessian_Bnn: Tensor
    factors: Factors
    settings: SolverSettings
    dtype: torch.dtype
    unbias: bool = False
    guided: bool = False

    def round(
        self, w_Bnm: Tensor, keep_Bnm: Tensor | None, fixed: MasksAndScales
    ) -> tuple[list[Quantized], Tensor, Tensor]:
        """Return the matrices, and each row's loss and energy."""
        settings, factors, grid = self.settings, self.factors, self.settings.grid
        assert grid is not None
        if settings.has_local_scales:
            matrices, error_Bnm = self.round_with_local_scales(w_Bnm, keep_Bnm, fixed)
            return matrices, *self.energies(error_Bnm, w_Bnm)
        if settings.search == "weighted":
            cost_Bn = self.hessian_Bnn.diagonal(dim1=1, dim2=2) + factors.added_B[:, None]
            if self.guided:
                cost_Bn = cost_Bn.sqrt() * factors.stored_pivots_Bn.sqrt()
            importance: Tensor | None = cost_Bn
        else:
            importance = settings.importance(None, w_Bnm.mT)
        scales = _scales(w_Bnm, importance, settings, self.dtype, fixed.shared_BGm)
        step = scales.step_BGm
        rounded = round_columns(w_Bnm, factors, step, scales.zero_BGm, grid, keep_Bnm, self.guided)
        loss_Bm = rounded.loss_Bm
        if self.unbias and grid.has_free_scales:
            gain_Bm, loss_Bm = unbiased(rounded)
            scales = replace(scales, step_BGm=step * gain_Bm[:, None])
        return scales.matrices(rounded.codes_Bnm, self.dtype), loss_Bm, rounded.energy_Bm

    def round_with_local_scales(
        self, w_Bnm: Tensor, keep_Bnm: Tensor | None, fixed: MasksAndScales
    ) -> tuple[list[Quantized], Tensor]:
        """Round to NVFP4. Returns the matrices, and their errors `w - q`."""
        overall = fixed.shared_BGm
        assert overall is not None
        codes_Bnm, step_BGm, error_Bnm = self._local.round(w_Bnm, keep_Bnm, overall)
        return _Scales(step_BGm, None, overall).matrices(codes_Bnm, self.dtype), error_Bnm

    def energies(self, error_Bnm: Tensor, w_Bnm: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's loss and energy: the squared outputs of its error and of its weight."""
        return row_energy(error_Bnm, self.hessian_Bnn), row_energy(w_Bnm, self.hessian_Bnn)

    @cached_property
    def _local(self) -> LocalScales:
        assert self.settings.grid is not None
        return LocalScales(self.hessian_Bnn, self.factors, self.settings.grid)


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
