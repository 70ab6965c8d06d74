"""Pruning and rounding a block's Linear layers."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from workers.compress.grid import Quantized
from workers.compress.inputs import Needs
from workers.compress.problem import Solution
from workers.model.targets import Projection
from workers.steps.block import BlockState, CommittedBlock
from workers.steps.finite import require_finite_activations
from workers.steps.source_codes import is_servable
from workers.steps.statistics import Statistics
from workers.steps.step import Observed, Step
from workers.steps.writer import Solved


class ProjectionsStep(Step):
    """Solves Linear layers. Those with the same input and settings are stacked as one matrix."""

    def __init__(self, block: BlockState, projections: Sequence[Projection]) -> None:
        super().__init__(block)
        self.projections = projections

    @property
    def inputs(self) -> dict[str, Needs]:
        return {each.name: self._needs(each) for each in self.projections}

    def apply(self, observed: Observed) -> None:
        sharing: dict[Statistics, list[str]] = defaultdict(list)
        for each in self.projections:
            sharing[observed.of(each.name, each.shape[1])].append(each.name)
        for statistics, names in sharing.items():
            statistics.gather_ranges(self.block.group)
            for alike in self.block.matrices.stackable(names):
                self._solve(alike, statistics)

    def restore(self, committed: CommittedBlock) -> None:
        for each in self.projections:
            settings = self.block.matrices.settings(each.name)
            weight = torch.cat([committed.weight(stem, settings) for stem in each.matrices])
            rounding = committed.rounding(each.stem, settings)
            self.block.changes.set_rounded(each.name, weight, rounding)

    def _needs(self, projection: Projection) -> Needs:
        """Return the statistics to collect. A matrix that will keep its codes needs no Hessian."""
        settings = self.block.matrices.settings(projection.name)
        mappings = self.block.plan.mappings
        is_smoothed = any(projection.name in (each.source, *each.readers) for each in mappings)
        is_sure = self._tied_to(projection) == [projection] and not is_smoothed
        is_sure &= not projection.joined  # its matrices may differ in a scale that they must share
        if is_sure and self.block.source_codes.has(f"{projection.stem}.weight", settings):
            return settings.inputs.needs if settings.inputs else Needs()
        return settings.needs

    def _solve(self, alike: list[Projection], statistics: Statistics) -> None:
        block = self.block
        name = alike[0].name
        if not block.in_order:  # the input was observed before it was smoothed
            statistics = statistics.divided(block.smoother.columns.get(name))
        if statistics.ranges is not None:
            require_finite_activations(statistics.ranges.squares, name, block.task.model.dtype)
        left = [each for each in alike if not self._keep(each, statistics)]
        if not left:
            return
        with block.phase("solve"):
            stack = block.matrices.stack(left, statistics.ranges)
            solution = block.solver.solve(stack, statistics)
        for each, own, weight in stack.split(solution):
            result = (stack.settings, own, stack.rounding, statistics.tokens, weight)
            self._record(Solved(each.name, each.pieces, *result))

    def _keep(self, projection: Projection, statistics: Statistics) -> bool:
        """Record the source's codes, if they serve. Only the block's owner reads them."""
        block = self.block
        settings = block.matrices.settings(projection.name)
        if not block.source_codes.has(f"{projection.stem}.weight", settings):
            return False
        with block.phase("load"):
            mine = self._source_codes(projection) if block.is_owner else None
            (kept,) = block.group.all_gather(mine, [block.owner])
        if kept is None:
            return False
        rounding = settings.input_rounding(statistics.ranges, projection.dtype)
        weight = block.model.module.get_parameter(f"{projection.name}.weight")
        result = (settings, Solution.from_source(kept), rounding, statistics.tokens, weight)
        self._record(Solved(projection.name, projection.pieces, *result))
        return True

    def _source_codes(self, projection: Projection) -> Quantized | None:
        settings = self.block.matrices.settings(projection.name)
        assert settings.grid is not None
        found = {}
        for each in self._tied_to(projection):
            weight = self.block.smoother.weight(each.name)
            if (codes := self.block.source_codes.pieces(each.pieces, settings, weight)) is None:
                return None
            found[each] = codes
        parts = [codes.rows(piece.rows) for each, codes in found.items() for piece in each.pieces]
        return found[projection] if is_servable(parts, settings.grid) else None

    def _tied_to(self, projection: Projection) -> list[Projection]:
        """List the projections that share a scale with this one, which is among them."""
        grid = self.block.matrices.settings(projection.name).grid
        if grid is None or not grid.spans_layer:
            return [projection]
        return [each for each in self.block.plan.projections if each.layer == projection.layer]

    def _record(self, solved: Solved) -> None:
        self.block.use(solved)
        if self.block.task.tune_steps and solved.is_tunable:
            self.block.untuned.append(solved)
        else:
            self.block.write(solved)
