"""The driver's side of a sweep: a forward, the head, and then the spans from last to first."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.cluster.remote import Remote, Ticket
from orchestrator.data.samples import Inputs
from orchestrator.forecast.spans import spans_of
from orchestrator.schedules.schedule import Snapshot, SnapshotFiles
from workers.model.backward import Found
from workers.passes.snapshots.saver import Pace
from workers.passes.sweep.role import Sweep, SweepPass


class SavedGradients(NamedTuple):
    """Those at a block's input. A sweep that has them needs no later block, and not the head."""

    block: int
    folder: Path
    files: SnapshotFiles


class _Visit(NamedTuple):
    block: int
    is_backward: bool
    kept: bool = True  # whether the block's input is, and then its output
    next_kept: bool = True


def run_sweep(
    role: Remote[SweepPass[Found]],
    sweep: Sweep,
    batches: list[Inputs],
    lowest: int = 0,
    saved: SavedGradients | None = None,
    pace: Pace | None = None,
) -> Iterator[tuple[int, Found | None] | Snapshot]:
    """Yield what is found in each block down to `lowest`, and with a `pace` some snapshots."""
    route = sweep.route
    owners = route.owners
    top = len(owners) if saved is None else saved.block
    spans = spans_of(range(lowest, top))
    kept = {span.start for span in spans} | {*spans[-1], top}
    first_pass = range(top if saved is None else top - 1)
    order = [_Visit(at, False, at in kept, at + 1 in kept) for at in first_pass]
    for span in reversed(spans):
        order += [_Visit(at, False) for at in span[:-1] if span is not spans[-1]]
        order += [_Visit(at, True) for at in reversed(span)]
    if pace is not None:
        role.call_all(SweepPass.enable_snapshots, pace)
    for number, inputs in enumerate(batches):
        role.submit(owners[0], SweepPass.feed, number, inputs, 0 in kept)
        if saved is not None:
            file = saved.files[number]
            role.submit(owners[top - 1], SweepPass.restore, top, number, saved.folder, file)
    tickets: dict[Ticket[Any], tuple[int, bool]] = {}  # the block, and whether it is a snapshot
    boundaries = {span.stop for span in spans[:-1]} if pace is not None else set()
    for at, visit in enumerate(order):
        for rank in route.heads if saved is None and at == len(first_pass) else ():
            role.submit(rank, SweepPass.backward_from_head)
        block = visit.block
        rank = owners[block]
        upcoming = route.next_block([each.block for each in order], at)
        if not visit.is_backward:
            role.submit(rank, SweepPass.forward, block, visit.kept, visit.next_kept, upcoming)
            continue
        if block + 1 in boundaries:
            tickets[role.submit(rank, SweepPass.save, block + 1)] = (block + 1, True)
        ticket = role.submit(rank, SweepPass.backward, block, block > lowest, upcoming)
        tickets[ticket] = (block, False)
    for (block, is_snapshot), result in role.as_completed(tickets):
        yield Snapshot(block, [result]) if is_snapshot else (block, result)
    role.call_all(SweepPass.finish)
