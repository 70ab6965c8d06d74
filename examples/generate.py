"""Load an export in stock transformers, and answer a question with it.

python examples/generate.py EXPORT "Why is the sky blue?" [--host-memory 200MB]

With `--host-memory`, the weights stay in the export's files and are read as the model runs.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from workers import load_offloaded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export")
    parser.add_argument("question")
    parser.add_argument("--host-memory")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.export)
    if args.host_memory is None:
        model = AutoModelForCausalLM.from_pretrained(args.export, dtype=torch.float32)
    else:
        model = load_offloaded(args.export, "cpu", dtype="float32", host_memory=args.host_memory)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": args.question}],
        add_generation_prompt=True,
        return_tensors="pt",
    )
    output = model.generate(**inputs, max_new_tokens=48, do_sample=False)
    answer = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    print(f"> {args.question}\n{answer}")


if __name__ == "__main__":
    main()
