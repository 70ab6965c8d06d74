"""Record how llm-compressor stores each scheme, for the tests to compare Shardline's exports with.

    python -m scripts.peer_layouts [--peer-env DIR]

It writes tests/orchestrator/plan/peer_layouts.json: for one tiny model, each case's recipe as
llm-compressor saves it, its config, and the dtype and shape of each tensor of the block.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import yaml
from safetensors import safe_open

from scripts.tiny import save_tiny, token_rows

ROOT = Path(__file__).parents[1]
RECORD = ROOT / "tests/orchestrator/plan/peer_layouts.json"
MODEL: dict[str, Any] = {
    "layers": 1,
    "hidden_size": 128,
    "intermediate_size": 256,
    "head_dim": 32,
    "dtype": torch.bfloat16,
}
PRESETS = """W2A16 W3A16 W4A16 W4A16_ASYM W5A16 W6A16 W7A16 W8A16 W8A8 W4A8 W4AFP8 FP8 FP8_DYNAMIC
    FP8_BLOCK NVFP4 NVFP4A16 MXFP4 MXFP4A16 MXFP8 MXFP8A16""".split()  # noqa: SIM905


def _rounding(**settings: Any) -> dict[str, Any]:
    return {"QuantizationModifier": {"ignore": ["lm_head"], **settings}}


def _group(weights: dict[str, Any], inputs: dict[str, Any] | None = None) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return _rounding(config_groups={"group_0": group})


def cases() -> dict[str, dict[str, Any]]:
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    by_row = {"num_bits": 8, "strategy": "channel"}
    mixed = {"FP8_DYNAMIC": ["re:.*self_attn.*"], "NVFP4A16": ["re:.*mlp.*"]}
    return {name: _rounding(scheme=name) for name in PRESETS} | {
        "3 bits, asymmetric, by row": _group(by_row | {"num_bits": 3, "symmetric": False}),
        "W8A8, static, asymmetric": _group(by_row, {"strategy": "tensor", "symmetric": False}),
        "cache": _rounding(scheme="FP8", kv_cache_scheme=cache),
        "cache by head, alone": _rounding(kv_cache_scheme=cache | {"strategy": "attn_head"}),
        "mixed": _rounding(scheme=mixed),
        "SmoothQuant, GPTQ": {
            "SmoothQuantModifier": {"smoothing_strength": 0.8},
            "GPTQModifier": {"scheme": "W8A8", "ignore": ["lm_head"]},
        },
        "AWQ": {"AWQModifier": {"duo_scaling": "both"}, **_rounding(scheme="W4A16_ASYM")},
    }


def layout_of(export: Path) -> dict[str, Any]:
    tensors = {}
    for path in export.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                part = file.get_slice(key)
                tensors[key.replace("model.layers.0.", "")] = (
                    f"{part.get_dtype()} {part.get_shape()}"
                )
    config = json.loads((export / "config.json").read_text())["quantization_config"]
    return {"config": config, "tensors": dict(sorted(tensors.items()))}


def _record(model: Path) -> None:
    """This runs in the peer's own environment."""
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.pipelines.cache import IntermediatesCache
    from tokenizers import Tokenizer, models
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    rows = [{"input_ids": row, "attention_mask": [1] * 32} for row in token_rows([32] * 2)]
    words = Tokenizer(models.WordLevel({"pad": 0}, "pad"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad")
    if not torch.accelerator.is_available():  # its AWQ pins memory, which fails without one
        IntermediatesCache.pin_memory = lambda *_, **__: None
    lines: list[str] = []
    for name, modifiers in cases().items():
        loaded = AutoModelForCausalLM.from_pretrained(model)
        recipe = yaml.safe_dump({"test_stage": {"test_modifiers": modifiers}}, sort_keys=False)
        oneshot(model=loaded, recipe=recipe, dataset=Dataset.from_list(rows), processor=tokenizer)
        loaded.save_pretrained(out := model.with_name(f"out-{len(lines)}"), save_compressed=True)
        saved = {"recipe": (out / "recipe.yaml").read_text(), **layout_of(out)}
        lines.append(f"{json.dumps(name)}: {json.dumps(saved, separators=(',', ':'))}")
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-env", type=Path, default=ROOT / ".venv-peer")
    parser.add_argument("--record", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.record:
        return _record(args.record)
    from scripts.benchmarks.speed import peer_python

    with tempfile.TemporaryDirectory() as work:
        model = save_tiny("llama", Path(work) / "model", **MODEL)
        command = [peer_python(args.peer_env), "-m", "scripts.peer_layouts", "--record", model]
        sys.exit(subprocess.run(list(map(str, command)), cwd=ROOT).returncode)


if __name__ == "__main__":
    main()
