"""Each scheme in llm-compressor and in Shardline, one whole command after the other: time and KL.

    python -m scripts.benchmarks.schemes MODEL --data rows.jsonl --test held-out.jsonl --work DIR

Both tools get the same steps and the same format. The peer has its `imatrix_mse` observer and every
core, and Shardline two one-thread workers. Ratios are to the peer. A command whose result is
already in DIR is not run again, so the table can be made in parts.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import yaml

from orchestrator.source.finding import locate
from scripts.benchmarks.loss import Judge, name_experts_as_mixtral
from scripts.benchmarks.measure import seconds_of, shardline, workload_parser
from scripts.benchmarks.speed import ROOT, peer_python

# By row: Shardline's recipe, and the peer's modifiers before the one that rounds.
ROWS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "w8a8-smoothquant": (
        {"scheme": "W8A8", "smoothing": "smoothquant", "smoothing_strength": 0.8},
        {"SmoothQuantModifier": {"smoothing_strength": 0.8}},
    ),
    "fp8-static": ({"scheme": "FP8"}, {}),
    "nvfp4": ({"scheme": "NVFP4"}, {}),
    "mxfp4": ({"scheme": "MXFP4"}, {}),
    "w3a16": ({"scheme": "W3A16"}, {}),
    "awq": ({"scheme": "W4A16_ASYM", "method": "awq"}, {"AWQModifier": {"duo_scaling": "both"}}),
}
_GROUPED = ("w3a16", "awq")


def peer_recipe(row: str, group_size: int, observer: str) -> dict[str, Any]:
    recipe, before = ROWS[row]
    rounding = {"ignore": ["lm_head"], "scheme": recipe["scheme"]}
    if row in _GROUPED:
        bits = int(recipe["scheme"][1])
        symmetric = "ASYM" not in recipe["scheme"]
        weights = {"num_bits": bits, "symmetric": symmetric, "group_size": group_size}
        rounding["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": weights}}
        del rounding["scheme"]
    rounding["weight_observer"] = observer
    name = "QuantizationModifier" if "method" in recipe else "GPTQModifier"
    return {"default_stage": {"default_modifiers": {**before, name: rounding}}}


def command_for(
    row: str, run: str, model: Path, out: Path, args: argparse.Namespace
) -> list[object]:
    job = ["--data", args.data, "--samples", args.samples, "--seq-len", args.seq_len]
    job += ["--recipe", recipe := out.with_suffix(".yaml")]
    if run == "peer":
        settings = peer_recipe(row, args.group_size, args.peer_observer)
        recipe.write_text(yaml.safe_dump(settings, sort_keys=False))
        start = [peer_python(args.peer_env), "-P", Path(__file__).with_name("peer.py")]
        return [*start, model, "--out", out, *job]
    recipe.write_text(yaml.safe_dump(ROWS[row][0]))
    job += ["--group-size", args.group_size] if row in _GROUPED else []
    pool = ["--schedule", run, "--workers", args.workers, "--threads", 1]
    return shardline(model, out, *job, "--no-shuffle", "--overwrite", *pool)


def main() -> None:
    parser = workload_parser(__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    schedules = ["pipeline", "sequential"]
    parser.add_argument("--schedules", nargs="*", choices=schedules, default=schedules)
    parser.add_argument("--peer-env", type=Path, default=ROOT / ".venv-peer")
    parser.add_argument("--peer-observer", default="imatrix_mse", help="for its weights")
    parser.add_argument("--test-samples", type=int, default=8)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    model = locate(args.model)
    args.work.mkdir(parents=True, exist_ok=True)
    judge = Judge(model, args.test, args.test_samples, args.seq_len)
    print(
        "| Scheme | Run | Seconds | Time ratio | KL | KL ratio |\n" + "|---" * 6 + "|", flush=True
    )
    for row in args.rows:
        results: dict[str, dict[str, float]] = {}
        for run in ("peer", *args.schedules):
            out = args.work / f"{row}-{run}"
            if not (record := out.with_suffix(".json")).exists():
                seconds = seconds_of(
                    command_for(row, run, model, out, args), out.with_suffix(".log")
                )
                if run == "peer":
                    name_experts_as_mixtral(out)
                record.write_text(json.dumps({"seconds": seconds, "kl": judge.kl(out)}))
            own = results[run] = json.loads(record.read_text())
            time, loss = (own[key] / results["peer"][key] for key in ("seconds", "kl"))
            cells = f"{own['seconds']:.1f} | {time:.2f} | {own['kl']:.5f} | {loss:.2f}"
            print(f"| {row} | {run} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
