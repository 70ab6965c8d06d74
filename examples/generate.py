"""Load an export, and answer a question with it.

python examples/generate.py EXPORT "Why is the sky blue?" [--host-memory 200MB]

Stock transformers loads the export, unless its config says that transformers cannot. Then, and with
`--host-memory`, `load_offloaded` does: the weights stay in the export's files, and are read as the
model runs.
"""

import argparse

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from workers import load_offloaded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export")
    parser.add_argument("question")
    parser.add_argument("--host-memory")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.export)
    config = AutoConfig.from_pretrained(args.export)
    if args.host_memory is None and not hasattr(config, "transformers_weights"):
        # transformers decodes FP4 and MX weights, whose scales have a type of their own, to
        # bfloat16. For the others, float32 is faster on most CPUs.
        groups = getattr(config, "quantization_config", {}).get("config_groups", {}).values()
        is_micro = any(group["weights"].get("scale_dtype") for group in groups)
        dtype = torch.bfloat16 if is_micro else torch.float32
        model = AutoModelForCausalLM.from_pretrained(args.export, dtype=dtype)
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
