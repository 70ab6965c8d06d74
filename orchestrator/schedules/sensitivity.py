"""`target_bits`: measuring on the workers what each layer's rounding costs."""

from typing import Any

import torch

from orchestrator.base.progress import Progress
from orchestrator.cluster.pool import WorkerPool
from orchestrator.data.samples import Inputs, Samples
from orchestrator.planning.bit_choice import BitChoice
from orchestrator.planning.plan import Plan
from orchestrator.schedules.ring import run_ring
from workers.model.local import ModelSpec
from workers.passes.sensitivity import SensitivityPass

# What is measured on.
_ROWS = 4
_LENGTH = 128


def measure_bits(
    pool: WorkerPool, plan: Plan, spec: ModelSpec, samples: Samples, progress: Progress
) -> dict[str, dict[str, Any]]:
    """For each layer: its `bits`, and the `kl` that was measured with it alone rounded."""
    choice = BitChoice(plan)
    role = pool.assign(SensitivityPass)(spec, choice.layers)
    with progress.blocks("measured", len(plan.blocks), at_once=pool.size) as advance:
        found, kls = run_ring(role, [_few_tokens(samples)], len(plan.blocks), advance)
    return choice.choose({at: errors for block in found for at, errors in block.items()}, kls)


def probed_tokens(plan: Plan) -> int:
    """As tokens through the whole model: each layer's copy goes on from its own block."""
    blocks = len(plan.blocks)
    forwards = 1 + sum(1 - layer.block / blocks for layer in BitChoice(plan).layers)
    return int(_ROWS * _LENGTH * forwards)


def _few_tokens(samples: Samples) -> Inputs:
    """One micro-batch of the longest rows' starts. A row with an image cannot be cut."""
    rows = [inputs["input_ids"][0] for inputs in samples.inputs if set(inputs) == {"input_ids"}]
    if not rows:
        return samples.inputs[0]
    rows = sorted((row[:_LENGTH] for row in rows), key=len, reverse=True)
    rows = [row for row in rows if len(row) >= len(rows[0]) // 2][: _ROWS * _LENGTH // len(rows[0])]
    ids = torch.stack([row[: len(rows[-1])] for row in rows])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
