"""The Cholesky factorization: whole, or by panels that several workers share."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# Gives the lower factor, with a NaN on its diagonal if there is none. It may overwrite its input.
Cholesky = Callable[[Tensor], Tensor]
PANEL = 512


def whole(a_nn: Tensor) -> Tensor:
    lower, info = torch.linalg.cholesky_ex(a_nn)
    lower.diagonal().masked_fill_(info != 0, torch.nan)
    return lower


@dataclass(frozen=True)
class ByPanels:
    """Panels of rows are dealt round `size` workers, who all have the matrix and get the factor.

    A panel goes through the same operations whoever owns it, so the bits do not depend on `size`.
    """

    rank: int = 0
    size: int = 1
    broadcast: Callable[[Tensor, int], None] = lambda tensor, root: None

    def __call__(self, a_nn: Tensor) -> Tensor:
        starts = range(0, len(a_nn), PANEL)
        for number, start in enumerate(starts):
            stop = min(start + PANEL, len(a_nn))
            rows = a_nn[start:stop, start:]
            panel = rows.new_empty(rows.shape)
            if number % self.size == self.rank:
                corner = whole(rows[:, : stop - start])
                panel.copy_(torch.linalg.solve_triangular(corner, rows, upper=False))
                panel[:, : stop - start] = corner.T
            self.broadcast(panel, number % self.size)
            rows.copy_(panel)
            for later in starts[self.rank :: self.size]:
                if later > start:
                    part = panel[:, later - start :]
                    a_nn[later : later + PANEL, later:].addmm_(part[:, :PANEL].T, part, alpha=-1)
        return a_nn.triu_().T
