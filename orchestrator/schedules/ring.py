"""The driver's side of the runner: calling each block's owner, and then the head's."""

from collections.abc import Callable

from orchestrator.cluster.remote import Remote
from orchestrator.data.samples import Inputs
from workers.passes.runner import ForwardPass, PerBlock, Route, Score


def run_forward(
    role: Remote[ForwardPass[PerBlock, Score]],
    route: Route,
    batches: list[Inputs],
    advance: Callable[[], None],
) -> tuple[list[PerBlock], list[Score]]:
    """Take micro-batches through every block, and return the blocks' results and the heads'.

    `advance` is called after each block.
    """
    for number, inputs in enumerate(batches):
        role.submit(route.owners[0], ForwardPass.feed, number, inputs)
    order = range(len(route.owners))
    tickets = {
        role.submit(rank, ForwardPass.run_block, index, route.next_block(order, index)): index
        for index, rank in enumerate(route.owners)
    }
    found = []
    for _, result in role.as_completed(tickets):
        found.append(result)
        advance()
    scores = role.gather([role.submit(rank, ForwardPass.score) for rank in route.heads])
    role.call_all(ForwardPass.finish)
    return found, scores
