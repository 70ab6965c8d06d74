"""A block's projections as the solver takes them: smoothed, and stacked where they are alike."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from workers.compress.inputs import Rounding
from workers.compress.problem import (
    MasksAndScales,
    Solution,
    SolverSettings,
    masks_and_shared_scales,
)
from workers.compress.ranges import Needs, Ranges
from workers.compress.scales import shared_scales
from workers.compress.smoothing import SmoothingSettings
from workers.model.local import LocalModel
from workers.model.targets import BlockPlan, Projection
from workers.steps.smoother import Smoother


@dataclass(frozen=True)
class ProjectionStack:
    """Projections with one input and the same settings, whose rows are solved together."""

    projections: list[Projection]
    settings: SolverSettings
    weight: Tensor
    fixed: MasksAndScales
    rounding: Rounding | None  # of their input

    @property
    def dtype(self) -> torch.dtype:
        return self.projections[0].dtype

    def split(self, solution: Solution) -> Iterator[tuple[Projection, Solution, Tensor]]:
        """Each projection, with its part of the solution and the weight that it was solved from."""
        slices = _slices(each.shape for each in self.projections)
        for projection, rows in zip(self.projections, slices, strict=True):
            yield projection, solution.rows(rows), self.weight[rows]


class Matrices:
    def __init__(self, model: LocalModel, plan: BlockPlan, usual: SolverSettings) -> None:
        self._plan = plan
        self._usual = usual
        self._projections = {projection.name: projection for projection in plan.projections}
        self._layer_scales: dict[str, Tensor] = {}
        self.smoother = Smoother(model, plan)

    def settings(self, name: str) -> SolverSettings:
        return self._plan.solvers.get(name, self._usual)

    def coarse_rounding(self) -> Rounding | None:
        """The input rounding of all projections, if it is under 8 bits and needs no calibration."""
        found = {self.settings(name).inputs for name in self._projections}
        inputs = found.pop() if len(found) == 1 and not self._plan.mappings else None
        coarse = inputs is not None and inputs.dynamic and inputs.grid.bits < 8
        return Rounding(inputs) if inputs and coarse and not inputs.is_observed else None

    def expert_smoothing(self, experts: str) -> SmoothingSettings | None:
        """How each of a module's experts is smoothed between its own matrices, if it is."""
        return self._plan.smoothing if experts in self._plan.smoothed_experts else None

    def expert_needs(self, experts: str) -> Needs:
        """The statistics that experts need: always Hessians, whose diagonals serve Wanda too."""
        inputs = self.settings(experts).inputs
        own = Needs(hessian=True, ranges=self.expert_smoothing(experts) is not None)
        return own if inputs is None else own | inputs.needs

    def stackable(self, names: Iterable[str]) -> list[list[Projection]]:
        """The projections among `names`, in lists that can each be stacked."""
        stacks = defaultdict(list)
        for each in (self._projections[name] for name in names if name in self._projections):
            factors = id(self.smoother.columns.get(each.name))
            stacks[self.settings(each.name), each.dtype, each.shape[1], factors].append(each)
        return list(stacks.values())

    def weight(self, names: list[str]) -> Tensor:
        """These projections' smoothed weights, stacked. It may be no copy, so do not change it."""
        weights = [self.smoother.weight(name) for name in names]
        return torch.cat(weights) if len(weights) > 1 else weights[0]

    def stack(self, projections: list[Projection], ranges: Ranges | None) -> ProjectionStack:
        """Stack projections for the solver. `ranges` are those of their smoothed input."""
        settings = self.settings(projections[0].name)
        dtype = projections[0].dtype
        weight = self.weight([projection.name for projection in projections])
        squares = ranges.squares if ranges is not None and ranges.tokens else None
        shared = None
        grid = settings.grid
        if grid is not None and grid.spans_layer:
            scales = [
                self._layer_scale(p, settings, squares).expand(1, p.shape[0]) for p in projections
            ]
            shared = torch.cat(scales, 1)
        pieces = _slices(shape for p in projections for shape in p.matrices.values())
        fixed = masks_and_shared_scales(weight, settings, dtype, pieces, squares, shared)
        rounding = settings.inputs.observed(ranges, dtype) if settings.inputs else None
        return ProjectionStack(projections, settings, weight, fixed, rounding)

    def _layer_scale(
        self, one: Projection, settings: SolverSettings, squares: Tensor | None
    ) -> Tensor:
        """The one scale that vLLM keeps for a fused layer, even if its parts are solved apart."""
        if one.layer not in self._layer_scales:
            assert settings.grid is not None
            members = [p.name for p in self._plan.projections if p.layer == one.layer]
            weight = torch.cat([settings.grid.summarize(self.smoother.weight(n)) for n in members])
            importance = settings.importance(squares, weight)
            scales = shared_scales(weight, importance, settings.grid, one.dtype)
            self._layer_scales[one.layer] = scales[:, :1].clone()
        return self._layer_scales[one.layer]


def _slices(shapes: Iterable[tuple[int, int]]) -> list[slice]:
    bounds = accumulate((rows for rows, _ in shapes), initial=0)
    return [slice(*pair) for pair in pairwise(bounds)]
