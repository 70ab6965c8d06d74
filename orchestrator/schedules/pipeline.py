"""`pipeline`: blocks are dealt round-robin, and micro-batches go round the ring of owners."""

from collections.abc import Iterator

from orchestrator.cluster.pool import WorkerPool
from orchestrator.data.samples import Inputs
from orchestrator.schedules.schedule import BlockRange
from workers.model.targets import BlockPlan
from workers.passes.pipeline import PipelinePass
from workers.protocol import BlockResult, Task


def run_pipeline(
    pool: WorkerPool,
    task: Task,
    blocks: list[BlockPlan],
    wanted: list[int],
    batches: list[Inputs],
    block_range: BlockRange = BlockRange(),  # noqa: B008
) -> Iterator[BlockResult]:
    """Yield the result of each wanted block as it is written."""
    pool.everyone("assign", PipelinePass, task, len(batches))
    block_range.set_pace(pool)
    start, end = block_range.start, wanted[-1] + 1
    for number, inputs in enumerate(batches):
        block_range.feed(pool, start % pool.size, number, inputs)
    # A committed block is still run, for its outputs, when there is data to carry past it.
    visited = list(range(start, end)) if batches else wanted
    tickets = {}
    for rank in range(pool.size):
        owned = [index for index in visited if index % pool.size == rank]
        for index, upcoming in zip(owned, [*owned[1:], None], strict=False):
            # One worker takes them all, as the whole ring waits for each.
            if block_range.saves and index > start and rank == start % pool.size:
                tickets[pool.submit(rank, "act", "save", index, False)] = (index, "save")
            last = index == end - 1 and not block_range.saves_end
            visit = (blocks[index], upcoming, last, index in wanted)
            tickets[pool.submit(rank, "act", "visit", *visit)] = (index, "visit")
            pool.submit(rank, "act", "resume")
        tickets[pool.submit(rank, "act", "collect")] = (end, "visit")
    if block_range.saves_end:
        tickets[pool.submit(end % pool.size, "act", "save", end, True)] = (end, "save")
    for (index, call), result in pool.as_completed(tickets):
        if call == "save":
            assert block_range.snapshots is not None
            block_range.snapshots.add(index, [result])
        elif result is not None:  # that of the worker's block before this one
            yield result
    pool.everyone("act", "finish")
