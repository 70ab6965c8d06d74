"""Plain rounding without data, beside llm-compressor's `model_free_ptq` and a copy of the source.

    python -m scripts.benchmarks.no_data MODEL --work DIR [--baseline CHECKOUT]

All are whole commands on every core, with the source in the page cache. Equal digests show that
the version at --baseline writes the same bytes.
"""

import argparse
import shutil
from pathlib import Path

from orchestrator.source.finding import locate
from scripts.benchmarks.measure import seconds_of, shardline
from scripts.benchmarks.speed import ROOT, digest, peer_python
from workers.runtime.machine import usable_cores

_PEER = """
import sys
from llmcompressor import model_free_ptq

model, out, scheme, threads = sys.argv[1:]
ignore = ["lm_head", "re:.*embed_tokens"]
model_free_ptq(model, out, scheme, ignore=ignore, max_workers=int(threads), device="cpu")
"""
_COPY = 'cp -rL "$0" "$1" && sync "$1"/*'


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("model")
    parser.add_argument("--work", type=Path, required=True, help="a folder for the exports")
    parser.add_argument("--schemes", nargs="+", default=["FP8_DYNAMIC", "NVFP4A16"])
    parser.add_argument("--peer-env", type=Path, default=ROOT / ".venv-peer")
    parser.add_argument("--baseline", type=Path, help="a checkout of another version")
    args = parser.parse_args()

    model = locate(args.model)
    args.work.mkdir(parents=True)
    out = args.work / "export"

    def run(command: list[object]) -> tuple[float, str]:
        found = seconds_of(command, args.work / "log"), digest(out)
        shutil.rmtree(out)
        return found

    copy: list[object] = ["sh", "-c", _COPY, model, out]
    run(copy)  # which fills the page cache
    print(f"Copying the source takes {run(copy)[0]:.1f} s.")
    print("Scheme | Run | Seconds | Speed | Bytes")
    for scheme in args.schemes:
        flags = ["--scheme", scheme, "--method", "rtn"]
        peer = [peer_python(args.peer_env), "-P", "-c", _PEER, model, out, scheme, usable_cores()]
        results = {"peer": run(peer), "shardline": run(shardline(model, out, *flags))}
        if args.baseline:
            results["baseline"] = run(shardline(model, out, *flags, checkout=args.baseline))
        for name, (seconds, key) in results.items():
            speed = results["peer"][0] / seconds
            print(scheme, name, f"{seconds:.1f}", f"{speed:.2f}", key, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
