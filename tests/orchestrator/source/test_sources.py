"""Quantized and pickled sources give the same export as their decoded copies."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from orchestrator import InputError
from scripts.readback import decode, read_tensors

FP8 = torch.float8_e4m3fn


@pytest.fixture
def variant(tmp_path):
    def make(source, tensors, quantization=None):
        folder = shutil.copytree(source, tmp_path / f"source-{len(list(tmp_path.iterdir()))}")
        save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
        if quantization:
            config = json.loads((folder / "config.json").read_text())
            config["quantization_config"] = quantization
            (folder / "config.json").write_text(json.dumps(config))
        return folder

    return make


def assert_same_export(run, first, second):
    a, b = run(first)[0], run(second)[0]
    torch.testing.assert_close(read_tensors(a), read_tensors(b), rtol=0, atol=0)
    assert json.loads((a / "config.json").read_text()) == json.loads(
        (b / "config.json").read_text()
    )


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("strategy", ["block", "channel", "tensor"])
def test_fp8(run, tiny, variant, family, strategy):
    source = tiny(family, dtype=torch.bfloat16, layers=2)
    stored, decoded = read_tensors(source), read_tensors(source)
    torch.manual_seed(0)
    for key in [key for key in stored if key.endswith("_proj.weight")]:
        rows, columns = stored[key].shape
        tall, wide = {"block": (48, 48), "channel": (1, columns)}.get(strategy, (rows, columns))
        scale = torch.rand(-(-rows // tall), -(-columns // wide)).add(1) / 500
        each = scale[torch.arange(rows) // tall][:, torch.arange(columns) // wide]
        stored[key] = (stored[key] / each).to(FP8)
        decoded[key] = (stored[key].float() * each).bfloat16()
        if strategy == "block":
            stored[f"{key}_scale_inv"] = scale
        else:
            stored[f"{key}_scale"] = scale if strategy == "channel" else scale.reshape(())
            stored[key.replace(".weight", ".input_scale")] = torch.tensor(0.1)
    settings = {
        "quant_method": "fp8",
        "weight_block_size": [48, 48] if strategy == "block" else None,
    }
    assert_same_export(run, variant(source, stored, settings), variant(source, decoded))


def test_mxfp4(run, tiny, variant):
    source = tiny("gpt_oss", dtype=torch.bfloat16, layers=2)
    stored, decoded = read_tensors(source), read_tensors(source)
    torch.manual_seed(0)
    for key in [key for key in stored if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = stored.pop(key).shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        decoded[key] = convert_moe_packed_tensors(blocks, scales)
    quantized = variant(source, stored, {"quant_method": "mxfp4"})
    assert_same_export(run, quantized, variant(source, decoded))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("scheme", ["W8A16", "W4A16_ASYM", "FP8_DYNAMIC"])
def test_compressed_tensors(run, tiny, variant, family, scheme):
    source = tiny(family, layers=2)
    compressed, _ = run(source, scheme=scheme, method="rtn")
    assert_same_export(run, compressed, variant(source, decode(compressed)))


class Trap:
    def __reduce__(self):
        return print, ("code ran",)


def test_pickles_are_read_with_weights_only(run, tiny, tmp_path, capsys):
    folder = shutil.copytree(tiny(), tmp_path / "pickled", ignore=shutil.ignore_patterns("model.*"))
    torch.save(read_tensors(tiny()), folder / "pytorch_model.bin")
    assert_same_export(run, folder, tiny())
    torch.save({"trap": Trap()}, folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="weights_only"):
        run(folder)
    assert "code ran" not in capsys.readouterr().out


def test_other_quantized_sources_are_refused(run, tiny, variant):
    tensors, key = read_tensors(tiny()), "model.layers.0.mlp.up_proj.weight"
    with pytest.raises(InputError, match="quantized with awq"):
        run(variant(tiny(), tensors, {"quant_method": "awq"}))
    with pytest.raises(InputError, match="config does not explain"):
        run(variant(tiny(), tensors | {key: tensors[key].to(FP8)}))
    del tensors[key]
    with pytest.raises(InputError, match=f"lacks weights.*{key}"):
        run(variant(tiny(), tensors))
