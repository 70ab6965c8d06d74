"""The calls that take one group of workers through its segments under `sequential`."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from orchestrator.cluster.remote import Remote, Ticket
from orchestrator.data.samples import Inputs
from orchestrator.schedules.schedule import BlockRange, Idle, RemainingWork, Snapshot
from orchestrator.schedules.segments import to_least_loaded
from workers.model.targets import BlockPlan
from workers.passes.sequential.role import PROBE, SequentialPass
from workers.protocol import BlockResult
from workers.runtime.call import Call

# The first forward passes rows on in so many parts, so that the groups overlap. Each part loads
# the weights again. It is fixed, as experts' products would round differently for another number.
CHUNKS = 4
_FORWARD_SHARE = 0.2  # of a block's calibration


@dataclass(frozen=True)
class SegmentWork:
    blocks: range
    ranges: list[BlockRange]  # to calibrate
    forwards: bool  # whether the next segment needs the original model's activations from it

    @property
    def blocks_read(self) -> list[int]:
        if self.forwards:
            return list(self.blocks)
        return sorted({index for each in self.ranges for index in range(each.start, each.end)})

    @property
    def cost(self) -> float:
        """In blocks. A forward beside a calibration is left out, as nearly all have one."""
        calibrated = sum(each.end - each.start for each in self.ranges)
        return calibrated or _FORWARD_SHARE * len(self.blocks)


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

    def expect(self, senders: list["GroupCalls"]) -> None:
        """Start receiving one segment's inputs from each of these groups."""
        for rank in self._numbers:
            own = [number for number, holder in self.holders.items() if holder == rank]
            counts = Counter(each.holders[number] for each in senders for number in own)
            self._role.submit(rank, SequentialPass.expect, counts)

    def read_ahead(self, segments: list[SegmentWork]) -> None:
        blocks = [index for each in segments for index in each.blocks_read]
        self._to_all(Call(SequentialPass.read_ahead, blocks, self._work.run))

    def submit(self, segment: SegmentWork, is_given_inputs: bool, receiver: "GroupCalls") -> None:
        """Queue a segment. If it `forwards`, the result goes to the next segment's `receiver`."""
        cut = segment.blocks.start
        starts = [each.start for each in segment.ranges]
        if not is_given_inputs and (segment.forwards or cut in starts):
            self._load(cut)
        if segment.forwards:
            self._first_forward(segment.blocks, receiver)
        if cut not in starts:
            self._to_all(Call(SequentialPass.discard, cut))
        for each in segment.ranges:
            if each.start != cut:
                self._load(each.start)
            self._calibrate(each)

    def finish(self, group: int) -> None:
        """After all of its segments."""
        self._await(Idle, group, Call(SequentialPass.finish))

    def _load(self, block: int) -> None:
        for number, rank in self.holders.items():
            inputs = None if number == PROBE else self._batches[number]
            self._work.load(self._role, rank, block, number, inputs)

    def _first_forward(self, blocks: range, receiver: "GroupCalls") -> None:
        chunks = min(CHUNKS, self._rounds)
        plans = self._plans[blocks.start : blocks.stop]
        for chunk in range(chunks):
            rounds = len(range(chunk, self._rounds, chunks))
            for rank, share in self._numbers.items():
                numbers = share[chunk::chunks]
                self._role.submit(rank, SequentialPass.forward, plans, numbers, rounds)
                if receiver is not self:
                    probe = [PROBE] if chunk == 0 and rank == self.holders[PROBE] else []
                    ranks = {number: receiver.holders[number] for number in probe + numbers}
                    self._role.submit(rank, SequentialPass.send, blocks.stop, ranks)
        if self._work.pace is not None:
            self._await(Snapshot, blocks.stop, Call(SequentialPass.save_inputs, blocks.stop))
        if receiver is not self:
            self._to_all(Call(SequentialPass.discard, blocks.stop))

    def _calibrate(self, blocks: BlockRange) -> None:
        for rank, numbers in self._numbers.items():
            self._role.submit(rank, SequentialPass.begin, blocks.start, numbers, self._rounds)
        for index in range(blocks.start, blocks.end):
            if self._work.pace is not None and index > blocks.start:
                self._await(Snapshot, index, Call(SequentialPass.save, index, always=False))
            shards = None if index in blocks.wanted else self._work.committed[index].shards
            last = blocks.drops_outputs(index)
            call = Call(SequentialPass.run_block, self._plans[index], blocks.end, last, shards)
            if index == blocks.start:
                self._to_all(call)
            else:  # it answers for the block before
                self._await(BlockResult, index - 1, call)
            self._to_all(Call(SequentialPass.resume))
        self._await(BlockResult, blocks.end - 1, Call(SequentialPass.collect))
        if blocks.saves_end:
            self._await(Snapshot, blocks.end, Call(SequentialPass.save, blocks.end, always=True))

    def _to_all(self, call: Call[SequentialPass, Any]) -> list[Ticket[Any]]:
        return [self._role.send(rank, call) for rank in self._numbers]

    def _await(self, kind: type, block: int, call: Call[SequentialPass, Any]) -> None:
        for member, ticket in enumerate(self._to_all(call)):
            self.tickets[ticket] = Answer(kind, block, member, len(self._numbers))


def deal(batches: list[Inputs], size: int) -> list[list[int]]:
    """Each micro-batch, largest first, goes to the worker with the fewest tokens so far."""
    shares: list[list[int]] = [[] for _ in range(size)]
    sizes = [inputs["input_ids"].numel() for inputs in batches]
    order = sorted(range(len(batches)), key=lambda at: -sizes[at])
    ranks = to_least_loaded([sizes[number] for number in order], size)
    for number, rank in zip(order, ranks, strict=True):
        shares[rank].append(number)
    return shares
