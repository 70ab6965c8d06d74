"""`pipeline`: each block is solved by its owner alone, on the original model's activations."""

from collections.abc import Mapping, Sequence

from orchestrator.cluster.pool import WorkerPool
from orchestrator.cluster.remote import Remote
from orchestrator.data.samples import Inputs
from orchestrator.forecast.costs import CostModel, PipelineCosts
from orchestrator.forecast.hardware import Hardware
from orchestrator.forecast.workload import Workload
from orchestrator.planning.plan import Plan
from orchestrator.schedules.schedule import Schedule
from workers.passes.loop import BlockLoop, Work
from workers.passes.pipeline import PipelinePass
from workers.protocol import Task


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
