"""`sequential`: a group's workers share the samples, and take each block of a segment together."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.base.gpus import GPUS
from orchestrator.cluster.pool import WorkerPool
from orchestrator.data.samples import Inputs
from orchestrator.forecast.costs import CostModel
from orchestrator.forecast.hardware import Hardware
from orchestrator.forecast.timing import block_cost
from orchestrator.forecast.workload import Workload
from orchestrator.planning.plan import Plan
from orchestrator.schedules.schedule import Idle, RemainingWork, Schedule, Snapshot
from orchestrator.schedules.segment_calls import GroupCalls, SegmentWork
from orchestrator.schedules.segments import (
    balanced,
    default_count,
    first_dealing,
    form_groups,
    segments_of,
    to_least_loaded,
)
from orchestrator.schedules.sequential_costs import SequentialCosts
from workers.passes.sequential.role import PROBE, SequentialPass
from workers.protocol import BlockResult, Task


@dataclass(frozen=True)
class Sequential(Schedule):
    name = "sequential"
    extra_snapshot_files = (PROBE,)
    cuts: tuple[int, ...] = (0,)

    def segmented(self, workload: Workload, nodes: int, count: int | None) -> Schedule:
        """The cuts follow fixed rates, so that they are the same on any hardware."""
        count = count or default_count(len(workload.blocks), nodes, workload.variants > 1)
        costs = (block_cost(workload, block, GPUS["h100"].rates) for block in workload.blocks)
        seconds = [2 * each.forward + each.statistics + each.solving(1, 1) for each in costs]
        return Sequential(tuple(each.start for each in balanced(seconds, count)))

    def groups(self, nodes: Sequence[str]) -> list[list[int]]:
        return form_groups(nodes, len(self.cuts))

    def readers(self, blocks: int, nodes: Sequence[str]) -> list[list[int]]:
        groups = self.groups(nodes)
        dealt = first_dealing(self.cuts, blocks, len(groups))
        return [groups[group] for segment, group in dealt for _ in segment]

    def batch_tokens(self, fitting: int, tokens: int, nodes: Sequence[str]) -> int:
        """Small enough that every member of a group has some samples."""
        members = max(map(len, self.groups(nodes)))
        return fitting if members == 1 else max(1, min(fitting, tokens // members))

    def variants(self, plan: Plan) -> int:
        return 2 if plan.corrects else 1

    def rounds(self, blocks: Sequence[int], nodes: Sequence[str]) -> int:
        segments = segments_of(self.cuts, max(*blocks, *self.cuts) + 1)
        counts = [count for each in segments if (count := sum(b in each for b in blocks))]
        loads: Counter[int] = Counter()
        for group, count in zip(
            to_least_loaded(counts, len(self.groups(nodes))), counts, strict=True
        ):
            loads[group] += count
        return max(loads.values())

    def costs(self, workload: Workload, hardware: Hardware) -> CostModel:
        return SequentialCosts(workload, hardware, self.cuts)

    def run(
        self, pool: WorkerPool, plan: Plan, task: Task, batches: list[Inputs], work: RemainingWork
    ) -> Iterator[BlockResult | Snapshot | Idle]:
        groups = self.groups(pool.nodes)
        segments = self._segment_work(len(plan.blocks), work)
        role = pool.assign(SequentialPass)(task, plan.steps, groups, self.cuts[-1])
        work.enable_snapshots(role)
        calls = [GroupCalls(role, ranks, plan.blocks, batches, work) for ranks in groups]
        self._submit(calls, segments)
        tickets = {ticket: answer for each in calls for ticket, answer in each.tickets.items()}
        arrived: dict[tuple[type, int], dict[int, Any]] = defaultdict(dict)
        for (kind, index, member, members), part in role.as_completed(tickets):
            arrived[kind, index][member] = part
            if len(arrived[kind, index]) < members:
                continue
            parts = [part for _, part in sorted(arrived.pop((kind, index)).items())]
            if kind is Snapshot:
                yield Snapshot(index, parts)
            elif kind is Idle:
                yield Idle(groups[index])
            elif None not in parts:
                written = [shard for each in parts for shard in each.shards]
                yield BlockResult(index, written, [m for each in parts for m in each.modules])

    def _submit(self, groups: list[GroupCalls], segments: list[SegmentWork]) -> None:
        """A group takes its segments in order, and waits only for earlier ones: no deadlock."""
        takers = [groups[at] for at in to_least_loaded([s.cost for s in segments], len(groups))]
        sent = [at for at, segment in enumerate(segments) if segment.forwards]
        for group in groups if len(self.cuts) > 1 else ():
            group.expect([takers[at] for at in sent if takers[at + 1] is group is not takers[at]])
            group.read_ahead([s for s, by in zip(segments, takers, strict=True) if by is group])
        for at, segment in enumerate(segments):
            receiver = takers[at + 1] if segment.forwards else takers[at]
            takers[at].submit(segment, at - 1 in sent, receiver)
        for at, group in enumerate(groups if len(groups) > 1 else ()):
            group.finish(at)

    def _segment_work(self, blocks: int, work: RemainingWork) -> list[SegmentWork]:
        """The segments that have blocks to calibrate, or that a later one needs a forward of."""
        found = []
        forwards = False
        for segment in reversed(segments_of(self.cuts, blocks)):
            ranges = [each for each in work.ranges if each.start in segment]
            if ranges or forwards:
                found.append(SegmentWork(segment, ranges, forwards))
            starts_at_cut = forwards or any(each.start == segment.start for each in ranges)
            forwards = starts_at_cut and work.lacks_inputs(segment.start)
        return found[::-1]
