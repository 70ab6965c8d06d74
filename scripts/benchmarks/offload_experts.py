"""The bytes that an offloaded mixture reads to generate, beside what its whole blocks hold.

python -m scripts.benchmarks.offload_experts [MODEL]
"""

import argparse
import sys
from typing import Any

import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from orchestrator.source.finding import locate
from scripts.benchmarks.measure import MIB
from workers import load_offloaded
from workers.offload import offloaded_dispatch
from workers.offload.models import block_names

QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]


def generated(model: Any, prompt: Any, tokens: int) -> tuple[list[int], int]:
    """The tokens, and the bytes that the process asked of any file meanwhile."""
    before = psutil.Process().io_counters().read_chars
    output = model.generate(**prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)
    return output[0].tolist(), psutil.Process().io_counters().read_chars - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tokens", type=int, default=32)
    args = parser.parse_args()
    source = locate(args.model)
    prompt = AutoTokenizer.from_pretrained(source).apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    blocks = map(model.get_submodule, block_names(model))
    whole = args.tokens * sum(each.nbytes for block in blocks for each in block.parameters())
    expected, _ = generated(model, prompt, args.tokens)
    print(f"{prompt['input_ids'].numel()} tokens in, {args.tokens} out")
    print(f"Whole blocks would read {whole // MIB} MiB")
    print("Disk tier | Read, MiB | Share | The plain model's tokens")
    same = []
    for name, offloaded in {
        "offloaded_dispatch": offloaded_dispatch(model, "cpu", "disk"),
        "load_offloaded": load_offloaded(source, "cpu", dtype=torch.bfloat16),
    }.items():
        tokens, read = generated(offloaded, prompt, args.tokens)
        same.append(tokens == expected)
        print(name, read // MIB, f"{read / whole:.2f}", same[-1], sep=" | ")
    sys.exit(not all(same))


if __name__ == "__main__":
    main()
