"""The tensors that stay in float32 when a model runs in half precision."""

import re
from typing import Any

import torch

from workers.model.layout import Layout


def kept_in_float32(model: Any, dtype: torch.dtype) -> set[str]:
    """The parameters and buffers that transformers loads as float32 when asked for `dtype`."""
    patterns = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
    return {
        name
        for name, tensor in model.state_dict(keep_vars=True).items()
        if tensor.is_floating_point() and any(re.search(pattern, name) for pattern in patterns)
    }


def float32_keys(model: Any, layout: Layout, dtype: torch.dtype) -> set[str]:
    """The same, by their names in the checkpoint."""
    names = kept_in_float32(model, dtype) & layout.origins.keys()
    return {key for name in names for key in layout.origins[name].keys}


def float32_routing_biases(layout: Layout) -> set[str]:
    """Those stored in float32. vLLM keeps them so even where transformers does not (MiniMax-M2)."""
    return {
        name
        for name, origin in layout.origins.items()
        if name.endswith(".e_score_correction_bias")
        and layout.checkpoint.tensors[origin.keys[0]].dtype == torch.float32
    }
