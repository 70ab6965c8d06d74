"""The statistics of one expert's matrix."""

import torch
from torch import Tensor

from workers.compress.correction import Drift
from workers.compress.hessian import Hessian
from workers.compress.products import weighted
from workers.compress.ranges import Needs

# Every expert's statistics get this many of the block's tokens for each column, which only
# matters to an expert that has few of its own.
BORROWED_PER_COLUMN = 0.25


class ExpertSums:
    """One matrix's statistics. A token counts by how much of the expert's output is used."""

    def __init__(
        self,
        shape: tuple[int, int],
        device: torch.device,
        correct: bool,
        needs: Needs | None = None,
    ) -> None:
        self.ranges = needs.make_ranges(shape[1], device) if needs else None
        self.hessian = Hessian(shape[1], device)
        self.drift = Drift(*shape, by_outputs=False, device=device) if correct else None
        self._residual: Tensor | float = 0.0
        self.mass = torch.zeros((), device=device)

    def add(
        self, x: Tensor, weights: Tensor, original_x: Tensor | None, drift: Tensor | None = None
    ) -> None:
        if self.ranges is not None:
            self.ranges.add(x)
        weights = weights[:, None]
        x = weighted(x, weights)
        self.hessian.add(x)
        self.mass += weights.square().sum()
        if self.drift is not None and original_x is not None:
            self.drift.add_inputs(x, weighted(original_x, weights))
        if drift is not None:
            self._residual += (drift * weights).T @ x.float()

    def gradient(self, weight: Tensor, hessian: Tensor) -> Tensor:
        assert self.drift is not None
        return self.drift.gradient(weight, hessian) + self._residual

    def with_borrowed(self, per_token: Tensor | None) -> Tensor:
        """The Hessian, plus some tokens of the mean Hessian `per_token` at this one's weight."""
        own, tokens = self.hessian.matrix(), self.hessian.tokens
        if per_token is None:
            return own
        mass = float(self.mass)
        each = mass / tokens if mass > 0 else 1.0
        return own.add_(per_token, alpha=each * BORROWED_PER_COLUMN * self.hessian.columns)
