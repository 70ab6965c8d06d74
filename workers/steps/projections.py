"""Pruning and rounding a block's Linear layers."""

from collections import defaultdict
from collections.abc import Sequence

from workers.compress.ranges import Needs
from workers.model.targets import Projection
from workers.steps.block import BlockState
from workers.steps.committed import Committed
from workers.steps.finite import require_finite_activations
from workers.steps.observed import Observed
from workers.steps.statistics import Statistics
from workers.steps.step import Step


class ProjectionsStep(Step):
    """Projections with the same input and settings are stacked and solved as one matrix."""

    def __init__(self, block: BlockState, projections: Sequence[Projection]) -> None:
        super().__init__(block)
        self.projections = projections

    @property
    def inputs(self) -> dict[str, Needs]:
        settings = self.block.matrices.settings
        return {each.name: settings(each.name).needs for each in self.projections}

    def apply(self, observed: Observed) -> None:
        sharing: dict[Statistics, list[str]] = defaultdict(list)
        for each in self.projections:
            sharing[observed.of(each.name, each.shape[1])].append(each.name)
        for statistics, names in sharing.items():
            statistics.gather_ranges(self.block.group)
            for alike in self.block.matrices.alike(names):
                self._solve(alike, statistics)

    def restore(self, committed: Committed) -> None:
        for each in self.projections:
            settings = self.block.matrices.settings(each.name)
            weight = committed.weight(each.stem, settings)
            rounding = committed.rounding(each.stem, settings)
            self.block.changes.set_rounded(each.name, weight, rounding)

    def _solve(self, alike: list[Projection], statistics: Statistics) -> None:
        block = self.block
        name = alike[0].name
        if not block.in_order:  # the input was observed before it was smoothed
            statistics = statistics.divided(block.smoother.columns.get(name))
        if statistics.ranges is not None:
            require_finite_activations(statistics.ranges.squares, name, block.task.model.dtype)
        with block.phase("solve"):
            stack = block.matrices.stack(alike, statistics.ranges)
            solution = block.solver.solve(stack, statistics)
        for each, own, weight in stack.split(solution):
            if block.in_order:
                block.changes.set_rounded(each.name, own.quantized.dense(), stack.rounding)
            if block.is_owner:
                block.writer.add(
                    each.stem, own, statistics.tokens, None, stack.settings, stack.rounding, weight
                )
