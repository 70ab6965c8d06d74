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

from workers.compress.cpu_products import linear
from workers.compress.factors import Factors
from workers.compress.gptq import Rounded
from workers.compress.products import add_matmul, as_factor

STRENGTH = 0.9  # the fraction of the least-squares step that is taken
_SHRINKAGE = 0.7
_MOST_GAIN = 1.1
_LONGEST_MOVE = 0.2  # the step's limit, as a fraction of a row's norm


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
