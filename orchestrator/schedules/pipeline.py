"""`pipeline`: blocks are dealt round-robin, and micro-batches go round the ring of owners."""

from collections.abc import Iterator

from orchestrator.cluster.crew import Crew
from orchestrator.data.samples import Inputs
from workers.model.targets import BlockPlan
from workers.passes.pipeline import PipelinePass
from workers.passes.results import BlockResult, Task


def run_pipeline(
    crew: Crew, task: Task, blocks: list[BlockPlan], wanted: list[int], batches: list[Inputs]
) -> Iterator[BlockResult]:
    """Yield the result of each wanted block as it is written."""
    crew.everyone("assign", PipelinePass, task, len(batches))
    for number, inputs in enumerate(batches):
        crew.submit(0, "act", "feed", number, inputs)
    # A committed block is still run, for its outputs, when there is data to carry past it.
    visited = list(range(wanted[-1] + 1)) if batches else wanted
    tickets = {}
    for rank in range(crew.size):
        owned = [index for index in visited if index % crew.size == rank]
        for index, upcoming in zip(owned, [*owned[1:], None], strict=False):
            visit = (blocks[index], upcoming, index == visited[-1], index in wanted)
            tickets[crew.submit(rank, "act", "visit", *visit)] = index
    for index, result in crew.as_completed(tickets):
        if index in wanted:
            yield result
    crew.everyone("act", "finish")
