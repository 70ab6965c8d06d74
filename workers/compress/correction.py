"""What the solver adds to classic GPTQ: Hessian shrinkage, drift correction and unbiased scales.

Drift is how far the compressed model's activations already are from the original's. Let `X̃` be a
layer's original input, `X` its compressed one, and `R` the drift of the residual stream that its
output is added to. Before rounding, the weight takes a least-squares step toward the original
output: along `G H⁻¹`, with `G = (W (X̃ - X)ᵀ + Rᵀ) X`.

Shapes: B matrices, m rows, n columns.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from workers.compress.gptq import Factors
from workers.compress.products import add_product, as_factor

STRENGTH = 0.9  # the fraction of the least-squares step that is taken
_SHRINKAGE = 0.7
_MOST_GAIN = 1.1
_LONGEST_MOVE = 0.2  # the step's limit, as a fraction of a row's norm


@dataclass(frozen=True)
class Correction:
    tokens: list[float]  # how many were summed into each Hessian
    gradient_Bmn: Tensor | None = None  # G, where the compressed model's activations are known


class Drift:
    """The running sum for `G`: `[m, n]` if `by_outputs`, else `[n, n]` from the inputs alone."""

    def __init__(self, rows: int, columns: int, by_outputs: bool, device: torch.device) -> None:
        self.by_outputs = by_outputs
        self.total = torch.zeros(rows if by_outputs else columns, columns, device=device)

    def add_inputs(self, x: Tensor, original_x: Tensor) -> None:
        x = as_factor(x)
        add_product(self.total, original_x - x, x)

    def add_outputs(self, x: Tensor, wanted: Tensor) -> None:
        """`wanted` is `W X̃ + R`, which the original model's forward has mostly computed."""
        add_product(self.total, wanted, x)

    def gradient(self, weight_mn: Tensor, hessian_nn: Tensor, rows: slice = slice(None)) -> Tensor:
        """`G` for some rows, of which `weight_mn` is the weight."""
        if self.by_outputs:
            return torch.addmm(self.total[rows], weight_mn.float(), hessian_nn, alpha=-1)
        return weight_mn.float() @ self.total


def shrink(h_Bnn: Tensor, tokens: list[float]) -> None:
    """Raise each diagonal in place, by about the sampling noise in the correlations.

    Otherwise GPTQ and the correction would overfit to directions that the sample happens to lack.
    """
    noise = (h_Bnn.shape[1] / h_Bnn.new_tensor(tokens).clamp(min=1)).sqrt()
    h_Bnn.diagonal(dim1=1, dim2=2).mul_(1 + _SHRINKAGE * noise[:, None])


def moved(w_Bnm: Tensor, gradient_Bmn: Tensor, factors: Factors) -> Tensor:
    """The transposed weight after the correction step. It reuses GPTQ's factorization of `H`."""
    each = torch.arange(len(w_Bnm), device=w_Bnm.device)[:, None]
    unit = factors.unit_Bnn
    step = gradient_Bmn.mT[each, factors.order_Bn]
    step = torch.linalg.solve_triangular(unit, step, upper=True, unitriangular=True)
    step /= factors.pivots_Bn[..., None]
    step = torch.linalg.solve_triangular(unit.mT, step, upper=False, unitriangular=True)
    # Limit the step: a layer with small outputs would have to change entirely to cancel the drift.
    room = _LONGEST_MOVE * w_Bnm.square().sum(1, True).sqrt() / step.square().sum(1, True).sqrt()
    share = room.nan_to_num_(0).clamp_(max=STRENGTH)
    return w_Bnm.addcmul(step[each, factors.order_Bn.argsort(dim=1)], share)


def unbiased(
    w_Bnm: Tensor, q_Bnm: Tensor, h_Bnn: Tensor, loss_Bm: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's scale gain that undoes clipping's bias toward zero, its new loss, and `wᵀHw`.

    The bias is small in one matrix, but it has the same sign in all, so it adds up.
    """
    product = h_Bnn @ w_Bnm
    energy = (product * w_Bnm).sum(1)
    overlap = product.mul_(q_Bnm).sum(1)
    gain = (energy / overlap).nan_to_num_(1).clamp_(1 / _MOST_GAIN, _MOST_GAIN)
    rounded = loss_Bm - energy + 2 * overlap  # qᵀHq
    loss = loss_Bm + (gain - 1) * (2 * (rounded - overlap) + (gain - 1) * rounded)
    return gain, loss.clamp_(min=0), energy


def plain_gain(w_Bnm: Tensor, q_Bnm: Tensor, importance_Bn: Tensor) -> Tensor:
    """The gain of `unbiased`, where only the Hessian's diagonal is known."""
    product = w_Bnm * importance_Bn[..., None]
    gain = (product * w_Bnm).sum(1) / product.mul_(q_Bnm).sum(1)
    return gain.nan_to_num_(1).clamp_(1 / _MOST_GAIN, _MOST_GAIN)
