"""Pruning: which weights become zero, and how the others make up for them.

Shapes: B matrices, m rows, n columns.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from workers.compress.hessian import Factors

_PANEL = 128
_FEWEST_ZEROS = 0.05  # of a matrix that counts as sparse
_MOST_ROUNDED_ZEROS = 0.45  # a coarse grid rounds up to this share to zero without any pruning


@dataclass(frozen=True, kw_only=True)
class Pruning:
    """How a matrix is pruned. `sparsity` is the share of its weights that become zero."""

    method: Literal["sparsegpt", "wanda", "magnitude"]
    sparsity: float
    pattern: tuple[int, int] | None = None  # (N, M): N zeros in every M columns
    damping: float | None = None  # None: the solver's


def mask_of(weight_mn: Tensor, pruning: Pruning, squares_n: Tensor | None) -> Tensor:
    """Choose the weights to keep: by magnitude or, as in Wanda, by that times the input's norm."""
    scores = weight_mn.float().abs()
    if pruning.method != "magnitude" and squares_n is not None:
        # Among channels that were never active, the weights' magnitudes decide.
        scores *= squares_n.clamp(min=1e-12 * float(squares_n.mean()) + 1e-30).sqrt()
    if pruning.pattern is not None:
        zeros, run = pruning.pattern
        return _without_least(scores.unflatten(1, (-1, run)), zeros, -1).flatten(1)
    if pruning.method == "magnitude":
        count = round(pruning.sparsity * scores.numel())
        return _without_least(scores.flatten(), count, 0).view(scores.shape)
    return _without_least(scores, round(pruning.sparsity * scores.shape[1]), 1)


def sparsegpt(
    w_Bnm: Tensor, factors: Factors, pruning: Pruning | None, keep_Bnm: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Prune by SparseGPT (Frantar and Alistarh 2023), and return the weight and its mask.

    Columns go in their stored order, and the later ones take up each zero's error. Zeros outside
    `keep_Bnm` are given; `pruning` chooses more, equally many in each row.
    """
    columns = w_Bnm.shape[1]
    keep = torch.ones_like(w_Bnm, dtype=torch.bool) if keep_Bnm is None else keep_Bnm.clone()
    pruned = torch.empty_like(w_Bnm)
    error = torch.empty_like(w_Bnm)
    run = pruning.pattern[1] if pruning and pruning.pattern else _PANEL
    step = run * max(1, _PANEL // run)
    for start in range(0, columns, step):
        stop = min(start + step, columns)
        panel = slice(start, stop)
        unit = factors.unit_Bnn[:, panel, panel]
        identity = torch.eye(stop - start, device=unit.device).expand_as(unit)
        inverse = torch.linalg.solve_triangular(unit, identity, upper=True, unitriangular=True)
        owed = factors.unit_Bnn[:, :start, panel].mT @ error[:, :start]
        now = torch.baddbmm(w_Bnm[:, panel], inverse.mT, owed)
        kept = keep[:, panel]
        for j in range(stop - start):
            if pruning is not None and j % run == 0:
                ahead = slice(j, j + run)
                cost = now[:, ahead].square() * factors.pivots_Bn[:, panel][:, ahead, None]
                count = round(pruning.sparsity * stop) - round(pruning.sparsity * start)
                count = pruning.pattern[0] if pruning.pattern else count
                kept[:, ahead] &= _without_least(cost.masked_fill_(~kept[:, ahead], -1), count, 1)
            dropped = now[:, j : j + 1] * ~kept[:, j : j + 1]
            now[:, j:].addcmul_(inverse[:, j, j:, None], dropped, value=-1)
        pruned[:, panel] = now.masked_fill_(~kept, 0)
        error[:, panel] = w_Bnm[:, panel] - now
    return pruned, keep


def existing_mask(weight_mn: Tensor) -> Tensor | None:
    """Return the non-zero mask of a matrix that was pruned, and not merely rounded, before."""
    share = zero_share(weight_mn)
    if share < _FEWEST_ZEROS:
        return None
    if share < _MOST_ROUNDED_ZEROS:
        # Neighbours on a coarse grid repeat a few magnitudes; those of a pruned matrix do not.
        runs = weight_mn[:256, : weight_mn.shape[1] // 16 * 16].float().abs().reshape(-1, 16)
        if (runs.sort().values.diff(prepend=runs[:, :1] * 0) > 0).sum() < 0.75 * (runs > 0).sum():
            return None
    return weight_mn != 0


def zero_share(weight: Tensor) -> float:
    if weight.is_cpu and weight.dtype.itemsize == 2:
        bits = weight.view(torch.int16)  # which a CPU counts twice as fast, if it holds no -0
        weight = bits if bits.min() > torch.iinfo(torch.int16).min else weight
    return 1 - int(weight.count_nonzero()) / weight.numel()


def is_two_of_four(weight_mn: Tensor) -> bool:
    if weight_mn.shape[1] % 4:
        return False
    return bool(((weight_mn != 0).unflatten(1, (-1, 4)).sum(-1) <= 2).all())


def _without_least(scores: Tensor, count: int, dim: int) -> Tensor:
    least = scores.argsort(dim=dim, stable=True).narrow(dim, 0, count)
    return torch.ones_like(scores, dtype=torch.bool).scatter_(dim, least, False)
