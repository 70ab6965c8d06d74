"""The grids of compressed-tensors: integers, FP8, MX and NVFP4.

The library's compressors would round the float weight a second time, so the solver's codes go
straight to its bit packers. Those take longer than the rounding, so 4 bits are packed here.

Shapes: C candidates, G groups, m rows.
"""

import math
from dataclasses import replace

import torch
from compressed_tensors.compressors.mx_utils import compress_mx_scale, decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from torch import Tensor

from workers.compress.grid import (
    FLOATS,
    MANY_FACTORS,
    Grid,
    Quantized,
    Shape,
    StoredLayout,
    nearest_float,
    power_below,
)
from workers.compress.inputs import InputGrid, ObserverName
from workers.errors import InputError

WEIGHT_PARTS = tuple(
    f"weight{part}" for part in ("", "_packed", "_scale", "_shape", "_zero_point", "_global_scale")
)


class TensorsGrid(Grid):
    """The plainest of compressed-tensors' layouts: a code in each byte, and each scale once."""

    def search_factors(self, width: int) -> Tensor:
        return torch.linspace(1.08, 0.94, 8)  # clipping gains little at 8 bits

    def bytewise_layout(self, shape: Shape, dtype: torch.dtype) -> StoredLayout:
        """Return the `stored_layout` with no packing of bits, as in `naive-quantized`."""
        rows, columns = shape
        scales: Shape = (1,)
        if self.tile_rows is not None:
            scales = (-(-rows // self.tile_rows), -(-columns // (self.group_size or columns or 1)))
        layout = {"weight": (shape, self.code_dtype), "weight_scale": (scales, dtype)}
        if not self.symmetric:
            layout["weight_zero_point"] = (scales, torch.int8)
        if self.has_global_scale:
            layout["weight_global_scale"] = ((1,), torch.float32)
        return layout

    def pack(self, quantized: Quantized) -> dict[str, Tensor]:
        height = self.tile_rows
        scale = quantized.scale[0] if height is None else quantized.scale[::height]
        stored = {"weight": quantized.codes, "weight_scale": scale}
        if quantized.zero is not None:
            stored["weight_zero_point"] = quantized.zero
        if quantized.global_scale is not None:
            stored["weight_global_scale"] = quantized.global_scale[0]
        return stored

    def dequantized(self, quantized: Quantized) -> dict[str, Tensor]:
        """Return what `--no-compress` stores: the rounded weight as floats, and its scales."""
        stored = TensorsGrid.pack(self, quantized)
        stored["weight"] = quantized.dense().to(quantized.scale.dtype)
        if quantized.zero is None:  # in this form transformers wants one even on a symmetric grid
            dtype = torch.uint8 if self.scale_format == "e8m0" else quantized.codes.dtype
            stored["weight_zero_point"] = torch.zeros_like(stored["weight_scale"], dtype=dtype)
        return stored

    def unpack(self, stored: dict[str, Tensor]) -> Quantized:
        """Restore a matrix from the tensors that `pack` or `dequantized` gave."""
        codes, scale = stored["weight"], stored["weight_scale"]
        rows = len(codes)
        if self.tile_rows != 1:
            scale = torch.atleast_2d(scale).repeat_interleave(self.tile_rows or rows, 0)[:rows]
        zero = None if self.symmetric else stored.get("weight_zero_point")
        overall = stored.get("weight_global_scale")
        found = Quantized(codes, scale, zero, None if overall is None else overall.expand(rows, 1))
        if codes.dtype == self.code_dtype:
            return found
        # These are dequantized weights, in a type that may have rounded them.
        steps = codes.float().unflatten(1, (scale.shape[1], -1)) / found.step.unsqueeze(-1)
        zero = None if zero is None else zero.float().unsqueeze(-1)
        self.snap(steps, zero, steps)
        codes = (steps if zero is None else steps + zero).flatten(1).to(self.code_dtype)
        return replace(found, codes=codes)


class IntGrid(TensorsGrid):
    """Integers of 2 to 8 bits with float scales, and zero points if it is not `symmetric`."""

    family = kind = "int"
    code_dtype = torch.int8

    @property
    def high(self) -> float:
        return 2.0 ** (self.bits - 1) - 1

    @property
    def low(self) -> float:
        return -self.high - 1

    def snap(self, steps: Tensor, zero: Tensor | None, out: Tensor) -> Tensor:
        torch.round(steps, out=out)
        if zero is None:
            return out.clamp_(self.low, self.high)
        return out.clamp_(self.low - zero, self.high - zero)

    @property
    def float_format(self) -> tuple[int, float]:
        return 8, 256.0  # with 8 bits of mantissa, the subnormals below 256 are the integers

    def search_factors(self, width: int) -> Tensor:
        if self.bits >= 8:
            return super().search_factors(width)
        if self.bits == 2:
            bounds = (1.05, 0.4)
        elif self.symmetric and width <= 128:
            # Deeper clipping scores well, but cuts large weights that rare tokens need.
            bounds = (1.15, 0.7) if self.bits == 3 else (1.2, 0.85)
        else:
            bounds = (1.08, 0.55 if self.bits == 3 else 0.7)
        return torch.linspace(*bounds, MANY_FACTORS)

    def candidate_scales(
        self,
        least_Gm: Tensor,
        most_Gm: Tensor,
        factors_CGm: Tensor,
        dtype: torch.dtype,
        negative: bool = False,
        global_Gm: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Add zero points, or mirror groups so that the largest weight is on the longer side."""
        scale, _ = super().candidate_scales(least_Gm, most_Gm, factors_CGm, dtype)
        if self.symmetric:
            return (torch.where(most_Gm > -least_Gm, -scale, scale) if negative else scale), None
        middle = (self.high + self.low) / 2 - (most_Gm + least_Gm) / 2 / scale
        return scale, middle.round_().clamp_(self.low, self.high)

    @property
    def format(self) -> str:
        return "pack-quantized" if self.packed else "int-quantized"

    @property
    def travels_packed(self) -> bool:
        return not self.spans_rows

    def stored_layout(self, shape: Shape, dtype: torch.dtype) -> StoredLayout:
        layout = self.bytewise_layout(shape, dtype)
        if not self.packed:
            return layout
        row_words, column_words = (-(-size * self.bits // 32) for size in shape)
        del layout["weight"]
        if not self.symmetric and self.tile_rows == 1:
            layout["weight_zero_point"] = ((row_words, layout["weight_scale"][0][1]), torch.int32)
        layout["weight_packed"] = ((shape[0], column_words), torch.int32)
        return layout | {"weight_shape": ((2,), torch.int64)}

    def pack(self, quantized: Quantized) -> dict[str, Tensor]:
        stored = super().pack(quantized)
        if not self.packed:
            return stored
        codes = stored.pop("weight")
        if quantized.zero is not None:
            stored["weight_zero_point"] = pack_to_int32(quantized.zero, self.bits, packed_dim=0)
        if self.bits == 4 and codes.shape[1] % 8 == 0:
            words = _two_to_a_byte(codes + 8).view(torch.int32)
        else:
            words = pack_to_int32(codes, self.bits)
        return {"weight_packed": words, "weight_shape": torch.tensor(codes.shape), **stored}

    def unpack(self, stored: dict[str, Tensor]) -> Quantized:
        if (words := stored.get("weight_packed")) is None:
            return super().unpack(stored)
        shape = torch.Size(stored["weight_shape"].tolist())
        if self.bits == 4 and shape == (len(words), 8 * words.shape[1]):
            codes = _one_to_a_byte(words.contiguous().view(torch.uint8)).sub_(8)
        else:
            codes = unpack_from_int32(words, self.bits, shape)
        stored = stored | {"weight": codes}
        if (zero := stored.get("weight_zero_point")) is not None:
            scales = stored["weight_scale"].shape
            stored["weight_zero_point"] = unpack_from_int32(zero, self.bits, scales, packed_dim=0)
        return super().unpack(stored)


class FloatGrid(TensorsGrid):
    """E4M3 codes at 8 bits and E2M1 at 4. With float scales, this is FP8."""

    family = "fp"
    kind = "float"
    code_dtype = torch.float8_e4m3fn  # every 4-bit float is also an 8-bit one
    has_relative_error = True

    @property
    def high(self) -> float:
        return FLOATS[self.bits][0]

    def snap(self, steps: Tensor, zero: Tensor | None, out: Tensor) -> Tensor:
        return nearest_float(steps, self.bits, out)

    @property
    def float_format(self) -> tuple[int, float]:
        return FLOATS[self.bits][1:]

    def spacing(self, values: Tensor, scale: Tensor) -> Tensor:
        return (values / 11).clamp(min=scale * 2.0**-9)

    @property
    def format(self) -> str:
        return "float-quantized"

    def stored_layout(self, shape: Shape, dtype: torch.dtype) -> StoredLayout:
        layout = self.bytewise_layout(shape, dtype)
        if self.bits == 4:
            del layout["weight"]
            layout["weight_packed"] = ((shape[0], shape[1] // 2), torch.uint8)
        return layout

    def pack(self, quantized: Quantized) -> dict[str, Tensor]:
        stored = super().pack(quantized)
        if self.bits != 4:
            return stored
        pairs = _two_to_a_byte(_fp4_bits(stored.pop("weight")))
        return {"weight_packed": pairs, **stored}

    def unpack(self, stored: dict[str, Tensor]) -> Quantized:
        if (pairs := stored.get("weight_packed")) is not None:
            values = unpack_fp4_from_uint8(pairs, len(pairs), 2 * pairs.shape[1])
            stored = stored | {"weight": values.to(self.code_dtype)}
        return super().unpack(stored)


class MxGrid(FloatGrid):
    """MXFP4 and MXFP8, whose scales are powers of two and are stored as exponents."""

    family = "mxfp"
    scale_format = "e8m0"
    has_relative_error = False  # a scale that is rounded down clips its group

    def symmetric_scale(self, largest: Tensor) -> Tensor:
        """Apply the MX rule as compressed-tensors does: a mantissa of 1.75 or more rounds up."""
        rounded = power_below((largest.view(torch.int32) + (1 << 21)).view(torch.float32))
        return rounded.mul_(2.0 ** -math.floor(math.log2(self.high)))

    def search_factors(self, width: int) -> Tensor:
        return torch.tensor([1.0, 2.0, 0.5])

    @property
    def format(self) -> str:
        return "mxfp4-pack-quantized" if self.bits == 4 else "mxfp8-quantized"

    def stored_layout(self, shape: Shape, dtype: torch.dtype) -> StoredLayout:
        return super().stored_layout(shape, torch.uint8)

    def pack(self, quantized: Quantized) -> dict[str, Tensor]:
        exponents = compress_mx_scale(quantized.scale.float(), torch.uint8)
        return super().pack(replace(quantized, scale=exponents))

    def unpack(self, stored: dict[str, Tensor]) -> Quantized:
        if (scale := stored["weight_scale"]).dtype == torch.uint8:
            stored = stored | {"weight_scale": decompress_mx_scale(scale)}
        return super().unpack(stored)


class NvGrid(FloatGrid):
    """NVFP4, whose scales are E4M3 values divided by one global scale for each fused layer."""

    family = "nvfp"
    scale_format = "e4m3"
    has_global_scale = True

    def summarize(self, weight: Tensor) -> Tensor:
        return torch.stack(weight.aminmax())[None]  # the global scale needs only the extremes

    def search_factors(self, width: int) -> Tensor:
        """The factors reach above 1, as the largest weight may fit the code 4 better than 6."""
        return 0.85 * 1.07 ** torch.arange(10.0)

    def candidate_scales(
        self,
        least_Gm: Tensor,
        most_Gm: Tensor,
        factors_CGm: Tensor,
        dtype: torch.dtype,
        negative: bool = False,
        global_Gm: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        assert global_Gm is not None
        scale = self.min_max_scale(least_Gm, most_Gm) * factors_CGm
        return nearest_float(scale * global_Gm, 8).clamp_(min=2.0**-9).div_(global_Gm), None

    def dynamic_scales(self, largest: Tensor, global_scale: Tensor | None) -> Tensor:
        if global_scale is None:
            global_scale = self.global_scale(largest.amax())
        local = nearest_float(self.symmetric_scale(largest) * global_scale, 8)
        return local.masked_fill_(local == 0, 0.125).div_(global_scale)

    @property
    def format(self) -> str:
        return "nvfp4-pack-quantized"

    def stored_layout(self, shape: Shape, dtype: torch.dtype) -> StoredLayout:
        return super().stored_layout(shape, torch.float8_e4m3fn)

    def pack(self, quantized: Quantized) -> dict[str, Tensor]:
        return super().pack(replace(quantized, scale=quantized.scale.to(torch.float8_e4m3fn)))


def grid_of(scheme: QuantizationScheme) -> TensorsGrid:
    """Return the grid of a scheme's weights."""
    return _grid(scheme.weights, packed=scheme.format not in ("int-quantized", "naive-quantized"))


def input_grid_of(args: QuantizationArgs, observer: ObserverName = "minmax") -> InputGrid:
    """Return the grid of a scheme's activations, with static scales from this `observer`."""
    if args.type == "int" and _float_class(args) is not FloatGrid:
        raise InputError("integers with the scales of NVFP4 or MX are not supported")
    return InputGrid(grid=_grid(args), dynamic=bool(args.dynamic), observer=observer)


def stored_bytes(shape: Shape, grid: Grid, dtype: torch.dtype) -> int:
    """Return the size of a matrix's codes, scales and zero points, without the few other bytes."""
    layout = grid.stored_layout(shape, dtype)
    counted = (layout[key] for key in layout.keys() - {"weight_shape", "weight_global_scale"})
    return sum(math.prod(size) * kind.itemsize for size, kind in counted)


def _grid(args: QuantizationArgs, packed: bool = True) -> TensorsGrid:
    height, width = args.block_structure or (1, args.group_size)
    return (IntGrid if args.type == "int" else _float_class(args))(
        bits=args.num_bits,
        symmetric=args.symmetric,
        group_size=width if args.strategy in ("group", "tensor_group", "block") else None,
        tile_rows=None if args.strategy in ("tensor", "attn_head") else height,
        packed=packed or args.type != "int",
    )


def _float_class(args: QuantizationArgs) -> type[FloatGrid]:
    if args.strategy == "tensor_group":
        return NvGrid
    return MxGrid if args.scale_dtype == torch.uint8 else FloatGrid


def _fp4_bits(codes: Tensor) -> Tensor:
    """Convert E4M3 codes to the four bits of E2M1, in which only 0.5 is subnormal."""
    bits = codes.view(torch.int8)
    size = bits & 0x7F
    normal = (size >> 2).sub_(12)
    return torch.maximum(normal, size.clamp_(max=1), out=normal).add_((bits >> 4).bitwise_and_(8))


def _two_to_a_byte(nibbles: Tensor) -> Tensor:
    """Pack int8 values under 16 in pairs. The first of each pair takes the low half."""
    pairs = nibbles.contiguous().view(torch.int16)
    return (pairs >> 4).bitwise_or_(pairs).to(torch.uint8)


def _one_to_a_byte(packed: Tensor) -> Tensor:
    """The inverse of `_two_to_a_byte`."""
    pairs = packed.to(torch.int16)
    return (pairs << 4).bitwise_or_(pairs).bitwise_and_(0x0F0F).view(torch.int8)
