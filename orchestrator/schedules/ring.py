"""The ring: blocks are dealt round-robin, and activations go from each owner to the next."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from orchestrator.cluster.remote import Remote
from orchestrator.data.samples import Inputs
from workers.passes.ring import PerBlock, RingPass, Score


class Turn(NamedTuple):
    rank: int
    block: int
    upcoming: int | None  # the same worker's next block, to prefetch


def turns(blocks: Sequence[int], workers: int) -> Iterator[Turn]:
    for at, block in enumerate(blocks):
        rank = block % workers
        later = (index for index in blocks[at + 1 :] if index % workers == rank)
        yield Turn(rank, block, next(later, None))


def run_ring(
    role: Remote[RingPass[PerBlock, Score]],
    batches: list[Inputs],
    blocks: int,
    advance: Callable[[], None],
) -> tuple[list[PerBlock], Score]:
    """Take the micro-batches through every block, and score them. `advance` follows each block."""
    for number, inputs in enumerate(batches):
        role.submit(0, RingPass.feed, number, inputs)
    tickets = {
        role.submit(turn.rank, RingPass.run_block, turn.block, turn.upcoming): turn.block
        for turn in turns(range(blocks), role.size)
    }
    found = []
    for _, result in role.as_completed(tickets):
        found.append(result)
        advance()
    score = role.call(blocks % role.size, RingPass.score)
    role.call_all(RingPass.finish)
    return found, score
