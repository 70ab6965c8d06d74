"""Quantized matrices as the compressed-tensors format stores them.

The library's compressors would round the float weight a second time, so the solver's codes go
straight to its bit packer.
"""

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationScheme
from torch import Tensor

from workers.compress.grid import Grid, Quantized


def grid_of(scheme: QuantizationScheme) -> Grid:
    weights = scheme.weights
    return Grid(
        kind="int" if weights.type == "int" else "float",
        bits=weights.num_bits,
        symmetric=weights.symmetric,
        group_size=weights.group_size if weights.strategy == "group" else None,
    )


def format_of(grid: Grid) -> str:
    return "pack-quantized" if grid.kind == "int" else "float-quantized"


def pack(quantized: Quantized, grid: Grid) -> dict[str, Tensor]:
    """The tensors stored for one module, by suffix."""
    if grid.kind == "float":
        return {"weight": quantized.codes, "weight_scale": quantized.scale}
    stored = {
        "weight_packed": pack_to_int32(quantized.codes, grid.bits),
        "weight_scale": quantized.scale,
        "weight_shape": torch.tensor(quantized.codes.shape),
    }
    if quantized.zero is not None:
        stored["weight_zero_point"] = pack_to_int32(quantized.zero, grid.bits, packed_dim=0)
    return stored


def unpack(stored: dict[str, Tensor], grid: Grid) -> Quantized:
    """The inverse of `pack`."""
    scale = stored["weight_scale"]
    if grid.kind == "float":
        return Quantized(stored["weight"], scale, None)
    shape = torch.Size(stored["weight_shape"].tolist())
    zero = stored.get("weight_zero_point")
    if zero is not None:
        zero = unpack_from_int32(zero, grid.bits, scale.shape, packed_dim=0)
    return Quantized(unpack_from_int32(stored["weight_packed"], grid.bits, shape), scale, zero)


def unpacked(quantized: Quantized) -> dict[str, Tensor]:
    """The rounded weight in the scale's dtype, beside its scale and zero point."""
    scale, zero = quantized.scale, quantized.zero
    if zero is None:  # in this form transformers looks for one even on a symmetric grid
        zero = torch.zeros_like(scale, dtype=quantized.codes.dtype)
    weight = quantized.dense().to(scale.dtype)
    return {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
