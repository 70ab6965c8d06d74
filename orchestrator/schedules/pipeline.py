"""`pipeline`: each block is solved by its owner alone, on the original model's activations."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from orchestrator.cluster.pool import WorkerPool
from orchestrator.cluster.remote import Remote
from orchestrator.data.samples import Inputs
from orchestrator.forecast.costs import TRIANGLE, CostModel, Moves, Tiering
from orchestrator.forecast.hardware import Hardware
from orchestrator.forecast.launches import Launches
from orchestrator.forecast.workload import BlockWorkload, Workload
from orchestrator.planning.plan import Plan
from orchestrator.schedules.schedule import Schedule
from workers.model.experts import ExpertsSpec
from workers.passes.loop import BlockLoop, Work
from workers.passes.pipeline import PipelinePass
from workers.protocol import Task


class PipelineCosts(CostModel):
    kept_heap_share = 0.6

    def share(self, count: int) -> int:
        return count

    def blocks_onloaded(self) -> int:
        return 2 if len(self.workload.blocks) > self.workers else 1

    def experts_onloaded(self, spec: ExpertsSpec) -> int:
        return self.blocks_onloaded() * spec.count

    def hidden_states(self, block: BlockWorkload) -> float:
        """The block's input, the experts' input, and their output too if they run in batches."""
        if not block.experts:
            return 1
        whole = (block.dense + block.expert_parameters) * self.workload.itemsize
        return 2 if whole <= self.hardware.budget.device_weights else 3

    def recomputable_elements(self, block: BlockWorkload) -> int:
        return 0

    def statistics_bytes(self, block: BlockWorkload, hessians: list[int]) -> float:
        return TRIANGLE * sum(hessians)

    def expert_token_bytes(self, spec: ExpertsSpec, count: int) -> int:
        return self.workload.tokens * self.workload.top_k * spec.width * self.workload.itemsize

    def network_bytes(self) -> int:
        return (len(self.workload.blocks) - 1) * self.workload.hidden_state_bytes

    def activation_moves(self, block: BlockWorkload) -> Moves:
        """Experts in batches take a forward more, and read their tokens to run and to be solved."""
        hidden = self.workload.hidden
        if not block.experts:
            return Moves(hidden, hidden, 0)
        top_k = self.workload.top_k
        if self.weight_loads(block) == 1:
            return Moves((1 + top_k) * hidden, 2 * hidden, 0)
        return Moves((4 + 3 * top_k) * hidden, (4 + top_k) * hidden, 0)

    def weight_loads(self, block: BlockWorkload) -> int:
        return 2 if self.hidden_states(block) > 2 and self.workload.batches else 1

    def launches(self, block: BlockWorkload) -> Launches:
        return self._launches(block, workers=1, by_stages=False)

    def block_seconds(self, tiering: Tiering) -> float:
        workload = self.workload
        hardware = self.hardware
        batches = max(len(workload.batches), 1)
        sending = workload.hidden_state_bytes / self.link_among(self.workers)
        free = [0.0] * self.workers
        disks: dict[str, float] = defaultdict(float)  # when each node's has done all so far
        loaded: dict[str, float] = defaultdict(float)
        first = last = 0.0  # when the first and the last micro-batch leave the block before
        for index, block in enumerate(workload.blocks):
            rank = index % self.workers
            node = hardware.places[rank].node
            cost = self._cost(block)
            traffic = self.traffic(block, tiering)
            computing = (cost.forward + cost.statistics, cost.solving(1, 1))
            observing, solving = self.with_launches(block, *computing)
            observing = max(observing + sending, traffic.bus / hardware.bus)
            loaded[node] += block.source_bytes / min(hardware.disk, hardware.download)
            disks[node] += (traffic.read + traffic.written) / hardware.disk
            start = max(free[rank], first, loaded[node])
            # Experts in batches let no micro-batch go on until all have been through them.
            first = start + observing / (batches if self.weight_loads(block) == 1 else 2)
            last = max(start + observing, last + observing / batches)
            free[rank] = last + solving + cost.tuning
        return max(*free, *disks.values())


class Pipeline(Schedule):
    name = "pipeline"

    def variants(self, plan: Plan) -> int:
        return 1

    def rounds(self, blocks: Sequence[int], nodes: Sequence[str]) -> int:
        return -(-len(blocks) // len(nodes))

    def costs(self, workload: Workload, hardware: Hardware) -> CostModel:
        return PipelineCosts(workload, hardware)

    def assign(
        self, pool: WorkerPool, task: Task, work: Work, batches: list[Inputs]
    ) -> tuple[Remote[BlockLoop], Mapping[int, Sequence[int]]]:
        fed = {0: range(len(batches))} if work.ranges[0].start == 0 else {}
        return pool.assign(PipelinePass)(task, work), fed
