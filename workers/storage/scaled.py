"""FP8 and FP4 matrices with a scale for each tile, which covers the formats of OCP MX."""

from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor

from workers.compress.grid import Grid, Quantized
from workers.errors import InputError
from workers.storage.encoded import Encoded, Part
from workers.storage.headers import StoredTensor

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
FP4_PAIRS = (torch.int8, torch.uint8, torch.float4_e2m1fn_x2)
EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)  # a scale is `2 ** (byte - 127)`
MX_TILE = (1, 32)
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Scaled:
    """A matrix, or a stack of them. Two FP4 values, or an exponent, are seen as one uint8."""

    weight: StoredTensor
    scale: StoredTensor
    shape: tuple[int, ...]
    tile: tuple[int, int]

    @staticmethod
    def of(weight: StoredTensor, scale: StoredTensor, block: list[int] | None) -> "Scaled":
        """The scales' shape tells whether they are for a block, a row, a column or the tensor."""
        if scale.dtype in EXPONENTS:
            scale = replace(scale, dtype=torch.uint8)
        elif not scale.dtype.is_floating_point:
            raise InputError(f"{scale.name} is {scale.dtype}: neither a float nor an E8M0 exponent")
        if len(weight.shape) < 2:
            raise InputError(f"{weight.name} has a scale, but is not a matrix")
        *stack, rows, columns = weight.shape
        if weight.dtype in FP4_PAIRS:
            weight = replace(weight, dtype=torch.uint8)
            columns *= 2
            tiles = [MX_TILE]
        else:
            tiles = [(block[0], block[1])] if block else []
            tiles += [(rows, columns), (1, columns), (rows, 1)]
            tiles += [MX_TILE] if scale.dtype == torch.uint8 else []
        per_matrix = scale.numel // (stack[0] if stack and scale.numel > 1 else 1)
        is_shaped = len(scale.shape) == len(weight.shape)
        for tile in tiles:
            scaled = Scaled(weight, scale, (*stack, rows, columns), tile)
            down, across = scaled.counts
            if scale.shape[-2:] == (down, across) if is_shaped else down * across == per_matrix:
                return scaled
        raise InputError(
            f"{scale.name} has shape {scale.shape}, which does not fit a weight of {weight.shape} "
            f"with weight_block_size {block}"
        )

    @property
    def counts(self) -> tuple[int, int]:
        return (-(-self.shape[-2] // self.tile[0]), -(-self.shape[-1] // self.tile[1]))

    @property
    def scale_dtype(self) -> torch.dtype:
        return self.scale.dtype

    def encode(self, rows: range | None) -> Encoded:
        if len(self.shape) == 3:
            return Encoded(self._parts(rows), partial(self._dense, rows))
        return Encoded(self._parts(None), partial(self._dense, None)).rows(rows)

    def is_on(self, grid: Grid, flipped: bool = False) -> bool:
        """Whether the codes are on this grid. `flipped` asks about the matrix's transpose."""
        step = -1 if flipped else 1
        rows, columns = self.shape[-2:][::step]
        tall, wide = self.tile[::step]
        bits = {torch.uint8: 4, torch.float8_e4m3fn: 8}.get(self.weight.dtype)
        families = ("fp", "mxfp") if self.scale.dtype == torch.uint8 else ("fp",)
        return (
            (grid.family in families and grid.bits == bits)
            and min(tall, rows) == min(grid.tile_rows or rows, rows)
            and wide == (grid.group_size or columns)
        )

    def read(self, device: torch.device, expert: int | None, flipped: bool) -> Quantized:
        rows = None if expert is None else range(expert, expert + 1)
        stored, scales = (part.read().to(device) for part in self._parts(rows))
        if stored.dtype == torch.uint8:
            stored = _values(stored).to(torch.float8_e4m3fn)
        codes = stored.reshape(self.shape[-2:])
        scale = self._scales(scales, rows).reshape(self.counts)
        if flipped:
            codes = codes.T.contiguous()
            scale = scale.T
        return Quantized(codes, scale.repeat_interleave(self.tile[flipped], 0)[: len(codes)], None)

    def _parts(self, experts: range | None) -> tuple[Part, Part]:
        by_expert = self.scale.shape[:1] == self.weight.shape[:1]
        return Part(self.weight, experts), Part(self.scale, experts if by_expert else None)

    def _scales(self, stored: Tensor, experts: range | None) -> Tensor:
        """As `[matrices, tiles down, tiles across]`."""
        scales = _powers(stored) if stored.dtype == torch.uint8 else stored
        scales = scales.reshape(-1, *self.counts)
        if experts is not None and len(scales) > len(experts):
            return scales[experts.start : experts.stop]
        return scales

    def _dense(self, experts: range | None, codes: Tensor, scales: Tensor) -> Tensor:
        factor = self._scales(scales, experts).float()
        return _times_tiles(_values(codes), factor if codes.ndim == 3 else factor[0], self.tile)


def _values(codes: Tensor) -> Tensor:
    if codes.dtype == torch.uint8:
        return _fp4_pairs(codes.device)[codes.int()].flatten(-2)
    return codes.float()


@cache
def _fp4_pairs(device: torch.device) -> Tensor:
    """The two values of each byte, of which the low half comes first."""
    values = [*_E2M1, *(-value for value in _E2M1)]
    return torch.tensor([(low, high) for high in values for low in values]).to(device)


def _powers(exponents: Tensor) -> Tensor:
    """An E8M0 byte is a float32's exponent field. Unlike exp2, this is exact on every device.

    0 stands for the subnormal 2^-127. 255, the format's NaN, gives infinity, which stops a run.
    """
    return (exponents.int() << 23).clamp_(min=1 << 22).view(torch.float32)


def _times_tiles(values: Tensor, factor: Tensor, tile: tuple[int, int]) -> Tensor:
    """Scale each tile in place. The tiles of a ragged edge are smaller than the others."""
    rows, columns = values.shape[-2:]
    # Both ways avoid a temporary of the matrix's size.
    if tile[0] == 1 and columns % tile[1] == 0:
        values.unflatten(-1, (-1, tile[1])).mul_(factor.unsqueeze(-1))
        return values
    if factor.shape[-1] > 1:
        factor = factor.repeat_interleave(tile[1], -1)[..., :columns]
    bands = rows // tile[0]
    whole = values[..., : bands * tile[0], :].unflatten(-2, (bands, tile[0]))
    whole.mul_(factor[..., :bands, None, :])
    if rows % tile[0]:
        values[..., bands * tile[0] :, :].mul_(factor[..., bands:, :])
    return values
