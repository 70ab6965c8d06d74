"""Peak memory as a checkpoint of four times the host budget is loaded, run, changed and saved.

python -m scripts.benchmarks.offload_memory [MODEL]
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from orchestrator.source.finding import locate
from scripts.benchmarks.measure import MIB
from workers import load_offloaded

IDS = torch.arange(64)[None] + 100
FACTOR = 0.5  # every weight of the blocks is multiplied by it


def status(name: str) -> int:
    """The kernel's count for this process, mapped files included."""
    return int(re.findall(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10


@torch.no_grad()
def change(model: torch.nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if ".layers." in name:
            for part in parameter if parameter.ndim == 3 else [parameter]:  # an expert at a time
                part.mul_(FACTOR)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    source = locate(parser.parse_args().model)
    budget = sum(file.stat().st_size for file in source.glob("*.safetensors")) // 4
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    start = status("VmRSS")
    print(f"host budget {budget // MIB} MiB; the process starts at {start // MIB} MiB")
    print("After | Peak above the start, MiB | Of the budget")

    def report(step: str) -> None:
        peak = status("VmHWM") - start
        print(step, peak // MIB, f"{peak / budget:.2f}", sep=" | ", flush=True)

    with tempfile.TemporaryDirectory(dir=".") as folder:
        model = load_offloaded(source, "cpu", host_memory=budget, offload_dir=folder)
        report("loading")
        model(IDS, use_cache=False, logits_to_keep=1)
        report("a forward")
        change(model)
        report("changing")
        model.save_pretrained(saved := Path(folder, "saved"))
        report("saving")
        plain, loaded = map(AutoModelForCausalLM.from_pretrained, (source, saved))
        change(plain)
        pairs = zip(plain.state_dict().values(), loaded.state_dict().values(), strict=True)
        right = all(torch.equal(*pair) for pair in pairs)
    print(f"transformers loads the changed weights: {right}")
    sys.exit(not right)


if __name__ == "__main__":
    main()
