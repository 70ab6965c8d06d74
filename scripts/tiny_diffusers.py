"""Tiny random diffusers models, each with the inputs of a forward."""

from collections.abc import Callable
from typing import Any

import diffusers
import torch
from torch import randn

_UNET = {
    "block_out_channels": (8, 16),
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "sample_size": 8,
}
_CONDITIONED = _UNET | {
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "cross_attention_dim": 16,
    "attention_head_dim": 4,
}
_HEADS = {"num_layers": 2, "attention_head_dim": 8, "num_attention_heads": 2, "in_channels": 4}
_CODER = _UNET | {
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
}
_STEP = torch.tensor([3])
# By class: its settings, and the arguments of its forward.
MODELS: dict[str, tuple[dict[str, Any], Callable[[], dict[str, Any]]]] = {
    "UNet2DModel": (
        _UNET
        | {
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        },
        lambda: {"sample": randn(1, 3, 8, 8), "timestep": _STEP},
    ),
    "UNet2DConditionModel": (
        _CONDITIONED | {"up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D")},
        lambda: {"sample": randn(1, 4, 8, 8), **_prompt()},
    ),
    "AutoencoderKL": (_CODER, lambda: {"sample": randn(1, 3, 8, 8)}),
    "VQModel": (_CODER, lambda: {"sample": randn(1, 3, 8, 8)}),
    "AutoencoderOobleck": (  # a vocoder, under weight_norm
        {
            "encoder_hidden_size": 8,
            "downsampling_ratios": [2, 2],
            "channel_multiples": [1, 2],
            "decoder_channels": 8,
            "decoder_input_channels": 4,
        },
        lambda: {"sample": randn(1, 2, 64)},
    ),
    "DiTTransformer2DModel": (
        _HEADS | {"sample_size": 8, "norm_num_groups": 4},
        lambda: {"hidden_states": randn(1, 4, 8, 8), "timestep": _STEP, "class_labels": _STEP},
    ),
    "SD3Transformer2DModel": (
        _HEADS
        | {
            "sample_size": 8,
            "joint_attention_dim": 16,
            "caption_projection_dim": 16,
            "pooled_projection_dim": 8,
            "out_channels": 4,
        },
        lambda: {
            "hidden_states": randn(1, 4, 8, 8),
            "pooled_projections": randn(1, 8),
            **_prompt(),
        },
    ),
    "FluxTransformer2DModel": (
        _HEADS
        | {
            "num_single_layers": 2,
            "joint_attention_dim": 16,
            "pooled_projection_dim": 8,
            "axes_dims_rope": (2, 2, 4),
        },
        lambda: {
            "hidden_states": randn(1, 6, 4),
            "pooled_projections": randn(1, 8),
            "img_ids": randn(6, 3),
            "txt_ids": randn(5, 3),
            **_prompt(),
        },
    ),
    "WanTransformer3DModel": (
        _HEADS
        | {
            "attention_head_dim": 12,
            "out_channels": 4,
            "text_dim": 16,
            "ffn_dim": 16,
            "rope_max_seq_len": 16,
        },
        lambda: {"hidden_states": randn(1, 4, 2, 4, 4), **_prompt()},
    ),
}


def tiny_diffusers(name: str) -> tuple[Any, dict[str, Any]]:
    settings, inputs = MODELS[name]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return getattr(diffusers, name)(**settings).eval(), inputs()


def _prompt() -> dict[str, Any]:
    return {"timestep": _STEP, "encoder_hidden_states": randn(1, 5, 16)}
