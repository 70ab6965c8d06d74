"""Kernel launchers, with the signatures of `gptq._round_panel` and `scales._score`."""

from typing import Any

import torch
import triton
from torch import Tensor

from workers.compress.grid import FLOATS, Grid
from workers.compress.kernels import code

PANEL_ROWS = 32
SCORE_ROWS = 64
OPTIONS = {"enable_fp_fusion": True}  # its default differs between versions of Triton


def grid_arguments(grid: Grid) -> dict[str, Any]:
    _, mantissa, normal = FLOATS[grid.bits] if grid.kind == "float" else (0, 0, 1.0)
    return {"low": grid.low, "high": grid.high, "normal": normal, "MANTISSA": mantissa}


def round_panel(
    target: Tensor,
    error: Tensor,
    feedback: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    grid: Grid,
    keep: Tensor | None = None,
) -> Tensor:
    batch, columns, rows = target.shape
    aims = target.contiguous()
    misses = error if error[0].is_contiguous() else error.contiguous()
    steps = torch.empty_like(aims)
    given = (feedback, scale, scale if zero is None else zero, scale if keep is None else keep)
    code.round_panel[(triton.cdiv(rows, PANEL_ROWS), batch)](
        aims,
        misses,
        *(each.contiguous() for each in given),
        steps,
        columns,
        rows,
        misses.stride(0),
        **grid_arguments(grid),
        ZERO=zero is not None,
        KEEP=keep is not None,
        PANEL=triton.next_power_of_2(columns),
        ROWS=PANEL_ROWS,
        **OPTIONS,
    )
    for tensor, result in ((target, aims), (error, misses)):
        if result is not tensor:
            tensor.copy_(result)
    return steps


def score(
    w_Ggm: Tensor, importance_Gg: Tensor, scale_CGm: Tensor, zero_CGm: Tensor | None, grid: Grid
) -> Tensor:
    groups, width, rows = w_Ggm.shape
    loss_CGm = w_Ggm.new_empty(scale_CGm.shape)
    given = (w_Ggm, importance_Gg, scale_CGm, scale_CGm if zero_CGm is None else zero_CGm)
    code.score[(groups * triton.cdiv(rows, SCORE_ROWS),)](
        *(each.contiguous() for each in given),
        loss_CGm,
        len(scale_CGm),
        groups,
        width,
        rows,
        **grid_arguments(grid),
        ZERO=zero_CGm is not None,
        CANDIDATES=triton.next_power_of_2(len(scale_CGm)),
        ROWS=SCORE_ROWS,
        **OPTIONS,
    )
    return loss_CGm
