"""`target_bits`: measuring on the workers what each layer's rounding costs."""

from dataclasses import replace
from typing import Any

import torch

from orchestrator.base.progress import Progress
from orchestrator.cluster.pool import WorkerPool
from orchestrator.data.batches import micro_batches
from orchestrator.data.samples import Inputs, Samples
from orchestrator.planning.bit_choice import BitChoice
from orchestrator.planning.plan import Plan
from orchestrator.schedules.ring import run_forward
from orchestrator.schedules.schedule import Snapshot
from orchestrator.schedules.sweep import run_sweep
from workers.model.local import ModelSpec
from workers.model.tokens import COUNTED
from workers.passes.runner import Route
from workers.passes.sensitivity import SensitivityPass
from workers.passes.sweep.role import Sweep
from workers.passes.sweep.sensitivity import Sensitivity, SensitivitySweep

_SWEPT_SHARE = 4  # one row in so many
_MOST_SWEPT_TOKENS = 1 << 16
# What the probe measures on.
_ROWS = 4
_LENGTH = 128


def swept_rows(rows: int, tokens: int) -> int:
    """How many of so many rows and tokens the sweep takes."""
    return max(1, min(rows // _SWEPT_SHARE, _MOST_SWEPT_TOKENS * rows // tokens))


def swept_batches(plan: Plan, samples: Samples, batch_tokens: int) -> list[Inputs]:
    """Rows from all over the samples, which may be in the order of their sources."""
    rows = len(samples.inputs)
    count = swept_rows(rows, samples.tokens)
    picks = [at * rows // count for at in range(count)]
    masks = samples.masks and [samples.masks[at] for at in picks]
    some = replace(samples, inputs=[samples.inputs[at] for at in picks], masks=masks)
    return micro_batches(some, batch_tokens, plan.pads, placed=True)


def sweep_bits(
    pool: WorkerPool, plan: Plan, sweep: Sweep, batches: list[Inputs], progress: Progress
) -> dict[str, dict[str, Any]]:
    """For each layer: its `bits`, and the `kl` that rounding it alone would cost."""
    choice = BitChoice(plan)
    role = pool.assign(SensitivitySweep)(sweep, choice.layers)
    lowest = min(layer.block for layer in choice.layers)
    found: dict[int, Sensitivity] = {}
    with progress.blocks("measured", len(plan.blocks) - lowest) as advance:
        for result in run_sweep(role, sweep, batches, lowest):
            assert not isinstance(result, Snapshot)
            found |= result[1] or {}
            advance()
    tokens = sum(map(_counted_tokens, batches))
    kls = [found[at].kl / tokens for at in range(len(found))]
    return choice.choose({at: each.errors for at, each in found.items()}, kls)


def probe_bits(
    pool: WorkerPool, plan: Plan, spec: ModelSpec, samples: Samples, progress: Progress
) -> dict[str, dict[str, Any]]:
    """The same with no backward: the `kl` is measured with each layer rounded in turn."""
    choice = BitChoice(plan)
    role = pool.assign(SensitivityPass)(spec, choice.layers)
    route = Route.round_robin(len(plan.blocks), pool.size)
    with progress.blocks("measured", len(plan.blocks), at_once=pool.size) as advance:
        found, (kls,) = run_forward(role, route, [_few_tokens(samples)], advance)
    return choice.choose({at: errors for block in found for at, errors in block.items()}, kls)


def probed_tokens(plan: Plan) -> int:
    """As tokens through the whole model: each layer's copy goes on from its own block."""
    blocks = len(plan.blocks)
    forwards = 1 + sum(1 - layer.block / blocks for layer in BitChoice(plan).layers)
    return int(_ROWS * _LENGTH * forwards)


def _counted_tokens(batch: Inputs) -> int:
    mask = batch.get(COUNTED, batch.get("attention_mask"))
    return batch["input_ids"].numel() if mask is None else int(mask.sum())


def _few_tokens(samples: Samples) -> Inputs:
    """One micro-batch of the longest rows' starts. A row with an image cannot be cut."""
    rows = [inputs["input_ids"][0] for inputs in samples.inputs if set(inputs) == {"input_ids"}]
    if not rows:
        return samples.inputs[0]
    rows = sorted((row[:_LENGTH] for row in rows), key=len, reverse=True)
    rows = [row for row in rows if len(row) >= len(rows[0]) // 2][: _ROWS * _LENGTH // len(rows[0])]
    ids = torch.stack([row[: len(rows[-1])] for row in rows])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
