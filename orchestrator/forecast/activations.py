"""What one worker keeps between passes, and in which tiers."""

from collections.abc import Collection
from typing import NamedTuple

from orchestrator.forecast.load import BlockLoad, Load
from workers.device import Budget


class Tiered(NamedTuple):
    device: int
    host: int
    disk: int


def activations_of(
    load: Load, blocks: Collection[BlockLoad], budget: Budget, workers: int, device_room: int
) -> Tiered:
    """What can be computed again takes the memory that is left, and never goes to disk."""
    needed = max(_needed(load, block, budget, workers) for block in blocks)
    wanted = max(_needed(load, b, budget, workers) + _products(load, b, workers) for b in blocks)
    device = min(wanted, device_room)
    host = min(wanted - device, budget.host_activations)
    return Tiered(device, host, max(needed - device - host, 0))


def copies_of_a_token(load: Load, workers: int) -> float:
    """How many workers have one of a token's experts, if routing is even."""
    return workers * (1 - (1 - 1 / workers) ** load.top_k)


def expert_columns(load: Load) -> int:
    """Hidden states of a token at an expert: each stream's input and output, and their drift."""
    return 3 * load.streams - 1


def _tokens(load: Load, workers: int) -> int:
    return min(load.tokens, load.share(len(load.batches), workers) * load.batch_tokens)


def _needed(load: Load, block: BlockLoad, budget: Budget, workers: int) -> int:
    states: float = load.streams
    if block.experts and load.schedule == "sequential":
        states += expert_columns(load) * copies_of_a_token(load, workers)
    elif block.experts:  # their inputs, and their outputs too if they run in batches
        whole = (block.dense + block.expert_parameters) * load.itemsize
        states += 1 if whole <= budget.device_weights else 2
    return int(_tokens(load, workers) * states * load.hidden * load.itemsize)


def _products(load: Load, block: BlockLoad, workers: int) -> int:
    """Attention's output in each stream, and then the compressed stream's widest input."""
    if load.schedule == "pipeline":
        return 0
    widest = max((columns for _, columns in block.stages), default=0)
    elements = max(load.streams * load.hidden, load.hidden + widest)
    return _tokens(load, workers) * elements * load.itemsize
