"""Decoding against each format's definition, worked out here from the bits."""

import json
import math
import struct

import pytest
import torch
from safetensors.torch import save_file

from workers.errors import InputError
from workers.formats.checkpoint import Checkpoint

# The exponent's bits and bias, and the bytes that are no finite number: OCP's OFP8, and FNUZ.
FP8 = {
    torch.float8_e4m3fn: (4, 7, {0x7F, 0xFF}),
    torch.float8_e5m2: (5, 15, {*range(0x7C, 0x80), *range(0xFC, 0x100)}),
    torch.float8_e4m3fnuz: (4, 8, {0x80}),
    torch.float8_e5m2fnuz: (5, 16, {0x80}),
}
E8M0 = torch.float8_e8m0fnu


def number(code, bits, exponent_bits, bias):
    places = bits - 1 - exponent_bits
    exponent, mantissa = divmod(code % 2 ** (bits - 1), 2**places)
    size = math.ldexp(bool(exponent) + mantissa / 2**places, max(exponent, 1) - bias)
    return -size if code >> (bits - 1) else size


@pytest.fixture
def source(tmp_path):
    def make(tensors, method="fp8", **settings):
        save_file({"norm.weight": torch.ones(4), **tensors}, tmp_path / "model.safetensors")
        config = {"quantization_config": {"quant_method": method, **settings}} if method else {}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return Checkpoint(tmp_path)

    return make


def as_bytes(values, dtype):
    return torch.tensor(values, dtype=torch.uint8).view(dtype)


@pytest.mark.parametrize("dtype", FP8)
@pytest.mark.parametrize(
    ("method", "name", "scale_dtype"),
    [("mxfp8", "weight_scale_inv", torch.uint8), ("fp8", "scale", E8M0)],
)
def test_every_fp8_code_under_exponent_scales(source, dtype, method, name, scale_dtype):
    exponent_bits, bias, invalid = FP8[dtype]
    codes = [0 if code in invalid else code for code in range(256)]
    exponents = [[20, 100, 126, 127, 128, 130, 200, 230], [127] * 8]
    tensors = {
        "a.weight": as_bytes([codes] * 2, dtype),
        f"a.{name}": as_bytes(exponents, scale_dtype),
    }
    checkpoint = source(tensors, method)
    assert set(checkpoint.tensors) == {"a.weight", "norm.weight"}
    values = [number(code, 8, exponent_bits, bias) for code in codes]
    wanted = [
        [math.ldexp(v, row[at // 32] - 127) for at, v in enumerate(values)] for row in exponents
    ]
    assert checkpoint.read("a.weight").tolist() == wanted
    assert checkpoint.read("a.weight", range(1, 2)).tolist() == wanted[1:]


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.float4_e2m1fn_x2])
def test_every_pair_of_fp4_codes_under_every_exponent(source, dtype):
    exponents = range(253)  # six times a larger power overflows float32
    tensors = {
        "a.weight": as_bytes([list(range(256))] * len(exponents), dtype),
        "a.scale": as_bytes([[each] * 16 for each in exponents], E8M0),
    }
    # DeepSeek's convert.py takes the low half of a byte first.
    values = [number(code, 4, 2, 1) for byte in range(256) for code in (byte % 16, byte // 16)]
    wanted = [[math.ldexp(value, each - 127) for value in values] for each in exponents]
    assert source(tensors, weight_block_size=[128, 128]).read("a.weight").tolist() == wanted


def test_the_scale_that_means_nan_gives_no_finite_weight(source):
    tensors = {"a.weight": as_bytes([[0x20] * 16], torch.int8), "a.scale": as_bytes([[255]], E8M0)}
    assert not source(tensors).read("a.weight").isfinite().any()


def test_a_stack_s_activation_scales_are_dropped(source):
    tensors = {
        "experts.down_proj": torch.ones(2, 4, 4).to(torch.float8_e4m3fn),
        "experts.down_proj_scale_inv": torch.tensor([2.0, 3.0]).view(2, 1, 1),
        "experts.down_proj_activation_scale": torch.ones(2),
        "hc_attn_scale": torch.ones(3),
    }
    checkpoint = source(tensors)
    assert set(checkpoint.tensors) == {"experts.down_proj", "hc_attn_scale", "norm.weight"}
    assert checkpoint.read("experts.down_proj", range(1, 2)).unique().tolist() == [3]


@pytest.mark.parametrize(
    ("weight", "scale", "message"),
    [
        (torch.int8, torch.ones(1, 1), "does not explain: a.weight"),  # integers, not FP4
        (torch.int8, as_bytes([[127, 127]], E8M0), "does not fit"),
        (torch.float8_e4m3fn, torch.ones(1, 1, dtype=torch.int32), "neither a float nor"),
        (torch.float4_e2m1fn_x2, None, "does not explain: a.weight"),
    ],
)
def test_scales_that_mean_something_else_are_refused(source, weight, scale, message):
    scales = {} if scale is None else {"a.scale": scale}
    with pytest.raises(InputError, match=message):
        source({"a.weight": as_bytes([[1] * 16], weight), **scales})


@pytest.mark.parametrize("dtype", ["F6_E2M3", "F6_E3M2"])
def test_a_type_that_torch_lacks_is_named(tmp_path, dtype):
    header = json.dumps({"a.weight": {"dtype": dtype, "shape": [1, 4], "data_offsets": [0, 3]}})
    (tmp_path / "config.json").write_text("{}")
    data = struct.pack("<Q", len(header)) + header.encode() + bytes(3)
    (tmp_path / "model.safetensors").write_bytes(data)
    with pytest.raises(InputError, match=rf"a.weight \({dtype}\).*unquantized"):
        Checkpoint(tmp_path)


@pytest.mark.parametrize("others", [[], ["config.json"]])
def test_mistral_s_own_format_is_named(tmp_path, others):
    save_file({"tok_embeddings.weight": torch.ones(2, 2)}, tmp_path / "consolidated.safetensors")
    for name in ["params.json", *others]:
        (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match=r"Mistral's.*convert"):
        Checkpoint(tmp_path)


def test_modelopt_is_named(source, tmp_path):
    tensors = {
        "a.weight": torch.ones(2, 2).to(torch.float8_e4m3fn),
        "a.weight_scale": torch.ones(()),
    }
    with pytest.raises(InputError, match="ModelOpt"):
        source(tensors, "modelopt")
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    with pytest.raises(InputError, match=r"ModelOpt.*made from"):
        source(tensors, None)
    assert "a.weight" in source({"a.weight": torch.ones(2, 2)}, None).tensors  # the file is stale
