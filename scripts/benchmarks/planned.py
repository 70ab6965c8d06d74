"""Planned memory beside measured, on random models of different shape.

    python -m scripts.benchmarks.planned [JOB ...]

`large` is a checkpoint of over 8 GiB, and runs only when it is named.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from orchestrator import plan_job
from scripts.benchmarks.measure import MIB, peak_memory_of, shardline
from scripts.shaped import save_shaped
from scripts.tiny import token_rows


def _shape(family: str, blocks: int, width: int, inner: int, words: int) -> dict[str, Any]:
    sizes = {"num_hidden_layers": blocks, "hidden_size": width, "intermediate_size": inner}
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": 2}
    return {"model_type": family, "vocab_size": words, **sizes, **heads}


_EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 384}
_METHODS = {"awq": "awq", "plain": "rtn"}
# A model, and the rows and tokens that it is calibrated on.
JOBS = {
    "wide": (_shape("llama", 3, 1536, 4096, 1024), 4, 256),
    "long": (_shape("qwen2", 5, 256, 768, 150_000), 64, 512),
    "experts": (_shape("qwen3_moe", 3, 512, 1024, 8192) | _EXPERTS, 8, 512),
    "small": (_shape("llama", 4, 128, 256, 1024), 8, 64),
    "awq": (_shape("llama", 2, 1024, 4096, 8000), 8, 256),
    "plain": (_shape("llama", 4, 2048, 5632, 32_000), 1, 1),
    "large": (_shape("llama", 200, 1024, 2816, 32_000) | {"dtype": torch.float32}, 2, 128),
}


def main() -> None:
    print("Model | Schedule | Worker: planned, measured, ratio | All processes: the same | Seconds")
    for name in sys.argv[1:] or [each for each in JOBS if each != "large"]:
        settings, count, length = JOBS[name]
        method = _METHODS.get(name, "gptq")
        with tempfile.TemporaryDirectory() as folder:
            work = Path(folder)
            model = save_shaped(work / name, **settings)
            data = work / "rows.jsonl"
            out = work / "out"
            data.write_text(
                "".join(f'{{"input_ids": {r}}}\n' for r in token_rows([length] * count))
            )
            schedules = ["pipeline"] if name in ("large", "plain") else ["pipeline", "sequential"]
            for schedule in schedules:
                plan = plan_job(model, data, workers=2, schedule=schedule, method=method)
                flags = ("--data", data, "--workers", 2, "--schedule", schedule, "--method", method)
                together = peak_memory_of(shardline(model, out, *flags), work / "log")
                report = json.loads((out / "shardline-report.json").read_text())
                worker = max(each["peak_rss_bytes"] for each in report["workers"])
                pairs = ((plan["host_bytes"], worker), (plan["node_bytes"], together))
                cells = [f"{a / MIB:.0f} MiB, {b / MIB:.0f} MiB, {a / b:.2f}" for a, b in pairs]
                cells.append(f"{plan['seconds']:.0f} planned, {report['seconds']['total']:.0f}")
                label = f"{name} ({report['source_bytes'] / MIB:.0f} MiB)"
                print(label, schedule, *cells, sep=" | ", flush=True)
                shutil.rmtree(out)


if __name__ == "__main__":
    main()
