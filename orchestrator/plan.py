"""A recipe applied to a model: what each block becomes, and whether anything could read it."""

from collections import defaultdict
from dataclasses import dataclass

from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme

from orchestrator.readers import joined_on_loading, transformers_problem
from orchestrator.recipe import Recipe
from orchestrator.survey import Survey
from orchestrator.targets import Targets
from workers.compress.grid import Grid
from workers.compress.packing import format_of, grid_of
from workers.errors import InputError, some
from workers.model.expert_layout import ExpertLayout
from workers.model.targets import BlockPlan
from workers.passes.results import Storage

_SERVED_GROUP_SIZES = (32, 64, 128)


@dataclass(frozen=True)
class Plan:
    survey: Survey
    blocks: list[BlockPlan]
    scheme: QuantizationScheme
    storage: Storage
    matrices: dict[str, tuple[int, int]]  # all that are quantized, by their names in the export
    transformers_problem: str | None  # why stock transformers cannot load the export
    notices: list[str]

    @property
    def grid(self) -> Grid:
        return grid_of(self.scheme)

    @property
    def pads(self) -> bool:
        """Whether rows of different lengths can share a micro-batch with no effect."""
        behaviour = self.survey.behaviour
        names = [projection.name for block in self.blocks for projection in block.projections]
        laid_out = all(name in behaviour.by_token and ".experts." not in name for name in names)
        return behaviour.ignores_padding and laid_out

    @property
    def output_bytes(self) -> int:
        tensors = self.survey.checkpoint.tensors
        total = sum(tensor.nbytes for tensor in tensors.values())
        if self.storage == "packed":
            total -= sum(tensors[key].nbytes for block in self.blocks for key in block.replaced)
            total += sum(m * n for m, n in self.matrices.values()) * self.grid.bits // 8
        scales = sum(m * n // (self.grid.group_size or n) for m, n in self.matrices.values())
        return total + scales * (self.survey.checkpoint.dtype.itemsize + (not self.grid.symmetric))


def make_plan(survey: Survey, recipe: Recipe, compress: bool) -> Plan:
    targets = Targets(survey, recipe.ignore)
    scheme = _scheme(recipe)
    matrices = {p.stem: p.shape for block in targets.blocks for p in block.projections}
    experts = [ExpertLayout(s, survey.layout) for block in targets.blocks for s in block.experts]
    for layout in experts:
        for leaf in layout.spec.leaves:
            rows, columns = layout.spec.shape(leaf)
            for expert in range(layout.spec.count):
                pieces = layout.pieces(leaf, expert)
                matrices |= {piece.stem: (rows // len(pieces), columns) for piece in pieces}
    grid = grid_of(scheme)
    _refuse_ragged_groups(matrices, grid)

    notices = []
    storage: Storage = "packed" if compress else "unpacked"
    if not compress and (experts or targets.dense_experts or joined_on_loading(survey, targets)):
        if not all(layout.transformers_reads_pieces for layout in experts):
            raise InputError("no loader reads this model's experts unpacked; drop --no-compress")
        storage = "plain"
        notices.append("loaders take no scales beside this model's unpacked weights: it has none")
    if not compress:
        scheme.format = "dense"
    problem = None
    if storage != "plain":
        problem = transformers_problem(survey, targets, experts, grid, compress)
    if problem:
        notices.append(
            f"this export is for readers like vLLM; transformers must not load it: {problem}"
        )
    if grid.group_size not in (None, *_SERVED_GROUP_SIZES):
        notices.append(f"vLLM's Marlin kernels take groups of 32, 64 or 128, not {grid.group_size}")
    if recipe.negative_scales:
        notices.append("vLLM is reported to misread negative scales when activations are int8")
    if targets.shared_projections:
        notices.append(
            f"weights shared between layers stay dense: {some(targets.shared_projections)}"
        )
    return Plan(survey, targets.blocks, scheme, storage, matrices, problem, notices)


def _scheme(recipe: Recipe) -> QuantizationScheme:
    settings = preset_name_to_scheme(recipe.scheme, ["Linear"]).model_dump()
    if recipe.group_size == -1:
        settings["weights"] |= {"strategy": "channel", "group_size": None}
    elif recipe.group_size is not None:
        settings["weights"]["group_size"] = recipe.group_size
    scheme = QuantizationScheme.model_validate(settings)
    scheme.format = format_of(grid_of(scheme))
    return scheme


def _refuse_ragged_groups(matrices: dict[str, tuple[int, int]], grid: Grid) -> None:
    ragged: dict[int, list[str]] = defaultdict(list)
    for name, (_, columns) in matrices.items():
        if grid.group_size and columns % grid.group_size:
            ragged[columns].append(name)
    if ragged:
        widths = {columns for _, columns in matrices.values()}
        fitting = [str(n) for n in (16, *_SERVED_GROUP_SIZES) if all(w % n == 0 for w in widths)]
        layers = "; ".join(f"{width} of {some(names, 2)}" for width, names in ragged.items())
        raise InputError(
            f"the group size {grid.group_size} does not divide the input width {layers}. "
            f"Sizes that fit: {', '.join([*fitting, '-1 (one scale per row)'])}"
        )
