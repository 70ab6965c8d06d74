"""The table of estimates in docs/planning.md, from checkpoints that have only headers.

python -m scripts.plan_examples
"""

import sys
import tempfile
import time
from itertools import product
from pathlib import Path

from orchestrator import plan_job
from orchestrator.base.progress import duration
from scripts.shaped import SHAPES, save_shaped
from workers.errors import size

_SIZES = ("device", "host", "scratch", "network")


def main() -> None:
    print("| Model | Schedule | GPUs | Device | Host | Scratch | Network | Time | Useful GPUs |")
    print("|---" * 9 + "|")
    for name in ("Llama-3-70B", "DeepSeek-V3"):
        with tempfile.TemporaryDirectory() as folder:
            model = save_shaped(Path(folder), placeholders=True, **SHAPES[name])
            for schedule, gpus in product(("sequential", "pipeline"), (8, 32, 128)):
                started = time.perf_counter()
                plan = plan_job(model, gpu="h100", workers=gpus, schedule=schedule)
                cells = [name, f"`{schedule}`", gpus, *(size(plan[f"{k}_bytes"]) for k in _SIZES)]
                cells += [duration(plan["seconds"]), plan["useful_workers"], *plan["problems"]]
                print("|", " | ".join(map(str, cells)), "|", flush=True)
        print(
            f"{name}: {size(plan['source_bytes'])} to {size(plan['output_bytes'])}, serving at "
            f"{plan['serve_tp']}; planned in {time.perf_counter() - started:.1f} s",
            file=sys.stderr,
        )


if __name__ == "__main__":
    main()
