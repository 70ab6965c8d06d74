"""The tiny models, and the settings with which the sweep exports them."""

from typing import Any

from orchestrator.recipe import ready_recipes

# Every width is whole blocks of 128 on each of two ranks, so that no refusal is for being tiny.
_SIZES = {"hidden_size": 256, "head_dim": 128, "num_attention_heads": 2, "layers": 1}
MODELS: dict[str, dict[str, Any]] = {
    "dense": {"family": "llama", "intermediate_size": 256, **_SIZES},
    "experts": {"family": "qwen3_moe", "moe_intermediate_size": 256, **_SIZES},
}
_INTEGER = [f"W{bits}A{inputs}" for inputs in (16, 8, 4) for bits in range(2, min(inputs, 8) + 1)]
_OTHER = [
    *("W4AFP8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "NVFP4A16"),
    *("MXFP4", "MXFP4A16", "MXFP4XFP8", "MXFP8", "MXFP8A16"),
]
_SETTINGS: dict[str, dict[str, Any]] = {
    "no-compress": {"scheme": "W4A16", "compress": False},
    "packed-W6A8": {"scheme": "W6A8", "format": "pack-quantized"},
    "row-scales": {"scheme": "W4A16", "group_size": -1},
    "groups-of-16": {"scheme": "W4A16", "group_size": 16},
    "groups-of-32": {"scheme": "W4A16", "group_size": 32},
    "blocks-of-64": {"scheme": "FP8_BLOCK", "group_size": 64},
    "cache-by-head": {"scheme": "FP8_DYNAMIC", "kv_cache": "fp8_head"},
    "head": {"scheme": "W4A16", "groups": [{"targets": ["lm_head"], "scheme": "W8A16"}]},
}


def settings() -> dict[str, dict[str, Any]]:
    """Keywords of `quantize`, by name. Plain rounding stores what any method does."""
    schemes = [*_INTEGER, *(f"{name}_ASYM" for name in _INTEGER), *_OTHER]
    plain = {name: {"scheme": name} for name in schemes} | _SETTINGS
    rounded = {name: {**each, "method": "rtn"} for name, each in plain.items()}
    return rounded | {name: {"recipe": name} for name in sorted(ready_recipes())}
