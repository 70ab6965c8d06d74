"""`sequential`: the samples are dealt out, and all workers take each block together."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from orchestrator.cluster.pool import WorkerPool
from orchestrator.data.samples import Inputs
from orchestrator.schedules.schedule import BlockRange
from workers.model.targets import BlockPlan
from workers.passes.sequential.role import PROBE, SequentialPass
from workers.protocol import BlockResult, Task


def run_sequential(
    pool: WorkerPool,
    task: Task,
    blocks: list[BlockPlan],
    wanted: list[int],
    batches: list[Inputs],
    committed: dict[int, BlockResult],
    block_range: BlockRange = BlockRange(),  # noqa: B008
) -> Iterator[BlockResult]:
    """Yield the result of each wanted block once every worker has written its part."""
    shares, ranks = deal(batches, pool.size), range(pool.size)
    pool.everyone("assign", SequentialPass, task, max(map(len, shares)))
    block_range.set_pace(pool)
    block_range.feed(pool, 0, PROBE, None)
    for rank, numbers in enumerate(shares):
        for number in numbers:
            block_range.feed(pool, rank, number, batches[number])
    tickets, end = {}, wanted[-1] + 1

    def call(method: str, index: int, *args: Any) -> None:
        for rank in ranks:
            tickets[pool.submit(rank, "act", method, *args)] = (method, index, rank)

    for index in range(block_range.start, end):
        if block_range.saves and index > block_range.start:
            call("save", index, index, False)
        shards = None if index in wanted else committed[index].shards
        last = index == end - 1 and not block_range.saves_end
        call("visit", index - 1, blocks[index], end, last, shards)  # it answers for the one before
        for rank in ranks:
            pool.submit(rank, "act", "resume")
    call("collect", end - 1)
    if block_range.saves_end:
        call("save", end, end, True)
    found: dict[tuple[str, int], dict[int, Any]] = defaultdict(dict)
    for (method, index, rank), part in pool.as_completed(tickets):
        found[method, index][rank] = part
        if len(found[method, index]) < pool.size:
            continue
        parts = list(map(found.pop((method, index)).__getitem__, ranks))
        if method == "save" and block_range.snapshots is not None:
            block_range.snapshots.add(index, parts)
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
