"""The memory and time of `sequential`."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from orchestrator.forecast.costs import TRIANGLE, CostModel, Moves, Tiering, Traffic
from orchestrator.forecast.hardware import Hardware
from orchestrator.forecast.launches import Launches
from orchestrator.forecast.workload import BlockWorkload, Workload
from orchestrator.schedules.segments import first_dealing, form_groups
from workers.errors import size
from workers.model.experts import ExpertsSpec
from workers.passes.sequential.role import CHUNKS, PREFETCH_DEPTH
from workers.steps.experts.pool import SAMPLE_TOKENS
from workers.steps.pooling import writers_of


class _Segment(NamedTuple):
    blocks: list[BlockWorkload]
    group: int
    workers: int  # of that group
    forwards: bool  # all but the last do

    @property
    def source_bytes(self) -> int:
        return sum(block.source_bytes for block in self.blocks)


class SequentialCosts(CostModel):
    kept_heap_share = 0.4

    def __init__(self, workload: Workload, hardware: Hardware, cuts: Sequence[int]) -> None:
        super().__init__(workload, hardware)
        self._groups = form_groups([place.node for place in hardware.places], len(cuts))
        dealt = first_dealing(cuts, len(workload.blocks), len(self._groups))
        self._ranges = [each for each, _ in dealt]
        self._segments = [
            _Segment(
                workload.blocks[each.start : each.stop],
                group,
                len(self._groups[group]),
                forwards=each.stop < len(workload.blocks),
            )
            for each, group in dealt
        ]
        self._smallest = min(map(len, self._groups))

    def share(self, count: int) -> int:
        return -(-count // self._smallest)

    def owners(self) -> list[int]:
        return [
            self._groups[segment.group][index % segment.workers]
            for segment, indices in zip(self._segments, self._ranges, strict=True)
            for index in indices
        ]

    def blocks_onloaded(self) -> int:
        return min(len(self.workload.blocks), 2)

    def experts_onloaded(self, spec: ExpertsSpec) -> int:
        batch = spec.batch_size(self.hardware.budget, self.device)
        return min(self.blocks_onloaded() * self.share(spec.count), (1 + PREFETCH_DEPTH) * batch)

    def hidden_states(self, block: BlockWorkload) -> float:
        """Beside the present block's, a group may hold the inputs of its next segment."""
        variants = self.workload.variants
        at_experts = self._states_at_experts(self._smallest, variants) if block.experts else 0
        return variants + at_experts + int(len(self._segments) > len(self._groups))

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
        crossings = sum(one.group != other.group for one, other in pairwise(self._segments))
        total = float(workload.hidden_state_bytes * crossings)
        for segment in (each for each in self._segments if each.workers > 1):
            workers = segment.workers
            for block in segment.blocks:
                loads = 1 + self._chunks(segment)
                total += block.dense * (loads * workload.itemsize + 1) * (workers - 1)
                total += self._cost(block).statistics_bytes * workers
                total += self._factor_bytes(block, workers) * (workers - 1)
                total += len(block.experts) * self._pooled_bytes(workers)
                total += self._handed_over_bytes(block, workers)
                total += workload.tune_steps * block.dense * workload.itemsize * workers
                total += self._routed_bytes(block, workers, workload.variants)
                total += self._routed_bytes(block, workers, 1) if segment.forwards else 0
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

    def launches(self, block: BlockWorkload) -> Launches:
        return self._launches(block, workers=self._smallest, by_stages=True)

    def extra_traffic(self) -> Traffic:
        """Blocks are read ahead, and loaded for each chunk of the first forward. Cuts are saved."""
        boundaries = (len(self._segments) - 1) * self.workload.hidden_state_bytes
        loads = sum(self._chunks(each) * each.source_bytes for each in self._segments)
        ahead = sum(each.source_bytes for each in self._segments) if boundaries else 0
        return Traffic(boundaries + loads, ahead + loads, boundaries)

    def fetched_bytes(self) -> int:
        if len(self._segments) == 1:
            return 0
        by_node: Counter[str] = Counter()
        for segment in self._segments:
            for rank in self._groups[segment.group]:
                by_node[self.hardware.places[rank].node] += segment.source_bytes // segment.workers
        return max(by_node.values())

    def cautions(self) -> list[str]:
        unfit = [each.source_bytes for each in self._segments if self._read_again(each)]
        if not unfit:
            return []
        return [
            f"a segment of {size(max(unfit))} does not fit its group's host memory, so the first "
            "forward reads it from the disk again for each chunk; more --segments would avoid that"
        ]

    def block_seconds(self, tiering: Tiering) -> float:
        hardware = self.hardware
        boundary = self.workload.hidden_state_bytes
        sending = boundary / self.link_among(self.workers) / CHUNKS
        arrivals = [0.0] * CHUNKS  # of each chunk of the first forward, at the present segment
        # For each group: when it is free, when it has read all so far, and its disk's busy time.
        free = [0.0] * len(self._groups)
        read = [0.0] * len(self._groups)
        on_disk = [0.0] * len(self._groups)
        for segment in self._segments:
            group = segment.group
            # A node's workers share its disk. Each node downloads the files that it has a part in.
            nodes = segment.workers / hardware.per_node
            disk = hardware.disk * nodes
            reading = min(disk, hardware.download * min(nodes, 1))
            seconds = (block.source_bytes / reading for block in segment.blocks)
            _, *loaded = accumulate(seconds, initial=read[group])
            read[group] = loaded[-1]
            now = max(free[group], arrivals[-1])
            if segment.forwards:
                forward = sum(self._forward_seconds(block, segment) for block in segment.blocks)
                each = max(forward, self._read_again(segment) / disk) / CHUNKS
                now = max(free[group], loaded[-1] - each)
                for chunk in range(CHUNKS):
                    now = max(now, arrivals[chunk]) + each
                    arrivals[chunk] = now + sending
                on_disk[group] += (boundary + self._read_again(segment)) / disk
            for block, ready in zip(segment.blocks, loaded, strict=True):
                traffic = self.traffic(block, tiering)
                copying = traffic.bus / segment.workers / hardware.bus
                now = max(now, ready) + max(self._calibration_seconds(block, segment), copying)
                on_disk[group] += (traffic.read + traffic.written) / disk
            free[group] = now
        return max(*free, *on_disk)

    def _read_again(self, segment: _Segment) -> int:
        """What misses the page cache, which is taken to have as much room as the host budget."""
        fits = segment.source_bytes <= segment.workers * self.hardware.budget.host
        return 0 if fits else self._chunks(segment) * segment.source_bytes

    def _rounds(self, segment: _Segment) -> int:
        return -(-len(self.workload.batches) // segment.workers)

    def _chunks(self, segment: _Segment) -> int:
        return min(CHUNKS, self._rounds(segment)) if segment.forwards else 0

    def _forward_seconds(self, block: BlockWorkload, segment: _Segment) -> float:
        sent = self._routed_bytes(block, segment.workers, 1) / segment.workers
        sent += self._chunks(segment) * block.dense * self.workload.itemsize
        computing = self._cost(block).forward * self._rounds(segment) / len(self.workload.batches)
        copying = self._chunks(segment) * block.source_bytes / segment.workers / self.hardware.bus
        return max(computing + sent / self.link_among(segment.workers), copying)

    def _calibration_seconds(self, block: BlockWorkload, segment: _Segment) -> float:
        workload = self.workload
        cost = self._cost(block)
        sent: float = 2 * cost.statistics_bytes + block.dense * workload.itemsize
        sent += self._routed_bytes(block, segment.workers, workload.variants) / segment.workers
        sent += self._factor_bytes(block, segment.workers)
        forwards = workload.variants + 1 if workload.smoothing_trials else workload.variants
        part = self._rounds(segment) / len(workload.batches)
        observing = (forwards * cost.forward + cost.statistics) * part
        experts = sum(spec.count for spec in block.experts)
        solving = cost.solving(segment.workers, experts, segment.workers <= self.hardware.per_node)
        sent += 2 * workload.tune_steps * block.dense * workload.itemsize
        computing = sum(self.with_launches(block, observing, solving))
        return computing + cost.tuning + sent / self.link_among(segment.workers)

    def _factor_bytes(self, block: BlockWorkload, workers: int) -> int:
        return self._cost(block).factor_bytes(workers) if workers <= self.hardware.per_node else 0

    def _handed_over_bytes(self, block: BlockWorkload, workers: int) -> float:
        """Small shares of the experts' results, which go to a neighbour's shard."""
        experts = block.expert_parameters / (block.dense + block.expert_parameters)
        each = int(block.output_bytes * experts / workers)
        return each * (workers - len(set(writers_of([each] * workers, 0))))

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
