"""Count what one H100 would do for a block of a real model, without a GPU.

    python -m scripts.rehearse SHAPE [--workers N] [flags of quantize]

It runs the real `quantize` on a hollow GPU. The last line is JSON with the `launches`, the host's
`syncs` and the `reserved_bytes` of one worker, for the block that needs most of each.
"""

import argparse
import io
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from orchestrator import cli
from orchestrator.base.gpus import GPUS
from orchestrator.recipe import load_recipe
from scripts.rehearse.cluster import HollowNode, HollowWorker, Rehearsed
from scripts.rehearse.peers import even_routing
from scripts.rehearse.tally import Tally
from scripts.shaped import SHAPES, save_shaped
from scripts.testbed.pretend_gpu import build
from scripts.testbed.pretend_gpu.hollow import HollowGpu
from scripts.testbed.pretend_gpu.values import FEW_TOKENS, Values
from workers.compress import kernels
from workers.errors import InputError, RunError

_MEMORY = GPUS["h100"].memory - (512 << 20)  # beside CUDA's context and NCCL's buffers
_LEAST_LAYERS = 3


def parse(words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """The rehearsal's own options, and the other flags, which go to the command."""
    parser = argparse.ArgumentParser(
        prog="python -m scripts.rehearse",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("shape", choices=SHAPES, metavar="SHAPE", help=", ".join(SHAPES))
    add("--workers", type=int, default=8, help="GPUs on the node (default: 8)")
    add("--samples", type=int, help="rows of random tokens (default: 512, or 16 with --eval)")
    add("--seq-len", type=int, default=2048, help="tokens in each row (default: 2048)")
    add("--max-blocks", type=int, default=2, help="blocks to calibrate (default: 2)")
    add("--no-fusion", action="store_true", help="run the torch code in place of Triton's kernels")
    add("--profile", action="store_true", help="print the counts by phase and by source line")
    add("--eval", action="store_true", help="rehearse `shardline eval`, with that command's flags")
    options, flags = parser.parse_known_args(words)
    options.samples = options.samples or (16 if options.eval else 512)
    if min(options.workers, options.samples, options.max_blocks) < 1:
        parser.error("--workers, --samples and --max-blocks must be at least 1")
    if {flag.partition("=")[0] for flag in flags} & {"--data", "--out", "--address"}:
        parser.error("a rehearsal makes its own --data and --out, and takes no --address")
    if options.seq_len <= FEW_TOKENS:
        parser.error(f"--seq-len must be over {FEW_TOKENS}, as fewer tokens are really computed")
    if reason := build.unavailable():
        parser.error(f"there can be no hollow GPU: {reason}")
    return options, flags


def rehearse(options: argparse.Namespace, flags: list[str], work: Path) -> Tally:
    # The flags that decide how the job is laid out. The command is given them too.
    peek = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ("--recipe", "--schedule", "--target-bits"):
        peek.add_argument(flag)
    peek.add_argument("--guided", action=argparse.BooleanOptionalAction)
    given, _ = peek.parse_known_args(flags)
    recipe = load_recipe(given.recipe, {})
    sweeps = given.guided or given.target_bits or recipe.guided or recipe.target_bits
    workers = 1 if given.schedule == "pipeline" else options.workers
    # A worker prefetches the next block that it owns. A sweep and `eval` run every block.
    layers = max(
        _LEAST_LAYERS, 1 + options.max_blocks, 0 if sweeps or options.eval else 1 + workers
    )
    settings = SHAPES[options.shape] | {"num_hidden_layers": layers}
    settings |= {"max_position_embeddings": options.seq_len}
    if settings["model_type"] == "deepseek_v3":
        settings |= {"first_k_dense_replace": 0}  # nearly all of its blocks have experts
    model = save_shaped(work / "model", placeholders=True, **settings)
    config = json.loads((model / "config.json").read_text())
    experts = config.get("n_routed_experts") or config.get("num_local_experts") or 0
    if experts and (experts % workers or options.seq_len % workers):
        raise InputError(
            f"all workers get the same load here, so --workers must divide both the {experts} "
            "experts and --seq-len"
        )
    rows = _save_rows(work / "rows.jsonl", options.samples, options.seq_len, config["vocab_size"])

    tally = Tally(options.profile)
    routing = partial(even_routing, workers=workers, groups=config.get("n_group") or 1)
    gpu = HollowGpu("NVIDIA H100", _MEMORY, tally, Values(routing))
    HollowWorker.tally = tally
    HollowWorker.workers = workers
    HollowWorker.blocks = options.max_blocks
    command = ["eval", model, model] if options.eval else ["quantize", model, "--out", work / "out"]
    command += ["--data", rows, "--samples", options.samples, "--seq-len", options.seq_len]
    # The command's result, such as a KL, is made of numbers that were never computed.
    with (
        _standing_in(tally, options.no_fusion),
        suppress(Rehearsed),
        redirect_stdout(io.StringIO()),
    ):
        cli.app([*map(str, command), "--workers", str(workers), *flags], "rehearse")
    del gpu
    return tally


@contextmanager
def _standing_in(tally: Tally, no_fusion: bool) -> Iterator[None]:
    """For the cluster, for Triton, and for a disk that could hold the export."""
    kernels.do_without()  # compressed-tensors launches kernels of its own, for packing FP4
    roomy = shutil.disk_usage(".")._replace(free=1 << 50)
    with (
        mock.patch("orchestrator.api.open_pool", lambda *_: closing(HollowNode())),
        mock.patch.dict(os.environ, {kernels.SWITCH: "off"} if no_fusion else {}),
        mock.patch("workers.compress.kernels.fused.run", lambda *_, **__: tally.launched()),
        # A kernel that computes nothing would fail its comparison with the torch code.
        mock.patch("workers.compress.kernels.obstacle", lambda _: None),
        # The source is hundreds of gigabytes of zeros.
        mock.patch("orchestrator.run.source_files.SourceFiles.hashing_in_background"),
        mock.patch("shutil.disk_usage", lambda _: roomy),
    ):
        try:
            yield
        except SystemExit as stop:  # a command ends the process even when it succeeds
            if stop.code:
                raise


def _save_rows(path: Path, rows: int, length: int, vocabulary: int) -> Path:
    ids = torch.randint(vocabulary, (rows, length), generator=torch.Generator().manual_seed(0))
    path.write_text("".join(f"{json.dumps({'input_ids': row})}\n" for row in ids.tolist()))
    return path


def result_of(tally: Tally, prefix: str) -> dict[str, Any]:
    """The most that any block needs, and the figures of each part. Memory covers all parts."""
    parts = {name: part.figures() for name, part in tally.parts.items()}
    blocks = [figures for name, figures in parts.items() if name.startswith(prefix)]
    return {
        **{key: max(each[key] for each in blocks) for key in ("launches", "syncs")},
        **{
            k: max(each[k] for each in parts.values())
            for k in ("reserved_bytes", "allocated_bytes")
        },
        "restarts": tally.attempts - 1,
        "cache_flushes": torch.ops.pretend_gpu.retries(),
        "parts": parts,
    }


def main() -> None:
    options, flags = parse(sys.argv[1:])
    try:
        with tempfile.TemporaryDirectory(prefix="shardline-rehearsal-") as work:
            tally = rehearse(options, flags, Path(work))
    except (InputError, RunError) as error:
        sys.exit(f"error: {error}")
    for name, part in tally.parts.items():
        print(f"{name}: {part.summary()}", *(part.profile() if options.profile else ()), sep="\n")
    print(json.dumps(result_of(tally, "evaluation of block" if options.eval else "block")))


if __name__ == "__main__":
    main()
