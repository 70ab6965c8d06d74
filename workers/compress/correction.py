"""Moving a weight so that, on the compressed model's inputs, it gives the original's outputs.

With the original input `X̃`, the compressed model's `X`, and `R` the drift of the stream that the
output is added to, the weight moves by `α G (H + λ)⁻¹` with `G = (W (X̃ - X)ᵀ + Rᵀ) X`.

Shapes: B matrices, m rows, n columns.
"""

import os

import torch
from torch import Tensor

RIDGE = float(os.environ.get("X_RIDGE", 0.01))
ALPHA = float(os.environ.get("X_ALPHA", 0.6))
HALF = float(os.environ.get("X_HALF", 0.0))


class Drift:
    """The running sum behind `G`. It is not symmetric, so it is gathered on its smaller side."""

    def __init__(self, rows: int, columns: int, by_outputs: bool, device: torch.device) -> None:
        self.by_outputs = by_outputs
        self.total = torch.zeros(rows if by_outputs else columns, columns, device=device)

    def add_inputs(self, x: Tensor, original_x: Tensor) -> None:
        x = x.float()
        self.total.addmm_((original_x - x).T, x)

    def add_outputs(self, x: Tensor, wanted: Tensor) -> None:
        """`wanted` is `W X̃ + R`, which the original model's forward has mostly computed."""
        self.total.addmm_(wanted.float().T, x.float())

    def gradient(self, weight_mn: Tensor, hessian_nn: Tensor, rows: slice = slice(None)) -> Tensor:
        """`G` for some rows, of which `weight_mn` is the weight."""
        if self.by_outputs:
            return torch.addmm(self.total[rows], weight_mn.float(), hessian_nn, alpha=-1)
        return weight_mn.float() @ self.total


def strength(tokens: int, columns: int) -> float:
    """α. Least squares fits noise in proportion to columns over tokens, so few tokens get little."""
    return ALPHA * tokens / (tokens + HALF * columns) if tokens else 0.0


def corrected(
    weight_mn: Tensor, hessian_nn: Tensor, gradient_mn: Tensor, alpha: float
) -> Tensor | None:
    """The moved weight, or None if the Hessian cannot be factored."""
    damped = hessian_nn.clone()
    damped.diagonal().add_(RIDGE * hessian_nn.diagonal().mean())
    lower, info = torch.linalg.cholesky_ex(damped)
    if info:
        return None
    return torch.add(weight_mn.float(), torch.cholesky_solve(gradient_mn.T, lower).T, alpha=alpha)
