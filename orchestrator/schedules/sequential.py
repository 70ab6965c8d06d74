"""`sequential`: the samples are dealt out, and all workers take each block together."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from orchestrator.cluster.crew import Crew
from orchestrator.data.samples import Inputs
from orchestrator.schedules.stretch import Stretch
from workers.model.targets import BlockPlan
from workers.passes.sequential.role import PROBE, SequentialPass
from workers.protocol import BlockResult, Task


def run_sequential(
    crew: Crew,
    task: Task,
    blocks: list[BlockPlan],
    wanted: list[int],
    batches: list[Inputs],
    committed: dict[int, BlockResult],
    stretch: Stretch = Stretch(),  # noqa: B008
) -> Iterator[BlockResult]:
    """Yield the result of each wanted block once every worker has written its part."""
    shares, ranks = deal(batches, crew.size), range(crew.size)
    crew.everyone("assign", SequentialPass, task, max(map(len, shares)))
    stretch.set_pace(crew)
    stretch.feed(crew, 0, PROBE, None)
    for rank, numbers in enumerate(shares):
        for number in numbers:
            stretch.feed(crew, rank, number, batches[number])
    tickets, end = {}, wanted[-1] + 1

    def call(method: str, index: int, *args: Any) -> None:
        for rank in ranks:
            tickets[crew.submit(rank, "act", method, *args)] = (method, index, rank)

    for index in range(stretch.start, end):
        if stretch.saves and index > stretch.start:
            call("save", index, index, False)
        shards = None if index in wanted else committed[index].shards
        last = index == end - 1 and not stretch.saves_end
        call("visit", index - 1, blocks[index], end, last, shards)  # it answers for the one before
        for rank in ranks:
            crew.submit(rank, "act", "resume")
    call("collect", end - 1)
    if stretch.saves_end:
        call("save", end, end, True)
    found: dict[tuple[str, int], dict[int, Any]] = defaultdict(dict)
    for (method, index, rank), part in crew.as_completed(tickets):
        found[method, index][rank] = part
        if len(found[method, index]) < crew.size:
            continue
        parts = list(map(found.pop((method, index)).__getitem__, ranks))
        if method == "save" and stretch.snapshots is not None:
            stretch.snapshots.add(index, parts)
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
