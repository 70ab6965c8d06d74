"""`H = XᵀX` over the tokens that a projection sees, of which one triangle is computed."""

from collections.abc import Iterator

import torch
from torch import Tensor

from workers.compress.cpu_products import by_onednn
from workers.compress.products import add_matmul, add_product, as_factor, rounds_products

# A float32 sum drifts with the number of its terms, so a new partial sum starts after this many.
TERMS = 1024
_STRIP = 96
# Narrower products leave a device partly idle. A small matrix would waste too much on them.
_WIDE_STRIP = {"cpu": 192, "cuda": 1024}
_LEAST_WIDENED = {"cpu": 768, "cuda": 512}
# Products that are rounded to bfloat16 could leave `H` indefinite among a token's massive channels.
# Raising their diagonal by this share covers the error, and is far less than the shrinkage.
_ROUNDING_MARGIN = 2.0**-6


def strips(columns: int, device: torch.device | None = None) -> Iterator[tuple[int, int]]:
    """Row ranges that cover the upper triangle: wide enough to be fast, narrow to waste little.

    Without a device they are those of a stored triangle, which never change.
    """
    least = _STRIP
    if device is not None and columns > _LEAST_WIDENED[device.type]:
        least = _WIDE_STRIP[device.type]
    step = max(least, -(-columns // (16 * 32)) * 32)
    for start in range(0, columns, step):
        yield start, min(start + step, columns)


def packed_bytes(columns: int) -> int:
    """The size of a Hessian's triangle in a file."""
    return sum(4 * (stop - start) * (columns - start) for start, stop in strips(columns))


def from_stored(triangle: Tensor, columns: int) -> Tensor:
    """The whole symmetric matrix, from `Hessian.stored`."""
    return _symmetric(triangle, list(strips(columns)))


def _views(packed: Tensor, spans: list[tuple[int, int]]) -> list[Tensor]:
    shapes = [(stop - start, spans[-1][1] - start) for start, stop in spans]
    parts = packed.split([rows * width for rows, width in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def _symmetric(packed: Tensor, spans: list[tuple[int, int]]) -> Tensor:
    full = packed.new_empty(spans[-1][1], spans[-1][1])
    for (start, stop), strip in zip(spans, _views(packed, spans), strict=True):
        full[start:, start:stop] = strip.T
        full[start:stop, start:] = strip
    return full


class Hessian:
    """A running sum. The strips lie end to end in `packed`, which is what workers exchange."""

    def __init__(self, columns: int, device: torch.device) -> None:
        self.columns = columns
        self.tokens = 0
        self._spans = list(strips(columns, device))
        size = sum((stop - start) * (columns - start) for start, stop in self._spans)
        self._recent = torch.zeros(size, device=device)
        self._earlier: Tensor | None = None
        self._terms = 0
        self._strips = _views(self._recent, self._spans)

    @property
    def packed(self) -> Tensor:
        self._join()
        return self._recent

    def stored(self) -> Tensor:
        """The triangle as files have it, which is the same on any device."""
        matrix = self.matrix()
        parts = (matrix[start:stop, start:] for start, stop in strips(self.columns))
        return torch.cat([part.flatten() for part in parts])

    def add(self, x: Tensor) -> None:
        """Add the tokens `x [tokens, columns]`."""
        if self._terms == TERMS:
            recent = self._recent
            self._earlier = recent.clone() if self._earlier is None else self._earlier.add_(recent)
            recent.zero_()
            self._terms = 0
        x = as_factor(x)
        is_rounded = rounds_products(x)
        if is_rounded or by_onednn(x, x.T):  # oneDNN wants each strip's columns in one piece
            x = x.T.contiguous().T
        for (start, stop), strip in zip(self._spans, self._strips, strict=True):
            add_product(strip, x[:, start:stop], x[:, start:])
            if is_rounded:
                squares = x[:, start:stop].square().sum(0)
                strip.diagonal().add_(squares, alpha=_ROUNDING_MARGIN)
        self.tokens += len(x)
        self._terms += 1

    def diagonal(self) -> Tensor:
        self._join()
        return torch.cat([strip.diagonal() for strip in self._strips])

    def matrix(self) -> Tensor:
        """The whole symmetric matrix."""
        return _symmetric(self.packed, self._spans)

    def _join(self) -> None:
        if self._earlier is not None:
            self._recent += self._earlier
            self._earlier = None


def row_energy(w_Bnm: Tensor, h_Bnn: Tensor) -> Tensor:
    """`wᵀHw` for each row of a transposed weight, as `[B, m]`, from one triangle of `H`."""
    energy = w_Bnm.new_zeros(w_Bnm.shape[0], w_Bnm.shape[2])
    for start, stop in strips(w_Bnm.shape[1], w_Bnm.device):
        own = w_Bnm[:, start:stop]
        product = h_Bnn[:, start:stop, start:stop] @ own
        add_matmul(product, h_Bnn[:, start:stop, stop:], w_Bnm[:, stop:], 2)
        energy += product.mul_(own).sum(1)
    return energy
