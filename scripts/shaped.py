"""Checkpoints of any size with a real model's shapes, written without ever holding the model."""

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from safetensors.torch import save_file

from workers.storage.headers import INDEX

_SHARD_BYTES = 1 << 30
_LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8}
_LLAMA["max_position_embeddings"] = 8192
# From the models' published configs.
SHAPES: dict[str, dict[str, Any]] = {
    "Llama-3-8B": _LLAMA
    | {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32},
    "Llama-3-70B": _LLAMA
    | {
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_attention_heads": 64,
        "num_hidden_layers": 80,
    },
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "head_dim": 128,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 48,
    },
    "DeepSeek-V3": {"model_type": "deepseek_v3"},  # transformers' defaults are this model's
}


def save_shaped(
    folder: Path, placeholders: bool = False, dtype: Any = torch.bfloat16, **settings: Any
) -> Path:
    """Random weights. A `placeholders` checkpoint is bfloat16 headers in files full of holes."""
    config = transformers.AutoConfig.for_model(**settings)
    with init_empty_weights(), torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.dtype = dtype
    config.save_pretrained(folder)
    shards: list[dict[str, torch.Size]] = []
    room = 0
    for name, shape in _stored_shapes(model):
        if 2 * shape.numel() > room:
            shards.append({})
            room = _SHARD_BYTES * (8 if placeholders else 1)
        shards[-1][name] = shape
        room -= 2 * shape.numel()
    files: dict[str, str] = {}
    generator = torch.Generator().manual_seed(0)
    for number, shapes in enumerate(shards, 1):
        path = folder / f"model-{number:05d}.safetensors"
        if placeholders:
            _write_header(path, shapes)
        else:
            save_file(
                {k: _random(v, generator).to(dtype) for k, v in shapes.items()},
                path,
                {"format": "pt"},
            )
        files |= dict.fromkeys(shapes, path.name)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def _stored_shapes(model: Any) -> Iterator[tuple[str, torch.Size]]:
    """Experts are stored one matrix each."""
    for name, tensor in model.state_dict().items():
        parent, _, leaf = name.rpartition(".")
        if tensor.ndim < 3:
            yield name, tensor.shape
            continue
        leaves = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
        shape = torch.Size((tensor.shape[1] // len(leaves), tensor.shape[2]))
        yield from (
            (f"{parent}.{at}.{n}.weight", shape) for at in range(len(tensor)) for n in leaves
        )


def _random(shape: torch.Size, generator: torch.Generator) -> torch.Tensor:
    if len(shape) < 2:
        return torch.ones(shape, dtype=torch.bfloat16)
    # Each row is a window, at a random place, on one run of noise: far faster than drawing all.
    noise = torch.randn(shape[1] + (1 << 20), generator=generator) / shape[1] ** 0.5
    starts = torch.randperm(1 << 20, generator=generator)[: shape[0]]
    return noise.bfloat16().unfold(0, shape[1], 1)[starts]


def _write_header(path: Path, shapes: dict[str, torch.Size]) -> None:
    header = {}
    end = 0
    for name, shape in shapes.items():
        offsets = [end, end := end + 2 * shape.numel()]
        header[name] = {"dtype": "BF16", "shape": list(shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
