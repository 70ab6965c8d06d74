"""The values a quantized weight can take, and a weight that has been put on them."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Grid:
    """A weight is `(code - zero point) * scale`, with one scale per group of a row."""

    kind: Literal["int", "float"]
    bits: int
    symmetric: bool = True
    group_size: int | None = None  # None: one group per row

    @property
    def low(self) -> float:
        return -(2.0 ** (self.bits - 1)) if self.kind == "int" else -self.high

    @property
    def high(self) -> float:
        if self.kind == "int":
            return 2.0 ** (self.bits - 1) - 1
        return torch.finfo(torch.float8_e4m3fn).max

    @property
    def code_dtype(self) -> torch.dtype:
        return torch.int8 if self.kind == "int" else torch.float8_e4m3fn

    def snap(self, steps: Tensor, zero: Tensor | None, out: Tensor) -> Tensor:
        """Write to `out` the nearest `code - zero point` to `steps`, a weight over its scale."""
        if self.kind == "float":
            return out.copy_(steps.clamp(self.low, self.high).to(self.code_dtype))
        torch.round(steps, out=out)
        if zero is None:
            return out.clamp_(self.low, self.high)
        return out.clamp_(self.low - zero, self.high - zero)


@dataclass(frozen=True)
class Quantized:
    """One matrix on a grid: `codes [out, in]`, with `scale` and `zero` as `[out, groups]`."""

    codes: Tensor
    scale: Tensor
    zero: Tensor | None

    def dense(self) -> Tensor:
        """The float32 values that the codes stand for."""
        steps = self.codes.float().unflatten(1, (self.scale.shape[1], -1))
        if self.zero is not None:
            steps = steps - self.zero.float().unsqueeze(-1)
        return (steps * self.scale.float().unsqueeze(-1)).flatten(1)

    def rows(self, rows: slice) -> "Quantized":
        zero = None if self.zero is None else self.zero[rows]
        return Quantized(self.codes[rows], self.scale[rows], zero)

    @staticmethod
    def stack_rows(parts: "list[Quantized]") -> "Quantized":
        zeros = [part.zero for part in parts if part.zero is not None]
        return Quantized(
            torch.cat([part.codes for part in parts]),
            torch.cat([part.scale for part in parts]),
            torch.cat(zeros) if zeros else None,
        )
