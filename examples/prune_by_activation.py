"""Your own algorithm on a sharded model: drop the weights whose size times input is least.

python examples/prune_by_activation.py MODEL rows.jsonl OUT --workers 2
"""

import argparse
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator import ShardedModel


def prune_half(block: nn.Module, index: int, batches: Sequence[Any]) -> int:
    """Runs on the block's owner. Returns how many weights it set to zero."""
    energy: dict[nn.Linear, Tensor] = {}

    def record(layer: nn.Linear, args: tuple[Tensor, ...]) -> None:
        squares = args[0].flatten(0, -2).float().square().sum(0)
        energy[layer] = energy.get(layer, 0) + squares

    with ExitStack() as hooks:
        for layer in block.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(record))
        for args, kwargs in batches:
            block(*args, **kwargs)
    for layer, squares in energy.items():
        scores = layer.weight.abs() * squares.sqrt()
        weakest = scores.argsort(dim=1)[:, : layer.in_features // 2]
        layer.weight.scatter_(1, weakest, 0)
    return sum(int(torch.eq(layer.weight, 0).sum()) for layer in energy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "data", "out"):
        parser.add_argument(name)
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    with ShardedModel.from_pretrained(args.model, workers=args.workers) as model:
        zeros = model.calibrate(args.data, prune_half, samples=64, seq_len=512)
        model.save_pretrained(args.out)
    print(f"{sum(zeros):,} weights are zero in {args.out}")


if __name__ == "__main__":
    main()
