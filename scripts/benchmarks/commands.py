"""The time of everything else that users call, each as a whole command on every core.

    python -m scripts.benchmarks.commands MODEL --data rows.jsonl --test held-out.jsonl --work DIR

With --baseline, each is followed by the same command of that checkout.
"""

import shutil
from pathlib import Path

from orchestrator.source.finding import locate
from scripts.benchmarks.measure import python_of, seconds_of, workload_parser

_SHARDED = """
import sys, torch
from orchestrator import ShardedModel

with ShardedModel.from_pretrained(sys.argv[1], quiet=True) as model:
    ids = torch.arange(5, 5 + int(sys.argv[2]))[None]
    model(input_ids=ids.expand(4, -1))
    model.generate(ids[:, :32], min_new_tokens=32, max_new_tokens=32)
"""
_VARIANTS = {
    "guided": ["--guided"],
    "tune": ["--tune", "10"],
    "target-bits": ["--target-bits", "3.75"],
    "awq": ["--method", "awq"],
    "prune-experts": ["--prune-experts", "0.25"],
}
_USUAL = ["plan", "verify", "eval", "guided", "tune", "target-bits", "awq", "sharded"]


def main() -> None:
    parser = workload_parser(__doc__)
    parser.add_argument("--only", nargs="+", default=_USUAL, choices=[*_USUAL, "prune-experts"])
    parser.add_argument("--baseline", type=Path, help="a checkout of another version")
    args = parser.parse_args()

    model = locate(args.model)
    args.work.mkdir(parents=True)
    export = args.work / "export"
    sizes = ["--samples", args.samples, "--seq-len", args.seq_len]
    job = [model, "--data", args.data, *sizes, "--group-size", args.group_size, "--no-shuffle"]
    quantize = ["-m", "orchestrator", "quantize", *job, "--out"]
    commands = {
        "quantize": [*quantize, export],
        "plan": ["-m", "orchestrator", "plan", *job],
        "verify": ["-m", "orchestrator", "verify", export],
        "eval": ["-m", "orchestrator", "eval", model, export, "--data", args.test, *sizes],
        "sharded": ["-c", _SHARDED, model, args.seq_len],
        **{name: [*quantize, args.work / name, *flags] for name, flags in _VARIANTS.items()},
    }
    print("Command | Seconds", "| Baseline | Speed" if args.baseline else "")
    for name in ["quantize", *args.only]:
        seconds = []
        for checkout in [None, *filter(None, [args.baseline])]:
            shutil.rmtree(export if name == "quantize" else args.work / name, ignore_errors=True)
            command = [*python_of(checkout), *commands[name]]
            seconds.append(seconds_of(command, args.work / f"{name}.log"))
        ratios = [f"{each / seconds[0]:.2f}" for each in seconds[1:]]
        print(name, *(f"{each:.1f}" for each in seconds), *ratios, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
