"""`--target-bits` against even mixes of the same size, by KL in stock transformers.

    python -m scripts.benchmarks.target_bits MODEL --data rows.jsonl --test other.jsonl --work DIR

An even mix gives every other block the higher of two precisions. The target is that mix's size.
"""

import json
import time
from typing import Any

from orchestrator import quantize
from orchestrator.source.finding import locate
from scripts.benchmarks.loss import Judge
from scripts.benchmarks.measure import workload_parser


def main() -> None:
    parser = workload_parser(__doc__)
    parser.add_argument("--bits", type=int, nargs=2, default=[3, 4], metavar=("LOW", "HIGH"))
    parser.add_argument("--only-these", action="store_true", help="choose between just those two")
    parser.add_argument("--schedule", default="pipeline")
    parser.add_argument("--test-samples", type=int, default=8)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    model = locate(args.model)
    low, high = args.bits
    judge = Judge(model, args.test, args.test_samples, args.seq_len)
    names = ("data", "samples", "seq_len", "group_size", "workers", "schedule")
    job = {name: getattr(args, name) for name in names} | {"scheme": f"W{low}A16"}
    print("| Run | Bits a weight | Seconds | KL |\n" + "|---" * 4 + "|", flush=True)

    def run(label: str, **recipe: Any) -> float:
        out = args.work / label.split()[0]
        started = time.perf_counter()
        quantize(model, out, no_shuffle=True, overwrite=True, quiet=True, **job, **recipe)
        seconds = time.perf_counter() - started
        bits = json.loads((out / "shardline-report.json").read_text())["bits_per_weight"]
        print(f"| {label} | {bits:.3f} | {seconds:.1f} | {judge.kl(out):.5f} |", flush=True)
        return bits

    every_other = [{"targets": r"re:.*\.\d*[13579]\.", "scheme": f"W{high}A16"}]
    size = run(f"even mix of {low} and {high}", groups=every_other)
    run("target-bits", target_bits=size, bit_choices=args.bits if args.only_these else None)


if __name__ == "__main__":
    main()
