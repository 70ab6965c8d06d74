"""Change every block on its owner, then gather the full state dict into one file.

python examples/gather_state_dict.py MODEL weights.pt --workers 2
"""

import argparse

import torch
from torch import nn

from orchestrator import ShardedModel


def clip_outliers(block: nn.Module, index: int) -> None:
    for layer in block.modules():
        if isinstance(layer, nn.Linear):
            limit = 3 * float(layer.weight.std())
            layer.weight.clamp_(-limit, limit)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("file")
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    with ShardedModel.from_pretrained(args.model, workers=args.workers) as model:
        model.map_blocks(clip_outliers)
        state = model.state_dict()  # refuses if it cannot fit; save_pretrained streams instead
    with open(args.file, "xb") as file:
        torch.save(state, file)
    print(f"{len(state)} tensors in {args.file}")


if __name__ == "__main__":
    main()
