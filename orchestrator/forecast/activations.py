"""What one worker keeps between passes, and in which tiers."""

from collections.abc import Collection
from typing import NamedTuple

from orchestrator.forecast.workload import BlockWorkload, Workload
from workers.runtime.budget import Budget


class Tiered(NamedTuple):
    device: int
    host: int
    disk: int


def activations_of(
    workload: Workload,
    blocks: Collection[BlockWorkload],
    budget: Budget,
    workers: int,
    device_room: int,
) -> Tiered:
    """What can be computed again takes the memory that is left, and never goes to disk."""
    needed = max(_needed(workload, block, budget, workers) for block in blocks)
    wanted = max(
        _needed(workload, b, budget, workers) + _products(workload, b, workers) for b in blocks
    )
    device = min(wanted, device_room)
    host = min(wanted - device, budget.host_activations)
    return Tiered(device, host, max(needed - device - host, 0))


def copies_of_a_token(workload: Workload, workers: int) -> float:
    """How many workers have one of a token's experts, if routing is even."""
    return workers * (1 - (1 - 1 / workers) ** workload.top_k)


def expert_columns(workload: Workload) -> int:
    """Hidden states of a token at an expert: each variant's input and output, and their drift."""
    return 3 * workload.variants - 1


def _tokens(workload: Workload, workers: int) -> int:
    return min(
        workload.tokens, workload.share(len(workload.batches), workers) * workload.batch_tokens
    )


def _needed(workload: Workload, block: BlockWorkload, budget: Budget, workers: int) -> int:
    states: float = workload.variants
    if block.experts and workload.schedule == "sequential":
        states += expert_columns(workload) * copies_of_a_token(workload, workers)
    elif block.experts:  # their inputs, and their outputs too if they run in batches
        whole = (block.dense + block.expert_parameters) * workload.itemsize
        states += 1 if whole <= budget.device_weights else 2
    return int(_tokens(workload, workers) * states * workload.hidden * workload.itemsize)


def _products(workload: Workload, block: BlockWorkload, workers: int) -> int:
    """Attention's output in each variant, and then the compressed variant's widest input."""
    if workload.schedule == "pipeline":
        return 0
    widest = max((columns for _, columns in block.stages), default=0)
    elements = max(workload.variants * workload.hidden, workload.hidden + widest)
    return _tokens(workload, workers) * elements * workload.itemsize
