"""Dispatch a tiny model of every family and some of diffusers', and compare with the plain outputs.

    python -m scripts.sweep_offload [FAMILY_OR_CLASS ...]

Each runs twice from host memory, from the disk tier and from its own checkpoint. Exits with 1 if
any gives other outputs, or if more than 3% raise.
"""

import argparse
import copy
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights

from scripts.readback import distance
from scripts.sweep_families import FAMILIES
from scripts.tiny import tiny_model, token_rows
from scripts.tiny_diffusers import MODELS, tiny_diffusers
from workers import load_offloaded
from workers.offload import offloaded_dispatch

TIERS = ("cpu", "disk", "checkpoint")
EQUAL = "equal"
CLOSE = "within 1e-5"
RAISES = "raises"
WRONG = "WRONG"
UNBUILT = "does not run plainly"
Maker = Callable[[], Any]


def try_model(name: str) -> dict[str, tuple[str, str]]:
    """The outcome on each tier, with its reason."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        try:
            make, inputs, from_checkpoint = _build(name, Path(folder))
            expected = _outputs(make(), inputs)
            if not expected.isfinite().all():
                raise ValueError("its outputs are not finite")
        except Exception as error:
            return dict.fromkeys(TIERS, (UNBUILT, repr(error)[:100]))

        def dispatched(tier: str) -> Any:
            if tier == "checkpoint":
                return from_checkpoint()
            return offloaded_dispatch(make(), "cpu", tier)

        return {tier: _outcome(partial(dispatched, tier), inputs, expected) for tier in TIERS}


def _build(name: str, folder: Path) -> tuple[Maker, dict[str, Any], Maker]:
    """What makes the plain model, its inputs, and what loads it from the folder."""
    if name not in MODELS:
        (model := tiny_model(name)).save_pretrained(folder)
        inputs = {"input_ids": torch.tensor(token_rows([16, 16])), "use_cache": False}
        return partial(copy.deepcopy, model), inputs, partial(load_offloaded, folder, "cpu")
    model, inputs = tiny_diffusers(name)
    model.save_pretrained(folder)
    with init_empty_weights():
        empty = type(model).from_config(model.config).eval()
    load = partial(offloaded_dispatch, empty, "cpu", "disk", checkpoint=folder)
    return lambda: tiny_diffusers(name)[0], inputs, load


@torch.no_grad()
def _outputs(model: Any, inputs: dict[str, Any]) -> torch.Tensor:
    """The second forward prefetches in the order of the first."""
    torch.manual_seed(0)
    outputs = (model(**inputs) for _ in range(2))
    return torch.stack([getattr(each, "logits", each[0]) for each in outputs])


def _outcome(make: Maker, inputs: dict[str, Any], expected: torch.Tensor) -> tuple[str, str]:
    try:
        got = _outputs(model := make(), inputs)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return RAISES, f"{error!r:.300} at {Path(place.filename).name}:{place.lineno}"
    if left := [name for name, each in model.named_parameters() if not each.is_meta]:
        return WRONG, f"{left[0]} stays onloaded"
    if torch.equal(got, expected):
        return EQUAL, ""
    gap = distance(got, expected)
    return CLOSE if gap < 1e-5 else WRONG, f"{gap:.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*FAMILIES, *MODELS])
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    counts: dict[str, Counter[str]] = {tier: Counter() for tier in TIERS}
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("fork")) as pool:
        for name, outcomes in zip(args.names, pool.map(try_model, args.names), strict=True):
            for tier, (outcome, reason) in outcomes.items():
                counts[tier][outcome] += 1
                if outcome != EQUAL:
                    print(name, tier, outcome, reason, sep=" | ", flush=True)
    for tier, count in counts.items():
        print(f"{tier}:", ", ".join(f"{n} {outcome}" for outcome, n in count.most_common()))
    sys.exit(any(c[WRONG] or c[RAISES] > 0.03 * (c.total() - c[UNBUILT]) for c in counts.values()))


if __name__ == "__main__":
    main()
