"""Segments: where the chain of blocks is cut, which workers form a group, and who takes what.

This is arithmetic only. A segment is known by its first block, its cut.
"""

from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise

_BLOCKS_EACH = 7  # the correction gains little from further back
_FEWEST_BLOCKS = 3


def default_count(blocks: int, nodes: int, corrects: bool) -> int:
    if nodes == 1 or not corrects:
        return 1
    return blocks // (_BLOCKS_EACH * nodes) * nodes or max(1, min(nodes, blocks // _FEWEST_BLOCKS))


def balanced(costs: Sequence[float], count: int) -> list[range]:
    """`count` runs of consecutive places, none empty, with the least sum of squared costs."""
    if len(set(costs)) == 1:
        return [
            range(len(costs) * at // count, len(costs) * (at + 1) // count) for at in range(count)
        ]
    sums = [0.0, *accumulate(costs)]
    # For each number of places, the best runs so far: their score and their bounds.
    best = {0: (0.0, [0])}
    for runs in range(1, count + 1):
        best = {
            end: min(
                (score + (sums[end] - sums[start]) ** 2, [*bounds, end])
                for start, (score, bounds) in best.items()
                if start < end
            )
            for end in range(runs, len(costs) - (count - runs) + 1)
        }
    return [range(*pair) for pair in pairwise(best[len(costs)][1])]


def segments_of(cuts: Sequence[int], blocks: int) -> list[range]:
    return [range(*pair) for pair in pairwise([*cuts, blocks])]


def form_groups(nodes: Sequence[str], segments: int) -> list[list[int]]:
    """The ranks of each group, given each rank's node. On several nodes, none is divided."""
    ranks = range(len(nodes))
    units = [list(each) for _, each in groupby(ranks, nodes.__getitem__)]
    if len(units) == 1:
        units = [[rank] for rank in ranks]
    runs = balanced([len(unit) for unit in units], min(segments, len(units)))
    return [[rank for at in run for rank in units[at]] for run in runs]


def to_least_loaded(costs: Sequence[float], takers: int) -> list[int]:
    """Who takes each piece of work: in turn, the one with the least so far.

    Neighbouring segments then go to different groups, so a group can start as soon as each node
    has read one segment, and reads its next while it calibrates that.
    """
    loads = [0.0] * takers
    dealt = []
    for cost in costs:
        dealt.append(loads.index(min(loads)))
        loads[dealt[-1]] += cost
    return dealt


def deal(tokens: Sequence[int], workers: int) -> list[list[int]]:
    """Return each worker's micro-batches, given the `tokens` of each.

    The largest goes first, always to the worker with the fewest tokens so far.
    """
    shares: list[list[int]] = [[] for _ in range(workers)]
    order = sorted(range(len(tokens)), key=lambda at: -tokens[at])
    ranks = to_least_loaded([tokens[number] for number in order], workers)
    for number, rank in zip(order, ranks, strict=True):
        shares[rank].append(number)
    return shares


def first_dealing(cuts: Sequence[int], blocks: int, groups: int) -> list[tuple[range, int]]:
    """Each segment with the group that takes it, when none is done yet."""
    segments = segments_of(cuts, blocks)
    return list(zip(segments, to_least_loaded(list(map(len, segments)), groups), strict=True))
