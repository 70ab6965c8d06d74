"""The memory and time of `sequential`."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from orchestrator.forecast.costs import TRIANGLE, CostModel, Moves, Tiering, Traffic
from orchestrator.forecast.hardware import Hardware
from orchestrator.forecast.workload import BlockWorkload, Workload
from orchestrator.schedules.segment_calls import CHUNKS
from orchestrator.schedules.segments import deal_segments, form_groups, segments_of
from workers.errors import size
from workers.model.experts import ExpertsSpec
from workers.passes.sequential.role import PREFETCH_DEPTH
from workers.steps.experts.pool import SAMPLE_TOKENS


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
                    total += len(block.experts) * self._pooled_bytes(share.workers)
            for block in self._blocks(self._forwarded(share)):
                total += self._chunks(share) * block.dense * workload.itemsize * (share.workers - 1)
                total += self._routed_bytes(block, share.workers, 1)
        return int(total)

    def activation_moves(self, block: BlockWorkload) -> Moves:
        """Each stage reads the block's inputs, and an expert reads and adds to its tokens."""
        hidden = self.workload.hidden
        variants = self.workload.variants
        reads = variants * (len(block.stages) + len(block.experts)) + 1
        writes = variants
        if block.experts:
            pairs = variants * self.workload.top_k
            reads += 2 * pairs + 4 * variants
            writes += pairs + 4 * variants
        widest = max((columns for _, columns in block.stages), default=0)
        products = (2 + 3 * variants) * hidden + (0 if block.experts else 2 * widest)
        return Moves(reads * hidden, writes * hidden, products)

    def extra_traffic(self) -> Traffic:
        """The first forward loads its blocks for each chunk, and saves each boundary."""
        boundaries = sum(len(self._forwarded(share)) for share in self._shares)
        bus = boundaries * self.workload.hidden_state_bytes
        read = 0
        for share in self._shares:
            loads = self._chunks(share) * self._forwarded_bytes(share)
            bus += loads
            read += 0 if self._fits_host(share) else loads
        return Traffic(bus, read, boundaries * self.workload.hidden_state_bytes)

    def cautions(self) -> list[str]:
        unfit = [self._forwarded_bytes(each) for each in self._shares if not self._fits_host(each)]
        if not unfit:
            return []
        return [
            f"a group's segments ({size(max(unfit))}) do not fit its host memory, so the first "
            f"forward reads them from its disk {CHUNKS} times more; more nodes would avoid that"
        ]

    def block_seconds(self, tiering: Tiering) -> float:
        hardware = self.hardware
        boundary = self.workload.hidden_state_bytes
        sending = boundary / self.link_among(self.workers) / CHUNKS
        arrivals = [0.0] * CHUNKS  # of each chunk of the first forward, at the present group
        ends = []
        for share in self._shares:
            # A node's workers share its disk. Each node downloads the files that it has a part in.
            disk = hardware.disk * share.workers / hardware.per_node
            reading = min(disk, hardware.download * min(share.workers / hardware.per_node, 1))
            blocks = self._blocks(share.segments)
            loaded = list(accumulate(block.source_bytes / reading for block in blocks))
            forwarded = self._blocks(self._forwarded(share))
            forward = sum(self._forward_seconds(block, share) for block in forwarded)
            again = 0 if self._fits_host(share) else self._forwarded_bytes(share) / disk
            each = max(forward / CHUNKS, again)
            now = max(loaded[len(forwarded) - 1] - each, 0) if forwarded else 0.0
            for chunk in range(CHUNKS):
                now = max(now, arrivals[chunk]) + each
                arrivals[chunk] = now + sending
            on_disk = len(self._forwarded(share)) * boundary / disk + CHUNKS * again
            for block, ready in zip(blocks, loaded, strict=True):
                traffic = self.traffic(block, tiering)
                copying = traffic.bus / share.workers / hardware.bus
                now = max(now, ready) + max(self._calibration_seconds(block, share), copying)
                on_disk += (traffic.read + traffic.written) / disk
            ends.append(max(now, on_disk))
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

    def _forwarded_bytes(self, share: _Share) -> int:
        return sum(block.source_bytes for block in self._blocks(self._forwarded(share)))

    def _fits_host(self, share: _Share) -> bool:
        """In the page cache, which is taken to have as much room as the host budget."""
        return self._forwarded_bytes(share) <= share.workers * self.hardware.budget.host

    def _forward_seconds(self, block: BlockWorkload, share: _Share) -> float:
        sent = self._routed_bytes(block, share.workers, 1) / share.workers
        sent += self._chunks(share) * block.dense * self.workload.itemsize
        computing = self._cost(block).forward * self._rounds(share) / len(self.workload.batches)
        copying = self._chunks(share) * block.source_bytes / share.workers / self.hardware.bus
        return max(computing + sent / self.link_among(share.workers), copying)

    def _calibration_seconds(self, block: BlockWorkload, share: _Share) -> float:
        workload = self.workload
        cost = self._cost(block)
        sent: float = 2 * cost.statistics_bytes + block.dense * workload.itemsize
        sent += self._routed_bytes(block, share.workers, workload.variants) / share.workers
        forwards = workload.variants + 1 if workload.smoothing_trials else workload.variants
        part = self._rounds(share) / len(workload.batches)
        observing = (forwards * cost.forward + cost.statistics) * part
        solving = cost.solving(share.workers, sum(spec.count for spec in block.experts))
        return observing + solving + sent / self.link_among(share.workers)

    def _pooled_bytes(self, workers: int) -> float:
        """Every member gets the statistics of an expert layer's inputs, and a sample of them."""
        hidden = self.workload.hidden
        sample = min(self.workload.tokens, 2 * SAMPLE_TOKENS) * hidden * self.workload.itemsize
        return sample * (workers - 1) + TRIANGLE * 4 * hidden * hidden * workers

    def _states_at_experts(self, workers: int, variants: int) -> float:
        """Each variant's input and output and their drift, on each worker that a token reaches."""
        reached = workers * (1 - (1 - 1 / workers) ** self.workload.top_k)  # if routing is even
        return (3 * variants - 1) * reached

    def _routed_bytes(self, block: BlockWorkload, workers: int, variants: int) -> float:
        sent = self._states_at_experts(workers, variants) * (workers - 1) / workers
        return len(block.experts) * self.workload.hidden_state_bytes * sent
