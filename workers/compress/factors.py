"""Damped Hessians as `U D Uᵀ`, with `U` unit upper triangular, and what is computed from that.

Shapes: B matrices, n columns, m rows. Weights are transposed, so a column is contiguous.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from workers.compress.cholesky import Cholesky
from workers.compress.hessian import strips
from workers.compress.products import add_matmul

DAMPING_STEPS = (1, 10, 100)


@dataclass(frozen=True)
class Factors:
    """Damped Hessians, factored with their columns in solving order."""

    order_Bn: Tensor  # columns by falling diag(H), or as they are stored
    unit_Bnn: Tensor  # U
    pivots_Bn: Tensor  # D
    added_B: Tensor  # what damping added to the diagonal
    damping: list[float | None]  # as a fraction of the mean diagonal; None where every step failed

    @cached_property
    def places_Bn(self) -> Tensor:
        """Where each stored column is in the solving order."""
        return self.order_Bn.argsort(dim=1)

    @cached_property
    def stored_pivots_Bn(self) -> Tensor:
        """`D`, with the columns in their stored order."""
        return self.pivots_Bn.gather(1, self.places_Bn)

    def in_solving_order(self, stored_Bnm: Tensor) -> Tensor:
        return _columns_at(stored_Bnm, self.order_Bn)

    def in_stored_order(self, solved_Bnm: Tensor) -> Tensor:
        return _columns_at(solved_Bnm, self.places_Bn)

    def times_unit(self, w_Bnm: Tensor) -> Tensor:
        """`Uᵀw` in solving order, for half the operations of a full product."""
        product = torch.zeros_like(w_Bnm)
        for start, stop in strips(w_Bnm.shape[1], w_Bnm.device):
            above = self.unit_Bnn[:, :stop, start:stop]
            add_matmul(product[:, start:stop], above.mT, w_Bnm[:, :stop])
        return product

    def solve_in_place(self, b_Bnm: Tensor) -> Tensor:
        """`H⁻¹b` in solving order. It goes by strips, so that nearly all of it is products."""
        unit = self.unit_Bnn
        spans = [slice(*pair) for pair in strips(b_Bnm.shape[1], b_Bnm.device)]
        inverses = [_inverse(unit[:, each, each]) for each in spans]
        for own, inverse in zip(spans[::-1], inverses[::-1], strict=True):
            after = slice(own.stop, None)
            rest = add_matmul(b_Bnm[:, own], unit[:, own, after], b_Bnm[:, after], -1)
            rest.copy_(inverse @ rest)
        b_Bnm /= self.pivots_Bn[..., None]
        for own, inverse in zip(spans, inverses, strict=True):
            before = slice(own.start)
            rest = add_matmul(b_Bnm[:, own], unit[:, before, own].mT, b_Bnm[:, before], -1)
            rest.copy_(inverse.mT @ rest)
        return b_Bnm


def factorize(
    h_Bnn: Tensor,
    damping: float,
    reorder: bool = True,
    cholesky: Cholesky | None = None,
    run: int = 1,
) -> Factors:
    """Factor each Hessian, raising its damping in steps until that works.

    Where no step works `U` is the identity, which makes the solver round to nearest. Each `run`
    of stored columns stays together. Beside the factor, this needs only a strip of memory.
    """
    cholesky = cholesky or Cholesky()
    diagonal = h_Bnn.diagonal(dim1=1, dim2=2)
    keys = diagonal if reorder else torch.zeros_like(diagonal)
    order = _falling(keys.unflatten(1, (-1, run)))
    mean_B = diagonal.mean(1)
    lower = torch.empty_like(h_Bnn)
    roots = lower.diagonal(dim1=1, dim2=2)
    added = torch.empty_like(mean_B)

    def attempt(some: slice, fraction: float) -> list[float | None]:
        for start, stop in strips(order.shape[1], order.device):
            rows = _columns_at(h_Bnn[some], order[some, start:stop])
            torch.gather(rows, 2, order[some, None].expand_as(rows), out=lower[some, start:stop])
        torch.mul(mean_B[some], fraction, out=added[some])
        roots[some].add_(added[some, None])
        cholesky(lower[some])
        return [fraction if works else None for works in roots[some].isfinite().all(1).tolist()]

    first, *higher = DAMPING_STEPS
    used = attempt(slice(None), damping * first)
    for at in range(len(used)):
        for step in higher:
            if used[at] is None:
                (used[at],) = attempt(slice(at, at + 1), damping * step)
        if used[at] is None:
            lower[at].zero_().fill_diagonal_(1)
            added[at] = 0
    pivots = roots.square()
    return Factors(order, lower.div_(roots.clone()[..., None]).mT, pivots, added, used)


def _columns_at(matrices_Bnm: Tensor, index_Bk: Tensor) -> Tensor:
    """Select columns by copying whole contiguous ones, which a CPU does faster than indexing."""
    batch, columns, _ = matrices_Bnm.shape
    if batch > 1:
        starts_B = torch.arange(0, batch * columns, columns, device=index_Bk.device)
        index_Bk = index_Bk + starts_B[:, None]
    return matrices_Bnm.flatten(0, 1).index_select(0, index_Bk.flatten()).unflatten(0, (batch, -1))


def _inverse(unit_Bss: Tensor) -> Tensor:
    identity = torch.eye(unit_Bss.shape[1], device=unit_Bss.device)
    return torch.linalg.solve_triangular(unit_Bss, identity, upper=True, unitriangular=True)


def _falling(keys_BRr: Tensor) -> Tensor:
    """Sort runs by their sums, and each run's columns by their own keys, largest first."""
    runs = keys_BRr.sum(2).argsort(dim=1, descending=True, stable=True)[..., None]
    within = keys_BRr.argsort(dim=2, descending=True, stable=True)
    return (runs * keys_BRr.shape[2] + within.gather(1, runs.expand_as(within))).flatten(1)
