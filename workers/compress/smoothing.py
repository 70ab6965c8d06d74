"""SmoothQuant's and AWQ's per-channel factors, which move outliers from inputs into weights.

The input is divided by them and the weights' columns are multiplied, which changes no product.
Where several channels come from one row of the layer before, as under grouped-query attention,
`shared_n` gives that row for each, and they get one factor.

Shapes: m rows, n columns.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from workers.compress.grid import Grid
from workers.compress.hessian import row_energy
from workers.compress.inputs import Needs, Ranges
from workers.compress.rounding import round_to_nearest

_SCORED_ROWS = 256  # of each matrix: the best exponent is much the same for any of its rows
_WIDEST = 256.0  # how far a factor may be from 1, which keeps folded weights within float16


@dataclass(frozen=True, kw_only=True)
class SmoothingSettings:
    method: Literal["smoothquant", "awq"]
    strength: float = 0.5  # SmoothQuant's alpha
    steps: int = 20  # exponents that AWQ tries
    duo_scaling: bool | Literal["both"] = "both"  # whether AWQ divides by the weights' magnitudes

    @property
    def needs(self) -> Needs:
        return Needs(hessian=self.method == "awq", ranges=True)


def smoothing_factors(
    settings: SmoothingSettings,
    readers: list[tuple[Tensor, Grid | None]],
    ranges: Ranges,
    hessian_nn: Tensor | None,
    shared_n: Tensor,
) -> Tensor:
    """Choose a factor for each channel of one input.

    Args:
        settings: SmoothQuant's or AWQ's.
        readers: The matrices that take the input, each with its grid, if it is quantized.
        ranges: The input's statistics.
        hessian_nn: The input's Hessian, which only AWQ needs.
        shared_n: For each channel, the row of the layer before that it comes from.
    """
    if settings.method == "awq":
        assert hessian_nn is not None
        gridded = [(weight, grid) for weight, grid in readers if grid is not None]
        return _awq(settings, gridded, ranges, hessian_nn, shared_n)
    weights = torch.stack([weight.abs().amax(0).float() for weight, _ in readers]).amax(0)
    inputs, weights = (_pooled(each, shared_n, "amax") for each in (ranges.largest, weights))
    return _centred(inputs**settings.strength / weights ** (1 - settings.strength))


def _awq(
    settings: SmoothingSettings,
    readers: list[tuple[Tensor, Grid]],
    ranges: Ranges,
    hessian_nn: Tensor,
    shared_n: Tensor,
) -> Tensor:
    """Choose among AWQ's candidates (Lin et al. 2023) by `ΔᵀHΔ`, which needs no forward."""
    samples = []
    for weight, grid in readers:
        sample = weight[:: -(-len(weight) // _SCORED_ROWS)].float()
        # Each matrix counts by its relative error, or large queries would drown out the values.
        energy = row_energy(sample.T[None], hessian_nn[None]).sum()
        samples.append((sample, grid, energy.clamp(min=1e-30).reciprocal()))
    inputs = _pooled(ranges.sizes, shared_n)
    weights = _pooled(torch.cat([_within_groups(w, g) for w, g, _ in samples]).mean(0), shared_n)
    duos = (False, True) if settings.duo_scaling == "both" else (settings.duo_scaling,)
    exponents = torch.linspace(0, 1, settings.steps).tolist()
    candidates = [torch.ones_like(inputs)]
    candidates += [
        _centred(inputs**exponent / (weights ** (1 - exponent) if duo else 1))
        for duo in duos
        for exponent in exponents
    ]

    def loss(factors: Tensor) -> Tensor:
        total = factors.new_zeros(())
        for sample, grid, weight in samples:
            rounded = round_to_nearest(sample * factors, grid, torch.float32).quantized.dense()
            missed = rounded.div_(factors).sub_(sample)
            total += weight * row_energy(missed.T[None], hessian_nn[None]).sum()
        return total

    return torch.stack(candidates)[torch.stack([loss(each) for each in candidates]).argmin()]


def _within_groups(weight_mn: Tensor, grid: Grid) -> Tensor:
    """Divide each weight's magnitude by the largest in its group."""
    sizes = weight_mn.abs().unflatten(1, (-1, grid.group_size or weight_mn.shape[1]))
    return (sizes / sizes.amax(-1, keepdim=True).clamp(min=1e-30)).flatten(1)


def _pooled(values_n: Tensor, shared_n: Tensor, how: str = "mean") -> Tensor:
    """Reduce over channels that share a row. On the host, as CUDA would sum in any order."""
    shared_n = shared_n.cpu()
    slots = torch.zeros(int(shared_n.max()) + 1, dtype=values_n.dtype)
    slots.scatter_reduce_(0, shared_n, values_n.cpu(), how, include_self=False)
    return slots[shared_n].to(values_n.device)


def _centred(factors_n: Tensor) -> Tensor:
    """Normalize to a median of 1. A channel that is never active or never read gets 1."""
    usable = factors_n.isfinite() & (factors_n > 0)
    middle = factors_n.where(usable, torch.nan).nanmedian()
    return (factors_n / middle).where(usable, 1).clamp_(1 / _WIDEST, _WIDEST)
