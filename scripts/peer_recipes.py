"""Run llm-compressor's recipes, each on a tiny random model of the family that it is for.

    python -m scripts.peer_recipes RECIPES.jsonl [--only TEXT ...]

A line has a recipe's YAML as `recipe`, the `model` that it names, and where it is `from`. Tuning
is cut to one step. Exits with 1 if any fails in a way other than a refusal.
"""

import argparse
import json
import re
import sys
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from orchestrator import InputError, quantize, verify
from orchestrator.recipe import load_recipe
from scripts.tiny import TINY, save_tiny, tiny_settings, token_rows

EXPORTED = "exported"
UNREAD = "not read"
REFUSED = "refused"
UNBUILT = "no tiny model"
AUDIO = "read, and for audio"
WRONG = "WRONG"
# The first pattern that a model's name has. A + marks a family that takes images.
_FAMILIES = {
    "Audio|whisper|Omni": "",
    "Llama-4": "llama4+",
    "Llama-3.2-11B-Vision": "mllama+",
    "Idefics3": "idefics3+",
    "Llama": "llama",
    r"Qwen3-VL.*A\d+B": "qwen3_vl_moe+",
    "Qwen3-VL": "qwen3_vl+",
    "Qwen3-Next": "qwen3_next",
    r"Qwen3\.[568].*A[\d.]+B": "qwen3_5_moe+",
    r"Qwen3\.[568]": "qwen3_5+",
    r"Qwen3.*A\d+B|qwen3_moe": "qwen3_moe",
    "Qwen3": "qwen3",
    "Qwen2.5-VL": "qwen2_5_vl+",
    "Qwen2-VL": "qwen2_vl+",
    "Qwen1.5-MoE": "qwen2_moe",
    "Qwen2": "qwen2",
    "Kimi-K2.6": "kimi_k25+",
    "DeepSeek-V4": "deepseek_v4",
    "DeepSeek-V3.2": "deepseek_v32",
    "Kimi-K2|DeepSeek-R1|Moonlight": "deepseek_v3",
    "GLM-5": "glm_moe_dsa",
    "GLM-4": "glm4_moe",
    "gemma-4": "gemma4+",
    "gemma-3|medgemma": "gemma3+",
    "gemma-2": "gemma2",
    "llava|pixtral": "llava+",
    "Mistral-Small": "mistral3+",
    "Mixtral": "mixtral",
    "InternVL": "internvl+",
    "Phi-3": "phi3",
    "Mellum": "mellum",
    "Step-3.5": "step3p7+",
    "MiniMax-M2": "minimax_m2",
    "Muse-Glimmer": "muse_glimmer+",
    "Nemotron": "nemotron_h",
    "Hy3": "hy_v3",
    "Trinity": "afmoe",
    "granite-4.0": "granitemoehybrid",
    "PowerMoE": "granitemoe",
    "North-Mini": "cohere2_moe",
}
# The recipes' groups and blocks are of up to 128.
_WIDE = {name: {64: 256, 128: 256, 32: 128, 16: 64}.get(size, size) for name, size in TINY.items()}
_WIDE |= {"qk_nope_head_dim": 64, "qk_rope_head_dim": 64}
_WIDE |= {"mamba_n_heads": 4, "mamba_d_head": 128, "mamba_head_dim": 128}


def _rotary(*sections: int, **more: Any) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    return {"rope_parameters": rope | more}


_TEXT: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), _rotary(12, 10, 10)),
    "mllama": {"cross_attention_layers": [2]},
}


def tiny_source(family: str, model: str, folder: Path) -> Path:
    name = family.removesuffix("+")
    settings = tiny_settings(CONFIG_MAPPING[name], sizes=_WIDE)
    text = dict(_TEXT.get(name, {}))
    if name == "gemma4" and re.search(r"A\d+B", model):
        text |= {"enable_moe_block": True}
    if text:
        inner = type(settings["text_config"])
        settings["text_config"] = inner(**tiny_settings(inner, sizes=_WIDE) | text)
    has_images = family.endswith("+")
    return save_tiny(name, folder, torch.bfloat16, multimodal=has_images, most=None, **settings)


def try_recipe(row: dict[str, Any], work: Path) -> tuple[str, str]:
    try:
        recipe = load_recipe(row["recipe"], {})
    except InputError as error:
        return UNREAD, str(error)
    model = row["model"] or row["from"]
    family = next(each for pattern, each in _FAMILIES.items() if re.search(pattern, model))
    if not family:
        return AUDIO, ""
    try:
        source = _source(family, model if family == "gemma4+" else "", work)
    except Exception as error:
        return UNBUILT, f"{family}: {error!r:.200}"
    with tempfile.TemporaryDirectory(dir=work) as folder:
        out = Path(folder, "out")
        try:
            steps = {"tune": 1} if recipe.tune else {}
            rows = token_rows([32] * 4)
            quantize(source, out, rows, recipe=row["recipe"], threads=1, quiet=True, **steps)
            verify(out)
        except InputError as error:
            return REFUSED, str(error)
        except Exception as error:
            return WRONG, f"{error!r:.400}"
    return EXPORTED, ""


@cache
def _source(family: str, model: str, work: Path) -> Path:
    return tiny_source(family, model, Path(tempfile.mkdtemp(dir=work), "model"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], help="a part of `from`")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as work, args.recipes.open(encoding="utf-8") as lines:
        for row in map(json.loads, lines):
            if any(part in row["from"] for part in args.only):
                outcome, why = try_recipe(row, Path(work))
                counts[outcome] += 1
                print(outcome, row["from"], why, sep=" | ", flush=True)
    print(dict(counts))
    sys.exit(WRONG in counts)


if __name__ == "__main__":
    main()
