"""`sequential`: a group's workers share the samples, and take each block of a segment together."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from orchestrator.base.gpus import GPUS
from orchestrator.cluster.pool import WorkerPool
from orchestrator.cluster.remote import Remote
from orchestrator.data.samples import Inputs
from orchestrator.forecast.costs import CostModel, SequentialCosts
from orchestrator.forecast.hardware import Hardware
from orchestrator.forecast.timing import block_cost
from orchestrator.forecast.workload import Workload
from orchestrator.planning.plan import Plan
from orchestrator.schedules.schedule import Schedule
from orchestrator.schedules.segments import (
    balanced,
    deal,
    default_count,
    first_dealing,
    form_groups,
    segments_of,
    to_least_loaded,
)
from workers.passes.loop import BlockLoop, Work
from workers.passes.sequential.role import PROBE, Assignment, Segment, SequentialPass
from workers.protocol import Task

_FORWARD_SHARE = 0.2  # of a block's calibration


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
        groups = list(map(tuple, self.groups([place.node for place in hardware.places])))
        dealt = first_dealing(self.cuts, len(workload.blocks), len(groups))
        return SequentialCosts(workload, hardware, [(blocks, groups[at]) for blocks, at in dealt])

    def assign(
        self, pool: WorkerPool, task: Task, work: Work, batches: list[Inputs]
    ) -> tuple[Remote[BlockLoop], Mapping[int, Sequence[int]]]:
        groups = self.groups(pool.nodes)
        segments = self._segments_left(work)
        takers = [groups[at] for at in to_least_loaded(list(map(_cost, segments)), len(groups))]
        tokens = [inputs["input_ids"].numel() for inputs in batches]
        numbers = {
            rank: share
            for group in groups
            for rank, share in zip(group, deal(tokens, len(group)), strict=True)
        }
        assignment = Assignment(
            groups=groups,
            segments=list(zip(segments, takers, strict=True)),
            numbers=numbers,
            last_cut=self.cuts[-1],
        )
        starts_from_tokens = segments[0].blocks.start == 0 and segments[0].starts_at_cut
        fed = {rank: numbers[rank] for rank in takers[0] if starts_from_tokens}
        return pool.assign(SequentialPass)(task, work, assignment), fed

    def _segments_left(self, work: Work) -> list[Segment]:
        """Return those that have blocks to calibrate, or that a later one needs a forward of."""
        found = []
        forwards = False
        for blocks in reversed(segments_of(self.cuts, len(work.plans))):
            segment = Segment(blocks, [r for r in work.ranges if r.start in blocks], forwards)
            if segment.ranges or forwards:
                found.append(segment)
            forwards = segment.starts_at_cut and blocks.start not in work.snapshots
        return found[::-1]


def _cost(segment: Segment) -> float:
    """In blocks. A forward beside a calibration is left out, as nearly all segments have one."""
    calibrated = sum(each.end - each.start for each in segment.ranges)
    return calibrated or _FORWARD_SHARE * len(segment.blocks)
