"""The memory, traffic and time of a sweep, which is the same under either schedule."""

from collections import Counter, defaultdict
from itertools import pairwise

from orchestrator.forecast.costs import CostModel, Traffic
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
        self._owners = costs.owners()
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

    def network_bytes(self) -> int:
        """Each block's output goes on once or twice, and its gradient comes back."""
        hops = (at for at, (one, other) in enumerate(pairwise(self._owners)) if one != other)
        heads = len(heads_of(self._owners))
        states = sum(2 + (at in self._again) for at in hops) + 2 * (heads - 1) / heads
        return int(states * self._state)

    def traffic(self, room: int) -> Traffic:
        """`room` is what a worker's device has for activations."""
        workload = self._workload
        held = self.activation_bytes()
        host = self._costs.hardware.budget.host_activations
        off_device = max(1 - room / held, 0)
        on_disk = max(1 - (room + host) / held, 0)
        loads = sum(self._loads(at) * each.source_bytes for at, each in enumerate(workload.blocks))
        # Inputs are stored once and fetched twice, and gradients and passing inputs once each.
        states = (2 * len(workload.blocks) + len(self._again)) * self._state
        saved = sum(guidance_bytes(workload, block) for block in workload.blocks)
        saved *= self._tokens == workload.tokens
        return Traffic(
            bus=loads + 2 * saved + 2.5 * off_device * states,
            read=loads + saved + 1.5 * on_disk * states,
            written=saved + on_disk * states,
        )

    def seconds(self, room: int) -> float:
        """Micro-batches go through the owners of a run of blocks at once, span after span."""
        costs = self._costs
        hardware = costs.hardware
        workload = self._workload
        blocks = range(len(workload.blocks))
        stretches = [self._stretch(blocks, False)]
        for span in self._spans:
            stretches.append(self._stretch([at for at in span if at in self._again], False))
            stretches.append(self._stretch(span, True))
        head = 4 * workload.vocabulary * workload.hidden * self._tokens / hardware.rates.products
        traffic = self.traffic(room)
        source = sum(block.source_bytes for block in workload.blocks)
        return max(
            sum(stretches) + head / len(heads_of(self._owners)),
            (traffic.read + traffic.written) / hardware.disk / hardware.nodes,
            source / hardware.download / hardware.nodes,
        )

    def forward_seconds(self, nbytes: int) -> float:
        """Of its first forward alone, on blocks of so many bytes."""
        hardware = self._costs.hardware
        loading = nbytes / min(hardware.disk, hardware.download) / hardware.nodes
        return max(self._stretch(range(len(self._owners)), False), loading)

    def forward_network_bytes(self) -> int:
        return self._state * sum(one != other for one, other in pairwise(self._owners))

    def _loads(self, at: int) -> int:
        return 2 + (at in self._again) + self._is_streamed(self._workload.blocks[at])

    def _is_streamed(self, block: BlockWorkload) -> bool:
        whole = (block.dense + block.expert_parameters) * self._workload.itemsize
        return bool(block.experts) and whole > self._costs.hardware.budget.device_weights

    def _stretch(self, blocks: range | list[int], is_backward: bool) -> float:
        """A worker starts on a block once it is free and the first micro-batch has come."""
        costs = self._costs
        workload = self._workload
        hardware = costs.hardware
        batches = max(self._tokens // max(workload.batch_tokens, 1), 1)
        free: dict[int, float] = defaultdict(float)
        first = last = 0.0
        order = list(blocks)[:: -1 if is_backward else 1]
        for at, following in zip(order, [*order[1:], *order[-1:]], strict=True):
            block = workload.blocks[at]
            flops: float = (
                2 * block.active_parameters(workload.top_k) + 2 * workload.length * workload.hidden
            )
            if is_backward:
                flops = _BACKWARD * flops + sum(map(packed_bytes, block.tiles)) / 2
            places = (hardware.places[self._owners[each]] for each in (at, following))
            is_near = len({place.node for place in places}) == 1
            link = hardware.rates.local_bytes if is_near else hardware.link
            sending = self._state / link if self._owners[at] != self._owners[following] else 0
            computing = flops * self._tokens / hardware.rates.products
            busy = max(computing, sending, block.source_bytes / hardware.bus)
            start = max(free[self._owners[at]], first)
            first = start + (busy if self._is_streamed(block) else busy / batches)
            last = max(start + busy, last + busy / batches)
            free[self._owners[at]] = last
        return last
