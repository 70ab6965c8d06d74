"""The memory and time of `sequential`."""

from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.forecast.costs import TRIANGLE, CostModel
from orchestrator.forecast.hardware import DISK_BYTES_PER_S, Hardware
from orchestrator.forecast.workload import BlockWorkload, Workload
from orchestrator.schedules.segment_calls import CHUNKS
from orchestrator.schedules.segments import deal_segments, default_count, form_groups, segments_of
from workers.model.experts import ExpertsSpec
from workers.passes.sequential.role import PREFETCH_DEPTH


class _Share(NamedTuple):
    """One group's size and work."""

    workers: int
    segments: list[range]


class SequentialCosts(CostModel):
    kept_heap_share = 0.4

    def __init__(self, workload: Workload, hardware: Hardware, cuts: Sequence[int]) -> None:
        super().__init__(workload, hardware)
        self._shares = self._deal([place.node for place in hardware.places], cuts)
        self._smallest = min(share.workers for share in self._shares)

    def share(self, count: int) -> int:
        return -(-count // self._smallest)

    def blocks_per_worker(self) -> list[int]:
        return [
            sum(index % share.workers == member for each in share.segments for index in each)
            for share in self._shares
            for member in range(share.workers)
        ]

    def blocks_onloaded(self) -> int:
        return min(len(self.workload.blocks), 2)

    def experts_onloaded(self, spec: ExpertsSpec) -> int:
        batch = spec.batch_size(self.hardware.budget, self.device)
        return min(self.blocks_onloaded() * self.share(spec.count), (1 + PREFETCH_DEPTH) * batch)

    def hidden_states(self, block: BlockWorkload) -> float:
        """Beside the present block's, a group keeps the inputs of its later segments."""
        variants = self.workload.variants
        at_experts = self._states_at_experts(self._smallest, variants) if block.experts else 0
        return variants + at_experts + max(len(share.segments) for share in self._shares) - 1

    def recomputable_elements(self, block: BlockWorkload) -> int:
        """Attention's output in each variant, and then the compressed variant's widest input."""
        widest = max((columns for _, columns in block.stages), default=0)
        return max(self.workload.variants * self.workload.hidden, self.workload.hidden + widest)

    def statistics_bytes(self, block: BlockWorkload, hessians: list[int]) -> float:
        """One stage's Hessian and drift, and the rounded weights beside the original ones."""
        drifts = self.workload.variants - 1
        drift = drifts * max((4 * n * min(m, n) for m, n in block.stages), default=0)
        return TRIANGLE * max(hessians, default=0) + drift + block.dense * self.workload.itemsize

    def expert_token_bytes(self, spec: ExpertsSpec, count: int) -> int:
        workload = self.workload
        pairs = workload.tokens * workload.top_k * count // spec.count
        return pairs * workload.variants * spec.hidden * workload.itemsize

    def network_bytes(self) -> int:
        workload = self.workload
        total = float(workload.hidden_state_bytes * (len(self._shares) - 1))
        for share in self._shares:
            for block in self._blocks(share.segments):
                total += block.dense * (workload.itemsize + 1) * (share.workers - 1)
                total += self._routed_bytes(block, share.workers, workload.variants)
                if share.workers > 1:
                    total += self._cost(block).statistics_bytes * share.workers
            for block in self._blocks(self._forwarded(share)):
                total += self._chunks(share) * block.dense * workload.itemsize * (share.workers - 1)
                total += self._routed_bytes(block, share.workers, 1)
        return int(total)

    def block_seconds(self, workers: int) -> float:
        """For another number of workers than the hardware has, with the default segments."""
        shares = self._shares
        if workers != self.workers:
            nodes = [str(rank // self.hardware.per_node) for rank in range(workers)]
            blocks = len(self.workload.blocks)
            count = default_count(blocks, len(set(nodes)), self.workload.variants > 1)
            shares = self._deal(nodes, [blocks * at // count for at in range(count)])
        sending = self.workload.hidden_state_bytes / self.link_among(workers) / CHUNKS
        arrivals = [0.0] * CHUNKS  # of each chunk of the first forward, at the present group
        ends = []
        for share in shares:
            forwarded = self._forwarded(share)
            forward = sum(self._forward_seconds(b, share) for b in self._blocks(forwarded))
            now = sum(self._loading(block, share) for block in self._blocks(forwarded))
            for chunk in range(CHUNKS):
                now = max(now, arrivals[chunk]) + forward / CHUNKS
                arrivals[chunk] = now + sending
            now += len(forwarded) * self.workload.hidden_state_bytes / DISK_BYTES_PER_S
            for block in self._blocks(share.segments):  # the next block loads meanwhile
                now += max(self._calibration_seconds(block, share), self._loading(block, share))
            ends.append(now)
        return max(ends)

    def _deal(self, nodes: list[str], cuts: Sequence[int]) -> list[_Share]:
        segments = segments_of(cuts, len(self.workload.blocks))
        groups = form_groups(nodes, len(cuts))
        runs = deal_segments(list(map(len, segments)), len(groups))
        return [
            _Share(len(ranks), segments[run.start : run.stop])
            for ranks, run in zip(groups, runs, strict=True)
        ]

    def _blocks(self, segments: list[range]) -> list[BlockWorkload]:
        return [self.workload.blocks[index] for each in segments for index in each]

    def _forwarded(self, share: _Share) -> list[range]:
        return [each for each in share.segments if each.stop < len(self.workload.blocks)]

    def _rounds(self, share: _Share) -> int:
        return -(-len(self.workload.batches) // share.workers)

    def _chunks(self, share: _Share) -> int:
        return min(CHUNKS, self._rounds(share))

    def _loading(self, block: BlockWorkload, share: _Share) -> float:
        dense = block.dense * self.workload.source_itemsize
        return (dense + (block.source_bytes - dense) / share.workers) / DISK_BYTES_PER_S

    def _forward_seconds(self, block: BlockWorkload, share: _Share) -> float:
        sent = self._routed_bytes(block, share.workers, 1) / share.workers
        sent += self._chunks(share) * block.dense * self.workload.itemsize
        computing = self._cost(block).forward * self._rounds(share) / len(self.workload.batches)
        return computing + sent / self.link_among(share.workers)

    def _calibration_seconds(self, block: BlockWorkload, share: _Share) -> float:
        workload = self.workload
        cost = self._cost(block)
        sent: float = 2 * cost.statistics_bytes + block.dense * workload.itemsize
        sent += self._routed_bytes(block, share.workers, workload.variants) / share.workers
        observing = (
            (2 * cost.forward + cost.statistics) * self._rounds(share) / len(workload.batches)
        )
        solving = cost.solving(share.workers, sum(spec.count for spec in block.experts))
        return observing + solving + sent / self.link_among(share.workers)

    def _states_at_experts(self, workers: int, variants: int) -> float:
        """Each variant's input and output and their drift, on each worker that a token reaches."""
        reached = workers * (1 - (1 - 1 / workers) ** self.workload.top_k)  # if routing is even
        return (3 * variants - 1) * reached

    def _routed_bytes(self, block: BlockWorkload, workers: int, variants: int) -> float:
        sent = self._states_at_experts(workers, variants) * (workers - 1) / workers
        return len(block.experts) * self.workload.hidden_state_bytes * sent
