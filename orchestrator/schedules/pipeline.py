"""`pipeline`: blocks are dealt round-robin, and micro-batches go round the ring of owners."""

from collections.abc import Iterator

from orchestrator.cluster.crew import Crew
from orchestrator.data.samples import Inputs
from orchestrator.schedules.stretch import Stretch
from workers.model.targets import BlockPlan
from workers.passes.pipeline import PipelinePass
from workers.protocol import BlockResult, Task


def run_pipeline(
    crew: Crew,
    task: Task,
    blocks: list[BlockPlan],
    wanted: list[int],
    batches: list[Inputs],
    stretch: Stretch = Stretch(),  # noqa: B008
) -> Iterator[BlockResult]:
    """Yield the result of each wanted block as it is written."""
    crew.everyone("assign", PipelinePass, task, len(batches))
    stretch.set_pace(crew)
    start, end = stretch.start, wanted[-1] + 1
    for number, inputs in enumerate(batches):
        stretch.feed(crew, start % crew.size, number, inputs)
    # A committed block is still run, for its outputs, when there is data to carry past it.
    visited = list(range(start, end)) if batches else wanted
    tickets = {}
    for rank in range(crew.size):
        owned = [index for index in visited if index % crew.size == rank]
        for index, upcoming in zip(owned, [*owned[1:], None], strict=False):
            # One worker takes them all, as the whole ring waits for each.
            if stretch.saves and index > start and rank == start % crew.size:
                tickets[crew.submit(rank, "act", "save", index, False)] = (index, "save")
            last = index == end - 1 and not stretch.saves_end
            visit = (blocks[index], upcoming, last, index in wanted)
            tickets[crew.submit(rank, "act", "visit", *visit)] = (index, "visit")
            crew.submit(rank, "act", "resume")
        tickets[crew.submit(rank, "act", "collect")] = (end, "visit")
    if stretch.saves_end:
        tickets[crew.submit(end % crew.size, "act", "save", end, True)] = (end, "save")
    for (index, call), result in crew.as_completed(tickets):
        if call == "save":
            assert stretch.snapshots is not None
            stretch.snapshots.add(index, [result])
        elif result is not None:  # that of the worker's block before this one
            yield result
    crew.everyone("act", "finish")
