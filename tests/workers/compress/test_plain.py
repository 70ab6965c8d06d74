"""Plain rounding by pieces, and the conversions and packing that replace slower library calls."""

import pytest
import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import preset_name_to_scheme

from workers.compress import rounding
from workers.compress.grid import Quantized, as_float
from workers.compress.grids import FloatGrid, IntGrid, grid_of


@pytest.mark.parametrize(
    "preset", ["W4A16", "W4A16_ASYM", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16", "MXFP4"]
)
def test_pieces_and_layouts_change_no_byte(monkeypatch, preset):
    grid = grid_of(preset_name_to_scheme(preset, ["Linear"]))
    torch.manual_seed(0)
    weight = (torch.randn(300, 256) * torch.randn(300, 1).exp()).bfloat16()
    whole = rounding.round_to_nearest(weight.T.contiguous().T, grid, weight.dtype)
    monkeypatch.setattr(rounding, "_WEIGHTS_PER_THREAD", 7 * 256)
    pieces = rounding.round_to_nearest(weight, grid, weight.dtype)
    assert torch.equal(pieces.quantized.dense(), whole.quantized.dense())
    assert torch.equal(pieces.quantized.scale, whole.quantized.scale)
    error = (pieces.quantized.dense() - weight).square().sum() / weight.float().square().sum()
    torch.testing.assert_close(pieces.error, error, rtol=1e-4, atol=0)


def test_every_fp8_code_converts_as_torch_has_it():
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    finite = codes.view(torch.uint8)[codes.float().isfinite()].view(codes.dtype)
    assert torch.equal(as_float(finite).view(torch.int32), finite.float().view(torch.int32))
    assert as_float(codes).isnan().sum() == 2


def test_every_pair_of_four_bit_codes_packs_as_the_library_has_it():
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    floats = torch.cartesian_prod(*[torch.cat([sizes, -sizes])] * 2).view(16, 32)
    integers = torch.cartesian_prod(*[torch.arange(-8, 8, dtype=torch.int8)] * 2).view(16, 32)

    def packed(codes, kind):
        grid = kind(bits=4)
        return grid.pack(Quantized(codes.to(grid.code_dtype), torch.ones(16, 1), None))

    assert torch.equal(packed(floats, FloatGrid)["weight_packed"], pack_fp4_to_uint8(floats))
    for codes in (integers, integers[:, :24], integers[:, :30]):
        assert torch.equal(packed(codes, IntGrid)["weight_packed"], pack_to_int32(codes, 4))
        assert torch.equal(IntGrid(bits=4).unpack(packed(codes, IntGrid)).codes, codes)
