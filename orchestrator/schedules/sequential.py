"""`sequential`: the samples are dealt out, and all workers take each block together."""

from collections.abc import Iterator

from orchestrator.cluster.crew import Crew
from orchestrator.data.samples import Inputs
from workers.model.targets import BlockPlan
from workers.passes.results import BlockResult, Task
from workers.passes.sequential import SequentialPass


def run_sequential(
    crew: Crew,
    task: Task,
    blocks: list[BlockPlan],
    wanted: list[int],
    batches: list[Inputs],
    committed: dict[int, BlockResult],
) -> Iterator[BlockResult]:
    """Yield the result of each wanted block once every worker has written its part."""
    shares = deal(batches, crew.size)
    crew.everyone("assign", SequentialPass, task, max(map(len, shares)))
    for rank, numbers in enumerate(shares):
        for number in numbers:
            crew.submit(rank, "act", "feed", number, batches[number])
    tickets = {}
    for block in blocks[: wanted[-1] + 1]:
        shards = None if block.index in wanted else committed[block.index].shards
        for rank in range(crew.size):
            ticket = crew.submit(rank, "act", "visit", block, block.index == wanted[-1], shards)
            tickets[ticket] = rank
    parts: dict[int, dict[int, BlockResult]] = {}
    for rank, part in crew.as_completed(tickets):
        found = parts.setdefault(part.index, {})
        found[rank] = part
        if len(found) == crew.size and part.index in wanted:
            in_order = [found[each] for each in sorted(found)]
            shards = [shard for each in in_order for shard in each.shards]
            yield BlockResult(part.index, shards, [m for each in in_order for m in each.modules])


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
