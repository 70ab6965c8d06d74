"""The calls that take one group of workers through its segments under `sequential`."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from orchestrator.cluster.remote import Remote, Ticket
from orchestrator.data.samples import Inputs
from orchestrator.schedules.schedule import BlockRange, RemainingWork, Snapshot
from workers.model.targets import BlockPlan
from workers.passes.sequential.role import PROBE, SequentialPass
from workers.protocol import BlockResult
from workers.runtime.call import Call

# The first forward passes rows on in so many parts, so that the groups overlap. Each part loads
# the weights again. It is fixed, as experts' products would round differently for another number.
CHUNKS = 4


@dataclass(frozen=True)
class SegmentWork:
    blocks: range
    ranges: list[BlockRange]  # to calibrate
    forwards: bool  # whether the next segment needs the original model's activations from it


class Answer(NamedTuple):
    """What a ticket stands for: one member's part of a result or a snapshot."""

    kind: type
    block: int
    member: int
    members: int


class GroupCalls:
    def __init__(
        self,
        role: Remote[SequentialPass],
        ranks: list[int],
        plans: list[BlockPlan],
        batches: list[Inputs],
        work: RemainingWork,
    ) -> None:
        self._role = role
        self._plans = plans
        self._batches = batches
        self._work = work
        self._numbers = dict(zip(ranks, deal(batches, len(ranks)), strict=True))  # by rank
        self._rounds = max(map(len, self._numbers.values()))
        self.holders = {PROBE: ranks[0]}  # the rank of each micro-batch
        self.holders |= {number: rank for rank in ranks for number in self._numbers[rank]}
        self.tickets: dict[Ticket[Any], Answer] = {}

    def submit(
        self, segments: list[SegmentWork], senders: Mapping[int, int], receivers: Mapping[int, int]
    ) -> None:
        """Queue all of the group's work. The mappings are its neighbours' `holders`."""
        first = segments[0].blocks.start
        has_inputs = {each.blocks.stop for each in segments if each.forwards}
        if self._work.lacks_inputs(first) and self._needs_cut(segments[0]):
            has_inputs.add(first)
            for rank in self._numbers:
                counts = Counter(senders[n] for n, to in self.holders.items() if to == rank)
                self._role.submit(rank, SequentialPass.expect, first, counts)
        forwarded = [each.blocks for each in segments if each.forwards]
        for blocks in forwarded:
            if blocks.start not in has_inputs:
                self._load(blocks.start)
                has_inputs.add(blocks.start)
        self._first_forward(forwarded, segments[-1].blocks.stop, receivers)
        ranges = [each for segment in segments for each in segment.ranges]
        for block in has_inputs - {each.start for each in ranges}:
            self._to_all(Call(SequentialPass.discard, block))
        for each in ranges:
            if each.start not in has_inputs:
                self._load(each.start)
            self._calibrate(each)

    def _needs_cut(self, segment: SegmentWork) -> bool:
        return segment.forwards or segment.ranges[0].start == segment.blocks.start

    def _load(self, block: int) -> None:
        for number, rank in self.holders.items():
            inputs = None if number == PROBE else self._batches[number]
            self._work.load(self._role, rank, block, number, inputs)

    def _first_forward(self, segments: list[range], end: int, receivers: Mapping[int, int]) -> None:
        chunks = min(CHUNKS, self._rounds)
        for chunk in range(chunks):
            rounds = range(self._rounds)[chunk::chunks]
            for blocks in segments:
                plans = self._plans[blocks.start : blocks.stop]
                for rank, share in self._numbers.items():
                    numbers = share[chunk::chunks]
                    self._role.submit(rank, SequentialPass.forward, plans, numbers, len(rounds))
                    if blocks.stop == end:
                        sent = [PROBE] if chunk == 0 and rank == self.holders[PROBE] else []
                        where = {number: receivers[number] for number in sent + numbers}
                        self._role.submit(rank, SequentialPass.send, end, where)
        for blocks in segments if self._work.pace is not None else ():
            self._expect(Snapshot, blocks.stop, Call(SequentialPass.save_inputs, blocks.stop))

    def _calibrate(self, blocks: BlockRange) -> None:
        for rank, numbers in self._numbers.items():
            self._role.submit(rank, SequentialPass.begin, blocks.start, numbers, self._rounds)
        for index in range(blocks.start, blocks.end):
            if self._work.pace is not None and index > blocks.start:
                self._expect(Snapshot, index, Call(SequentialPass.save, index, always=False))
            shards = None if index in blocks.wanted else self._work.committed[index].shards
            last = blocks.drops_outputs(index)
            call = Call(SequentialPass.run_block, self._plans[index], blocks.end, last, shards)
            if index == blocks.start:
                self._to_all(call)
            else:  # it answers for the block before
                self._expect(BlockResult, index - 1, call)
            self._to_all(Call(SequentialPass.resume))
        self._expect(BlockResult, blocks.end - 1, Call(SequentialPass.collect))
        if blocks.saves_end:
            self._expect(Snapshot, blocks.end, Call(SequentialPass.save, blocks.end, always=True))

    def _to_all(self, call: Call[SequentialPass, Any]) -> list[Ticket[Any]]:
        return [self._role.send(rank, call) for rank in self._numbers]

    def _expect(self, kind: type, block: int, call: Call[SequentialPass, Any]) -> None:
        for member, ticket in enumerate(self._to_all(call)):
            self.tickets[ticket] = Answer(kind, block, member, len(self._numbers))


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
