"""Quantized activations: their static scales, and rounding them as an inference server does."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from workers.compress.grid import Grid, nearest_float
from workers.compress.ranges import Needs, ObserverName, Ranges
from workers.compress.scales import least_scale, power_of_two_scales

_LARGEST_LOCAL = 448.0  # of E4M3 scales


@dataclass(frozen=True, kw_only=True)
class InputGrid:
    """A token is a row of the grid: `tile_rows` is 1 for scales per token, None for per tensor."""

    grid: Grid
    dynamic: bool
    observer: ObserverName = "minmax"

    @property
    def is_observed(self) -> bool:
        """NVFP4 finds its groups' scales as it runs, but under a static global scale."""
        return not self.dynamic or self.grid.scale_format == "e4m3"

    @property
    def is_noise(self) -> bool:
        """Whether it neither clips large values nor, like integers, flushes most small ones to 0.

        Later stages cannot cancel such an error, and would only fit the calibration text by trying.
        """
        clips = self.grid.scale_format == "e8m0" or (self.is_observed and self.observer != "minmax")
        return self.grid.kind == "float" and not clips

    @property
    def needs(self) -> Needs:
        observed = self.is_observed
        return Needs(ranges=observed, histogram=observed and self.observer != "minmax")

    def observed(self, ranges: Ranges | None, dtype: torch.dtype, heads: int = 1) -> "Rounding":
        """The rounding with static scales from `ranges`, one for each head. Without tokens, 1."""
        grid = self.grid
        if not self.is_observed:
            return Rounding(self)
        if ranges is None or not ranges.tokens:
            low = high = torch.zeros(heads)
        else:
            width = len(ranges.low) // heads
            runs = [slice(at * width, (at + 1) * width) for at in range(heads)]
            bounds = [ranges.bounds(self.observer, grid, run) for run in runs]
            low, high = (torch.stack(each) for each in zip(*bounds, strict=True))
        if grid.scale_format == "e4m3":
            return Rounding(self, {"global_scale": _global_scale(torch.maximum(high, -low), grid)})
        scale = torch.where(high > low, _spanning(low, high, grid), 1)
        static = {"scale": scale.clamp(min=least_scale(dtype)).to(dtype)}
        if not grid.symmetric:
            static["zero_point"] = _zero(low, static["scale"].float(), grid).to(torch.int8)
        return Rounding(self, static)


@dataclass(frozen=True)
class Rounding:
    """Rounds activations. `static` holds what an export stores, by name suffix."""

    inputs: InputGrid
    static: dict[str, Tensor] = field(default_factory=dict)

    def __call__(self, x: Tensor) -> Tensor:
        if not x.numel():
            return x
        if x.requires_grad:  # the gradient passes as if nothing were rounded
            return x + (self(x.detach()) - x.detach())
        grid = self.inputs.grid
        values = x.float()
        if grid.group_size:
            values = values.unflatten(-1, (-1, grid.group_size))
        static = {name: each.to(x.device, torch.float32) for name, each in self.static.items()}
        if self.inputs.dynamic:
            scale, zero = _dynamic(values, grid, static.get("global_scale"))
        else:
            scale = static["scale"]
            zero = static.get("zero_point")
        steps = values / scale
        return grid.snap(steps, zero, steps).mul_(scale).reshape(x.shape).to(x.dtype)


def _dynamic(values: Tensor, grid: Grid, overall: Tensor | None) -> tuple[Tensor, Tensor | None]:
    dims = () if grid.tile_rows is None else (-1,)
    if not grid.symmetric:
        low = values.amin(dims, True).clamp_(max=0)
        high = values.amax(dims, True).clamp_(min=0)
        scale = _spanning(low, high, grid).clamp_(min=least_scale(values.dtype))
        return scale, _zero(low, scale, grid)
    largest = values.abs().amax(dims, True)
    if grid.scale_format == "e4m3":
        overall = _global_scale(largest.amax(), grid) if overall is None else overall
        local = nearest_float(largest / grid.high * overall, 8)
        return local.masked_fill_(local == 0, 0.125).div_(overall), None
    if grid.scale_format == "e8m0":
        scale = power_of_two_scales(largest, grid)
    else:
        scale = largest / ((grid.high - grid.low) / 2)
    return scale.clamp_(min=least_scale(values.dtype)), None


def _spanning(low: Tensor, high: Tensor, grid: Grid) -> Tensor:
    span = 2 * torch.maximum(high, -low) if grid.symmetric else high - low
    return span / (grid.high - grid.low)


def _zero(low: Tensor, scale: Tensor, grid: Grid) -> Tensor:
    return (grid.low - low / scale).round_().clamp_(grid.low, grid.high)


def _global_scale(largest: Tensor, grid: Grid) -> Tensor:
    return torch.where(largest > 2.0**-60, _LARGEST_LOCAL * grid.high / largest, 1)
