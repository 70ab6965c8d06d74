"""`sequential`: the samples are dealt out, and all workers take each block together."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from orchestrator.cluster.pool import WorkerPool
from orchestrator.cluster.remote import Ticket
from orchestrator.data.samples import Inputs
from orchestrator.forecast.costs import TRIANGLE, CostModel
from orchestrator.forecast.hardware import DISK_BYTES_PER_S
from orchestrator.forecast.workload import BlockWorkload
from orchestrator.planning.plan import Plan
from orchestrator.schedules.schedule import BlockRange, Schedule, Snapshot
from workers.model.experts import ExpertsSpec
from workers.passes.sequential.role import PREFETCH_DEPTH, PROBE, SequentialPass
from workers.protocol import BlockResult, Task
from workers.runtime.call import Call


class SequentialCosts(CostModel):
    kept_heap_share = 0.4

    def share(self, count: int) -> int:
        return -(-count // self.workers)

    def blocks_onloaded(self) -> int:
        return min(len(self.workload.blocks), 2)

    def experts_onloaded(self, spec: ExpertsSpec) -> int:
        batch = spec.batch_size(self.hardware.budget, self.device)
        return min(self.blocks_onloaded() * self.share(spec.count), (1 + PREFETCH_DEPTH) * batch)

    def hidden_states(self, block: BlockWorkload) -> float:
        at_experts = self._states_at_experts(self.workers) if block.experts else 0
        return self.workload.variants + at_experts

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
        blocks = self.workload.blocks
        weights = sum(block.dense for block in blocks) * (self.workload.itemsize + 1)
        statistics = sum(self._cost(block).statistics_bytes for block in blocks)
        routed = sum(self._routed_bytes(block, self.workers) for block in blocks)
        return int(weights * (self.workers - 1) + statistics * self.workers + routed)

    def block_seconds(self, workers: int, link: float) -> float:
        workload = self.workload
        share = -(-len(workload.batches) // workers) / len(workload.batches)
        total = 0.0
        for block in workload.blocks:
            cost = self._cost(block)
            experts = sum(spec.count for spec in block.experts)
            sent = 2 * cost.statistics_bytes + self._routed_bytes(block, workers) / workers
            busy = (2 * cost.forward + cost.statistics) * share + cost.solving(workers, experts)
            busy += (sent + block.dense * workload.itemsize) / link
            dense = block.dense * workload.source_itemsize
            loading = (dense + (block.source_bytes - dense) / workers) / DISK_BYTES_PER_S
            total += max(busy, loading)  # the next block comes meanwhile
        return total

    def _states_at_experts(self, workers: int) -> float:
        """Each variant's input and output and their drift, on each worker that a token reaches."""
        reached = workers * (1 - (1 - 1 / workers) ** self.workload.top_k)  # if routing is even
        return (3 * self.workload.variants - 1) * reached

    def _routed_bytes(self, block: BlockWorkload, workers: int) -> float:
        sent = self._states_at_experts(workers) * (workers - 1) / workers
        return len(block.experts) * self.workload.hidden_state_bytes * sent


class Sequential(Schedule):
    name = "sequential"
    cost_model = SequentialCosts
    extra_snapshot_files = (PROBE,)

    def variants(self, plan: Plan) -> int:
        return 2 if plan.corrects else 1

    def blocks_at_once(self, workers: int) -> int:
        return 1

    def run(
        self, pool: WorkerPool, plan: Plan, task: Task, batches: list[Inputs], blocks: BlockRange
    ) -> Iterator[BlockResult | Snapshot]:
        ranks = range(pool.size)
        numbers = deal(batches, pool.size)
        role = pool.assign(SequentialPass)(task, plan.steps, max(map(len, numbers)))
        shares: dict[int, dict[int, Inputs | None]]
        shares = {rank: {number: batches[number] for number in numbers[rank]} for rank in ranks}
        shares[0] = {PROBE: None, **shares[0]}
        blocks.begin(role, shares)
        tickets: dict[Ticket[Any], tuple[type, int, int]] = {}

        def expect(kind: type, index: int, call: Call[SequentialPass, Any]) -> None:
            tickets.update({role.send(rank, call): (kind, index, rank) for rank in ranks})

        for index in range(blocks.start, blocks.end):
            if blocks.saves_before(index):
                expect(Snapshot, index, Call(SequentialPass.save, index, always=False))
            shards = None if index in blocks.wanted else blocks.committed[index].shards
            last = blocks.drops_outputs(index)
            call = Call(SequentialPass.run_block, plan.blocks[index], blocks.end, last, shards)
            expect(BlockResult, index - 1, call)  # it answers for the block before
            for rank in ranks:
                role.submit(rank, SequentialPass.resume)
        expect(BlockResult, blocks.end - 1, Call(SequentialPass.collect))
        if blocks.saves_end:
            expect(Snapshot, blocks.end, Call(SequentialPass.save, blocks.end, always=True))
        arrived: dict[tuple[type, int], dict[int, Any]] = defaultdict(dict)
        for (kind, index, rank), part in role.as_completed(tickets):
            arrived[kind, index][rank] = part
            if len(arrived[kind, index]) < pool.size:
                continue
            parts = [part for _, part in sorted(arrived.pop((kind, index)).items())]
            if kind is Snapshot:
                yield Snapshot(index, parts)
            elif None not in parts:
                written = [shard for each in parts for shard in each.shards]
                yield BlockResult(index, written, [m for each in parts for m in each.modules])


def deal(batches: list[Inputs], size: int) -> list[list[int]]:
    """Each micro-batch, largest first, goes to the worker with the fewest tokens so far."""
    shares: list[list[int]] = [[] for _ in range(size)]
    loads = [0] * size
    sizes = [inputs["input_ids"].numel() for inputs in batches]
    for number in sorted(range(len(batches)), key=lambda at: -sizes[at]):
        rank = loads.index(min(loads))
        shares[rank].append(number)
        loads[rank] += sizes[number]
    return shares
