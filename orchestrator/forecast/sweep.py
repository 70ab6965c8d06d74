"""The memory, traffic and time of a sweep, which is the same under either schedule."""

from collections import Counter
from itertools import pairwise

from orchestrator.forecast.costs import CostModel
from orchestrator.forecast.hardware import Usage
from orchestrator.forecast.spans import spans_of
from orchestrator.forecast.workload import BlockWorkload, Workload
from workers.compress.hessian import packed_bytes
from workers.passes.sweep.role import heads_of

_BACKWARD = 2.3  # forwards: one to build the graph, and the gradients of inputs alone


def guidance_bytes(workload: Workload, block: BlockWorkload) -> int:
    """Its output-side factors, and a weight for each token of each stage."""
    weights = 4 * workload.tokens * (len(block.stages) + len(block.experts))
    return sum(map(packed_bytes, block.tiles)) + weights if workload.guided else 0


def graph_bytes(workload: Workload, block: BlockWorkload, tokens: int) -> int:
    """What a micro-batch's forward keeps for its backward, and the gradients on their way."""
    routed = sum(workload.top_k * (2 * spec.hidden + 2 * spec.up_rows) for spec in block.experts)
    return tokens * workload.itemsize * (6 * block.widest + 20 * workload.hidden + routed)


class SweepCosts:
    """The tokens are all of the workload's if it is guided, and else those of `target_bits`."""

    def __init__(self, costs: CostModel, tokens: int) -> None:
        self._costs = costs
        self._workload = costs.workload
        self._tokens = tokens
        self._state = tokens * self._workload.hidden * self._workload.itemsize
        self._owners = costs.owners
        self._spans = spans_of(range(len(self._owners)))
        self._again = {at for span in self._spans[:-1] for at in span[:-1]}

    def activation_bytes(self) -> int:
        """The most that a worker holds: kept inputs, and the gradients that are coming to it."""
        most = 0
        for at, span in enumerate(self._spans):
            kept = [*(each.start for each in self._spans[:at]), *span]
            most = max(most, *Counter(self._owners[block] for block in kept).values())
        return (most + 1) * self._state

    def weight_bytes(self) -> int:
        """An owner loads all of a block's experts, as far as they fit."""
        workload = self._workload
        whole = max(block.dense + block.expert_parameters for block in workload.blocks)
        return min(2 * whole * workload.itemsize, self._costs.hardware.budget.device_weights)

    def working_bytes(self) -> int:
        workload = self._workload
        return max(
            graph_bytes(workload, block, workload.batch_tokens) + guidance_bytes(workload, block)
            for block in set(workload.blocks)
        )

    def usage(self, room: int) -> Usage:
        """Return what the sweep takes, if a worker's device has `room` bytes for activations."""
        workload = self._workload
        hardware = self._costs.hardware
        held = self.activation_bytes()
        off_device = max(1 - room / held, 0)
        on_disk = max(1 - (room + hardware.budget.host_activations) / held, 0)
        usage = self.forward_usage()
        everyone = tuple(range(self._costs.workers))
        for span in self._spans:  # they take turns, so only one span's owners work at a time
            at_work = len({self._owners[at] for at in span})
            for at in span:
                block = workload.blocks[at]
                owner = (self._owners[at],)
                again = int(at in self._again)
                seconds = (again + _BACKWARD) * self._forward_seconds(block)
                tiles = sum(map(packed_bytes, block.tiles)) / 2
                seconds += tiles * self._tokens / hardware.rates.products
                usage.compute(everyone, seconds / at_work)
                loads = (1 + again + self._is_streamed(block)) * block.source_bytes
                saved = guidance_bytes(workload, block) * (self._tokens == workload.tokens)
                # Inputs are stored once and fetched twice; gradients and passing inputs once each.
                states = (2 + again) * self._state
                usage.copy(owner, loads + 2 * saved + 2.5 * off_device * states)
                usage.disk(owner, loads + saved + 1.5 * on_disk * states, saved + on_disk * states)
        for at, (sender, following) in enumerate(pairwise(self._owners)):
            usage.send((sender,), (1 + (at in self._again)) * self._state, to=(following,))
        heads = tuple(heads_of(self._owners))
        head = 4 * workload.vocabulary * workload.hidden * self._tokens / hardware.rates.products
        usage.compute(everyone, head / len(heads))
        usage.send(heads, 2 * (len(heads) - 1) / len(heads) * self._state)
        return usage

    def forward_usage(self, scale: float = 1) -> Usage:
        """Return what the first forward alone takes, on blocks of `scale` times their bytes."""
        usage = Usage(self._costs.hardware)
        for block, owner in zip(self._workload.blocks, self._owners, strict=True):
            usage.copy((owner,), scale * block.source_bytes)
            usage.disk((owner,), scale * block.source_bytes)
            usage.download((owner,), scale * block.source_bytes)
        seconds = sum(map(self._forward_seconds, self._workload.blocks)) / len(set(self._owners))
        usage.compute(tuple(range(self._costs.workers)), seconds)
        for owner, following in pairwise(self._owners):
            usage.send((owner,), self._state, to=(following,))
        return usage

    def _forward_seconds(self, block: BlockWorkload) -> float:
        workload = self._workload
        each = block.active_parameters(workload.top_k) + workload.length * workload.hidden
        return 2 * each * self._tokens / self._costs.hardware.rates.products

    def _is_streamed(self, block: BlockWorkload) -> bool:
        whole = (block.dense + block.expert_parameters) * self._workload.itemsize
        return bool(block.experts) and whole > self._costs.hardware.budget.device_weights
