"""Quantized activations: their static scales, and rounding them as an inference server does."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from workers.compress.grid import Grid, least_scale
from workers.compress.ranges import Needs, ObserverName, Ranges

STATIC_PARTS = ("scale", "zero_point", "global_scale")  # the suffixes that an export may store


@dataclass(frozen=True, kw_only=True)
class InputGrid:
    """How activations are quantized.

    A token is a row of the grid, so `tile_rows` is 1 for scales per token and None for per tensor.
    """

    grid: Grid
    dynamic: bool
    observer: ObserverName = "minmax"

    @property
    def is_observed(self) -> bool:
        """Whether some scale needs calibration, as the global one of NVFP4 does."""
        return not self.dynamic or self.grid.has_global_scale

    @property
    def is_noise(self) -> bool:
        """Whether it neither clips large values nor, like integers, flushes most small ones to 0.

        Later stages cannot cancel such an error, and would only fit the calibration text by trying.
        """
        clips = self.is_observed and self.observer != "minmax"
        return self.grid.has_relative_error and not clips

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
        if grid.has_global_scale:
            return Rounding(self, {"global_scale": grid.global_scale(torch.maximum(high, -low))})
        scale = torch.where(high > low, grid.min_max_scale(low, high), 1)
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
        scale = grid.min_max_scale(low, high).clamp_(min=least_scale(values.dtype))
        return scale, _zero(low, scale, grid)
    return grid.dynamic_scales(values.abs().amax(dims, True), overall), None


def _zero(low: Tensor, scale: Tensor, grid: Grid) -> Tensor:
    return (grid.low - low / scale).round_().clamp_(grid.low, grid.high)
