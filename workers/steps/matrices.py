"""A block's matrices as the solver takes them, and those that the source already has rounded.

Rounding it again would pick other scales, and add a second error to that of the source's makers.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from workers.compress.grid import Grid, Quantized
from workers.compress.inputs import Needs, Ranges, Rounding
from workers.compress.problem import (
    MasksAndScales,
    Solution,
    SolverSettings,
    masks_and_shared_scales,
)
from workers.compress.scales import shared_scales
from workers.compress.smoothing import SmoothingSettings
from workers.formats.decode import DecodedTensor
from workers.model.layout import Layout, Piece, joined_keys
from workers.model.local import LocalModel
from workers.model.targets import BlockPlan, ExpertLayout, Projection
from workers.protocol import Storage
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


class SourceCodes:
    """Reads a source's codes, if they decode to the very weight that the solver would be given.

    So whatever step has changed a matrix, its codes are not kept.
    """

    def __init__(self, layout: Layout, storage: Storage) -> None:
        self._layout = layout
        self._tensors = layout.checkpoint.decoded
        self._storage = storage

    def has(self, key: str, settings: SolverSettings, flipped: bool = False) -> bool:
        """Whether the headers show this tensor on the grid. All workers get the same answer."""
        tensor = self._tensors.get(key)
        if tensor is None or tensor.codes is None or settings.grid is None or settings.pruning:
            return False
        # The other forms of storage have weights and scales in the model's type.
        fits = self._storage == "packed" or _scale_dtype(tensor) == tensor.dtype
        return fits and tensor.codes.is_on(settings.grid, flipped)

    def matrix(
        self, key: str, settings: SolverSettings, weight: Tensor, expert: int | None = None
    ) -> Quantized | None:
        """Read one tensor's codes. `expert` picks a matrix of a stack, which may be transposed."""
        for flipped in (False,) if expert is None else (False, True):
            if not self.has(key, settings, flipped):
                continue
            tensor = self._tensors[key]
            assert tensor.codes is not None
            found = tensor.codes.read(weight.device, expert, flipped)
            found = _without_zero_scales(replace(found, scale=found.scale.to(_scale_dtype(tensor))))
            if torch.equal(found.dense().to(tensor.dtype).to(weight.dtype), weight):
                return found
        return None

    def pieces(
        self, pieces: Sequence[Piece], settings: SolverSettings, weight: Tensor
    ) -> Quantized | None:
        """A matrix that the source stores as these."""
        parts = [self.matrix(f"{p.stem}.weight", settings, weight[p.rows]) for p in pieces]
        return _joined(parts, pieces[0].rows.step is not None)

    def expert(
        self, layout: ExpertLayout, leaf: str, expert: int, settings: SolverSettings, weight: Tensor
    ) -> Quantized | None:
        """Read the codes of one expert's fused matrix, however the source stores it."""
        pieces = layout.pieces(leaf, expert)
        if f"{pieces[0].stem}.weight" in self._tensors:
            found = self.pieces(pieces, settings, weight)
        elif stacks := joined_keys(self._layout, f"{layout.spec.name}.{leaf}"):
            apart = zip(stacks, weight.chunk(len(stacks)), strict=True)
            found = _joined([self.matrix(key, settings, own, expert) for key, own in apart], False)
        else:
            key = self._layout.origins[f"{layout.spec.name}.{leaf}"].keys[0]
            is_stack = key in self._tensors and len(self._tensors[key].shape) == 3
            found = self.matrix(key, settings, weight, expert) if is_stack else None
        return if_servable(found, pieces, settings.grid)


def if_servable(
    layer: Quantized | None, pieces: Sequence[Piece], grid: Grid | None
) -> Quantized | None:
    """The codes of a whole fused layer, if vLLM can load them as these pieces."""
    fits = layer and grid and is_servable([layer.rows(piece.rows) for piece in pieces], grid)
    return layer if fits else None


def is_servable(parts: list[Quantized], grid: Grid) -> bool:
    """Whether a fused layer's matrices each start their own tiles, and share what vLLM has once."""
    if grid.tile_rows is None:
        return _is_constant([part.scale for part in parts])
    if grid.has_global_scale:
        return _is_constant([part.global_scale for part in parts if part.global_scale is not None])
    height = grid.tile_rows
    return height == 1 or all(
        torch.equal(scale, scale[::height].repeat_interleave(height, 0)[: len(scale)])
        for scale in (part.scale for part in parts)
    )


def _is_constant(scales: list[Tensor]) -> bool:
    joined = torch.cat(scales)
    return bool((joined == joined[0]).all())


def _joined(parts: list[Quantized | None], interleaved: bool) -> Quantized | None:
    found = [part for part in parts if part is not None]
    if len(found) < len(parts):
        return None
    return Quantized.interleave_rows(found) if interleaved else Quantized.stack_rows(found)


def _scale_dtype(tensor: DecodedTensor) -> torch.dtype:
    """A type that holds the scales exactly: their own, unless they are single bytes."""
    assert tensor.codes is not None
    stored = tensor.codes.scale_dtype
    if stored == torch.uint8 and tensor.dtype == torch.float16:
        return torch.float32
    return tensor.dtype if stored.itemsize == 1 else stored


def _without_zero_scales(matrix: Quantized) -> Quantized:
    """Readers divide by scales, so a group with a scale of 0 gets 1, and codes that mean 0."""
    dead = matrix.scale == 0
    if not dead.any():
        return matrix
    codes = matrix.codes.float().unflatten(1, (dead.shape[1], -1)).masked_fill(dead[..., None], 0)
    return replace(
        matrix,
        codes=codes.flatten(1).to(matrix.codes.dtype),
        scale=matrix.scale.masked_fill(dead, 1),
        zero=None if matrix.zero is None else matrix.zero.masked_fill(dead, 0),
    )
