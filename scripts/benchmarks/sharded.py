"""`ShardedModel` on one worker and on two, with one thread each: calibrating, and a forward.

python -m scripts.benchmarks.sharded [MODEL]
"""

import argparse
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator import ShardedModel
from workers.runtime.machine import keep_freed_memory


def gather_hessians(block: nn.Module, index: int, batches: Sequence[Any]) -> float:
    """Returns the sum of their norms, by which the runs are compared."""
    layers = [each for each in block.modules() if isinstance(each, nn.Linear)]
    hessians = {each: each.weight.new_zeros(each.in_features, each.in_features) for each in layers}

    def add(layer: nn.Linear, args: tuple[Tensor, ...]) -> None:
        x = args[0].flatten(0, -2)
        hessians[layer].addmm_(x.T, x)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(add))
        for args, kwargs in batches:
            block(*args, **kwargs)
    return sum(float(each.norm()) for each in hessians.values())


def measure(model: str, workers: int, rows: int, length: int) -> tuple[float, float, Tensor]:
    """The seconds of both, without the workers' start, and what calibrating found."""
    with ShardedModel.from_pretrained(model, workers=workers, threads=1, dtype="float32") as held:
        vocabulary = held.config.get_text_config().vocab_size
        ids = torch.randint(vocabulary, (rows, length), generator=torch.Generator().manual_seed(0))
        held(ids[:1, :8])  # both then read the weights from the page cache
        options = {"samples": rows, "seq_len": length, "batch_tokens": length}
        started = time.perf_counter()
        found = held.calibrate(ids.tolist(), gather_hessians, schedule="pipeline", **options)
        calibrated = time.perf_counter()
        held(ids, logits_to_keep=1)
        return calibrated - started, time.perf_counter() - calibrated, torch.tensor(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--seq-len", type=int, default=384)
    args = parser.parse_args()
    keep_freed_memory()  # as actors do; the single worker runs in this process
    one, two = (measure(args.model, workers, args.samples, args.seq_len) for workers in (1, 2))
    torch.testing.assert_close(two[2], one[2], rtol=1e-4, atol=0)
    print(f"{args.model}, {args.samples} rows of {args.seq_len} tokens; the Hessians agree")
    print("Call | One worker, s | Two workers, s | Ratio")
    for name, alone, together in zip(("calibrate", "forward"), one[:2], two[:2], strict=True):
        print(name, f"{alone:.1f}", f"{together:.1f}", f"{alone / together:.2f}", sep=" | ")


if __name__ == "__main__":
    main()
