"""Check that a change leaves the exports of tiny seeded jobs as they were, byte for byte.

    python -m scripts.same_bytes --record before.json     # in a checkout of the old code
    python -m scripts.same_bytes --compare before.json    # in the new one
    python -m scripts.same_bytes --compare before.json 'moe-*' awq

A job differs if a shard's hash or the export's config does, or an evaluation's figures, or if it
reads, sends or spills more bytes. Both records must come from the same machine and libraries.
"""

import argparse
import fnmatch
import hashlib
import json
import math
import os
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

from scripts.testbed.warm import warm_starts

PIPELINE = {"schedule": "pipeline"}
TWO = {"workers": 2}
NO_DATA = {"data": None, "method": "rtn"}
OWN_GROUPS = {"group_size": None}
STREAMED = {"device_memory": "2MiB"}  # the experts of a block of "wide" take 1.5 MiB
# Each job's model and options. With "eval", the export is then evaluated under those options.
JOBS: dict[str, tuple[str, dict[str, Any]]] = {
    "sequential": ("dense", {"eval": {}}),
    "sequential-classic": ("dense", {"correction": False, "scheme": "W3A16_ASYM"}),
    "sequential-spilled": ("dense", {"host_memory": "20KB", "device_memory": "1MiB"}),
    "sequential-bfloat16": ("bfloat16", {}),
    "sequential-two": ("dense", TWO),
    "pipeline": ("dense", PIPELINE),
    "pipeline-two": ("deep", PIPELINE | TWO | {"eval": TWO}),
    "segments": ("deep", {"segments": 2}),
    "segments-two": ("deep", {"segments": 2} | TWO),
    "moe-sequential": ("moe", {"eval": {}}),
    "moe-sequential-two": ("moe", TWO),
    "moe-pipeline": ("moe", PIPELINE),
    "moe-shared-and-draft": ("drafting", {}),
    "moe-streamed-sequential": ("wide", STREAMED | {"eval": STREAMED}),
    "moe-streamed-pipeline": ("wide", STREAMED | PIPELINE),
    "moe-streamed-guided": ("wide", STREAMED | {"guided": True}),
    "moe-pruned": ("moe", {"prune_experts": 0.25}),
    "moe-pruned-two": ("moe", {"prune_experts": 0.25} | PIPELINE | TWO),
    "no-data": ("dense", NO_DATA),
    "no-data-moe-two": ("moe", NO_DATA | TWO),
    "no-data-head": ("dense", NO_DATA | {"groups": [{"targets": ["lm_head"], "scheme": "W8A16"}]}),
    "draft-layers": ("drafting", NO_DATA | {"mtp": True}),
    "w8a8": ("dense", {"scheme": "W8A8", "smoothing": "smoothquant"} | OWN_GROUPS),
    "fp8-static": ("dense", {"scheme": "FP8", "eval": {}} | OWN_GROUPS),
    "fp8-dynamic": ("moe", NO_DATA | {"scheme": "FP8_DYNAMIC"} | OWN_GROUPS),
    "fp8-block": ("dense", {"scheme": "FP8_BLOCK"}),
    "nvfp4": ("moe", {"scheme": "NVFP4"} | OWN_GROUPS),
    "mxfp4": ("dense", {"scheme": "MXFP4"} | OWN_GROUPS),
    "awq": ("dense", {"method": "awq", "smoothing_steps": 4}),
    "awq-moe-pipeline": ("moe", {"method": "awq", "smoothing_steps": 4} | PIPELINE),
    "sparse-2of4": ("dense", {"sparsity": "2:4"}),
    "sparse-wanda": ("dense", {"sparsity": 0.5, "pruning": "wanda", "scheme": "none"} | OWN_GROUPS),
    "guided": ("deep", {"guided": True}),
    "guided-two": ("dense", {"guided": True} | TWO),
    "tune": ("dense", {"tune": 3}),
    "target-bits": ("dense", {"target_bits": 5.5, "bit_choices": [4, 8]}),
    "kv-cache": ("dense", {"kv_cache": "fp8", "eval": {}}),
}
# The default budgets follow the machine's free memory, so the jobs name theirs.
RESOURCES = {"threads": 1, "quiet": True, "device_memory": "1GiB", "host_memory": "1GiB"}
FIGURES = ("kl", "perplexity", "top_token_agreement")
# These include snapshots, which are taken by the clock. So they are shown, but fail no job.
TIMED_WAYS = ("to_disk", "from_disk")


@cache
def model_folder(name: str, work: Path) -> Path:
    """Save the tiny model of that name below `work`, once."""
    import torch
    from safetensors.torch import load_file, save_file

    from scripts.tiny import save_tiny

    models: dict[str, tuple[str, dict[str, Any]]] = {
        "dense": ("llama", {"layers": 2}),
        "deep": ("llama", {"layers": 4}),
        "bfloat16": ("gemma2", {"layers": 2, "dtype": torch.bfloat16}),
        "moe": ("mixtral", {"layers": 2}),
        "wide": ("mixtral", {"layers": 2, "num_local_experts": 16}),
        "drafting": ("glm4_moe", {"layers": 2}),
    }
    family, settings = models[name]
    folder = save_tiny(family, work / name, **settings)
    if name == "drafting":  # GLM's draft layer is one more block, after the last
        tensors = load_file(folder / "model.safetensors")
        last = {key: value for key, value in tensors.items() if ".layers.1." in key}
        draft = {key.replace(".layers.1.", ".layers.2."): -value for key, value in last.items()}
        # The norm of the next token's embedding is what marks a layer as a draft layer.
        draft["model.layers.2.enorm.weight"] = torch.ones_like(tensors["model.norm.weight"])
        save_file(draft, folder / "mtp.safetensors")
    return folder


def run_job(name: str, work: Path) -> dict[str, Any]:
    """Run one job below `work`, and return its files' hashes, its bytes moved and its figures."""
    from orchestrator import evaluate, quantize
    from scripts.tiny import token_rows

    kind, given = JOBS[name]
    source, out = model_folder(kind, work), work / f"out-{name}"
    rows = token_rows([64, 64, 64, 60, 57, 50, 33, 7])
    options: dict[str, Any] = RESOURCES | {"data": rows, "group_size": 32} | given
    judging = options.pop("eval", None)
    if options["data"] is not None:
        options |= {"samples": len(rows), "batch_tokens": 128}
    report = quantize(source, out, **options)
    files = [*out.glob("*.safetensors"), out / "config.json"]
    moved = Counter[str]()
    for worker in report["workers"]:
        moved["source"] += sum(worker["source_bytes"].values())
        moved.update(sent=worker["sent_bytes"], spilled=worker["spilled_bytes"])
        for block in worker["traffic"]:
            moved.update({way: block[way] for way in TIMED_WAYS})
    figures = {}
    if judging is not None:
        held_out = token_rows([40, 40, 35, 9], seed=5)
        found = evaluate(source, out, held_out, batch_tokens=64, **RESOURCES | judging)
        figures = {figure: found[figure] for figure in FIGURES}
    hashes = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in sorted(files)}
    return {"hashes": hashes, "moved": dict(moved), "figures": figures}


def differences(old: dict[str, Any], new: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Return the differences between two results of a job that fail it, and those that do not."""
    files = sorted(old["hashes"] | new["hashes"])
    changed = [file for file in files if old["hashes"].get(file) != new["hashes"].get(file)]
    faults = [f"other bytes in {', '.join(changed)}"] if changed else []
    for figure, before in old["figures"].items():
        if not math.isclose(before, after := new["figures"][figure], rel_tol=1e-6):
            faults.append(f"{figure} {before:.9g} -> {after:.9g}")
    notes: list[str] = []
    for way in sorted(old["moved"] | new["moved"]):
        before, after = old["moved"].get(way, 0), new["moved"].get(way, 0)
        if before != after:
            is_fault = after > before and way not in TIMED_WAYS
            (faults if is_fault else notes).append(f"{way} {before:,} -> {after:,} bytes")
    return faults, notes


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", default=["*"], help=f"globs of: {' '.join(JOBS)}")
    parser.add_argument("--record", type=Path, help="write the results to this file")
    parser.add_argument("--compare", type=Path, help="compare the results with this record")
    args = parser.parse_args()
    if not (args.record or args.compare):
        parser.error("give --record, --compare or both")
    if unknown := [glob for glob in args.jobs if not fnmatch.filter(JOBS, glob)]:
        parser.error(f"no job matches {', '.join(unknown)}")
    names = [name for name in JOBS if any(fnmatch.fnmatch(name, glob) for glob in args.jobs)]
    recorded = json.loads(args.compare.read_text()) if args.compare else {}
    if args.compare and (missing := [name for name in names if name not in recorded]):
        parser.error(f"{args.compare} has no record of {', '.join(missing)}")
    # Jobs then compute in float32, whether or not the CPU has bfloat16 units.
    os.environ.update(ONEDNN_MAX_CPU_ISA="AVX2", OMP_NUM_THREADS="1")
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1")
    results, failed = {}, 0
    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="same-bytes-")))
        if any("workers" in JOBS[name][1] for name in names):
            from orchestrator.cluster.ray_session import embedded_ray

            stack.enter_context(warm_starts())
            stack.enter_context(embedded_ray(cpus=2))  # the jobs share it
        for name in names:
            try:
                results[name] = run_job(name, work)
                faults, notes = differences(recorded.get(name, results[name]), results[name])
            except Exception:  # the other jobs still say how far the damage goes
                faults, notes = [traceback.format_exc()], []
            failed += bool(faults)
            verdict = "FAILED" if faults else "same" if args.compare else "recorded"
            print(f"{name:24} {'; '.join([verdict, *faults, *notes])}", flush=True)
    if args.record:
        args.record.write_text(json.dumps(results, indent=1) + "\n")
    print(f"{len(names) - failed} of {len(names)} jobs passed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
