"""Your own method on two workers: clip each group of 4-bit weights where its inputs lose least."""

import sys
from typing import Any

import torch
from compressed_tensors import quantization as ct
from torch import nn

from orchestrator import ShardedModel

WEIGHTS = ct.QuantizationArgs(num_bits=4, strategy="group", group_size=32)


def quantize_block(block: nn.Module, index: int, batches: Any) -> None:
    layers: list[Any] = [each for each in block.modules() if isinstance(each, nn.Linear)]
    energy = {each: torch.zeros_like(each.weight[0], dtype=torch.float32) for each in layers}

    def record(layer: nn.Linear, args: Any) -> None:
        energy[layer] += args[0].flatten(0, -2).float().square().sum(0)

    hooks = [layer.register_forward_pre_hook(record) for layer in layers]
    for args, kwargs in batches:
        block(*args, **kwargs)
    for (layer, squares), hook in zip(energy.items(), hooks, strict=True):
        hook.remove()
        w = layer.weight.float().unflatten(1, (-1, WEIGHTS.group_size))
        scales = [w.abs().amax(2, True).clamp(1e-5) / top for top in torch.arange(7, 11, 0.5)]
        errors = ((w - (w / s).round().clamp(-8, 7) * s).square() for s in scales)
        losses = torch.stack([(e * squares.view_as(w[0])).sum(2, True) for e in errors])
        scheme = ct.QuantizationScheme(targets=["Linear"], weights=WEIGHTS)
        ct.initialize_module_for_quantization(layer, scheme)
        layer.weight_scale.copy_(torch.stack(scales).gather(0, losses.argmin(0, True))[0, ..., 0])


model, data, out = sys.argv[1:]  # python examples/own_method.py MODEL rows.jsonl OUT
with ShardedModel.from_pretrained(model, workers=2) as sharded:
    sharded.calibrate(data, quantize_block, schedule="pipeline", samples=32, seq_len=512)
    sharded.save_pretrained(out)  # packed; transformers' from_pretrained loads it
