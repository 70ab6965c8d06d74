"""A recipe applied to a model: what each block becomes, and whether anything could read it."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache

import torch
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

from orchestrator.planning.folds import with_caches, with_folds
from orchestrator.planning.model_info import ModelInfo
from orchestrator.planning.readers import joined_on_loading, reading_problem
from orchestrator.planning.refusals import refuse_ragged, refuse_split_layers, refuse_unmaskable
from orchestrator.planning.schemes import Treatment, cache_scheme_of, serving_notices, treatment_of
from orchestrator.planning.targets import Targets
from orchestrator.recipe import Recipe
from workers.compress.bitmask import SparseFormat
from workers.compress.grid import Grid
from workers.compress.packing import stored_bytes
from workers.compress.solver import Search, SolverSettings
from workers.errors import InputError, some
from workers.model.expert_layout import ExpertLayout
from workers.model.targets import BlockPlan, Projection
from workers.protocol import Storage

_HEAD = -1  # in place of a block's number


@dataclass(frozen=True)
class Member:
    """A projection or a module of experts, with what is done to it."""

    name: str
    layer: str  # the name of the first member that it is served with
    block: int
    matrices: dict[str, tuple[int, int]]  # by their names in the export
    dtype: torch.dtype
    treatment: Treatment
    is_free: bool  # `target_bits` may choose its bits
    experts: ExpertLayout | None = None

    def nbytes(self, grid: Grid | None) -> float:
        if grid is None:
            return sum(m * n for m, n in self.matrices.values()) * self.dtype.itemsize
        return sum(stored_bytes(shape, grid, self.dtype) for shape in self.matrices.values())


@dataclass(frozen=True)
class Plan:
    model_info: ModelInfo
    blocks: list[BlockPlan]
    scheme: QuantizationScheme | None  # of most matrices
    storage: Storage
    matrices: dict[str, tuple[int, int]]  # all that are compressed, by their names in the export
    transformers_problem: str | None  # why stock transformers cannot load the export
    notices: list[str]
    members: list[Member] = field(default_factory=list)
    schemes: list[QuantizationScheme] = field(default_factory=list)  # as the config has them
    cache_scheme: QuantizationArgs | None = None
    sparse_format: SparseFormat | None = None
    open_target: float | None = None  # `target_bits`, until they have been chosen
    head: Projection | None = None  # if it is quantized; it is then the last member

    @property
    def unties_head(self) -> bool:
        name = self.head and f"{self.head.name}.weight"
        return any(name in names for names in self.model_info.layout.ties)

    @property
    def solver(self) -> SolverSettings:
        """The settings of most matrices."""
        found = (m.treatment.solver for m in self.members if m.treatment.scheme is self.scheme)
        return next(found, SolverSettings(grid=None))

    @property
    def grid(self) -> Grid | None:
        return self.solver.grid

    @property
    def uses_hessians(self) -> bool:
        return any(member.treatment.solver.needs.hessian for member in self.members)

    @property
    def quantized(self) -> list[Member]:
        return [member for member in self.members if member.treatment.scheme is not None]

    @property
    def average_bits(self) -> float | None:
        """For each quantized weight, its scales and zero points included."""
        weights = sum(m * n for member in self.quantized for m, n in member.matrices.values())
        nbytes = sum(member.nbytes(member.treatment.solver.grid) for member in self.quantized)
        return 8 * nbytes / weights if weights else None

    @property
    def pads(self) -> bool:
        """Whether rows of different lengths can share a micro-batch with no effect."""
        traits = self.model_info.traits
        names = [projection.name for block in self.blocks for projection in block.projections]
        laid_out = all(name in traits.by_token and ".experts." not in name for name in names)
        return traits.ignores_padding and laid_out

    @property
    def output_bytes(self) -> int:
        tensors = self.model_info.checkpoint.tensors
        total: float = sum(tensor.nbytes for tensor in tensors.values())
        if self.storage == "packed":
            total -= sum(tensors[key].nbytes for block in self.blocks for key in block.replaced)
            if self.head is not None and (own := tensors.get(f"{self.head.stem}.weight")):
                total -= own.nbytes
        for member in self.members:
            grid = member.treatment.solver.grid
            if self.storage == "packed" and self.open_target and grid is not None:
                total += sum(m * n for m, n in member.matrices.values()) * self.open_target / 8
            elif self.storage == "packed":
                total += member.nbytes(grid)
            elif grid is not None:
                groups = sum(m * n // (grid.group_size or n) for m, n in member.matrices.values())
                total += groups * (member.dtype.itemsize + 1)
        return int(total)


def make_plan(
    model_info: ModelInfo, recipe: Recipe, compress: bool, bits: Mapping[str, int] | None = None
) -> Plan:
    """`bits` are those that `target_bits` has chosen, by layer."""
    targets = Targets(model_info, recipe.ignore, recipe)
    members = _members(model_info, recipe, targets, bits or {})
    refuse_split_layers(members)
    refuse_ragged(members)
    experts = [member.experts for member in members if member.experts is not None]
    quantized = [member for member in members if member.treatment.scheme is not None]
    notices = list(recipe.notes)
    storage: Storage = "packed" if compress else "unpacked"
    if not compress and (
        experts or targets.dense_experts or joined_on_loading(model_info, targets)
    ):
        storage = "plain"
        notices.append("loaders take no scales beside this model's unpacked weights: it has none")
        members = [_without_inputs(member) for member in members]
        if recipe.kv_cache:
            raise InputError(
                "this model has no config unpacked, so no kv_cache; drop --no-compress"
            )
    if (storage == "plain" or not quantized) and not all(
        layout.transformers_reads_pieces for layout in experts
    ):
        advice = "drop --no-compress" if quantized else "quantize them too, or --ignore them"
        raise InputError(f"no loader reads this model's experts unpacked; {advice}")
    by_block = defaultdict(list)
    for member in members:
        by_block[member.block].append(member)
    blocks = [
        replace(block, solvers={m.name: m.treatment.solver for m in by_block[block.index]})
        for block in targets.blocks
    ]
    blocks = with_folds(model_info, recipe, with_caches(model_info, recipe, blocks))
    schemes = [] if storage == "plain" else _declared(quantized, compress)
    plan = Plan(
        model_info,
        blocks,
        _most_common(quantized),
        storage,
        {name: shape for member in members for name, shape in member.matrices.items()},
        None,
        notices,
        members,
        schemes,
        cache_scheme_of(recipe),
        recipe.sparse_format,
        recipe.target_bits if bits is None else None,
        targets.head,
    )
    if plan.head is not None:
        untied = ", and is untied from the embedding, which stays dense" * plan.unties_head
        notices.append(f"{plan.head.name} is rounded plainly, without data{untied}")
    refuse_unmaskable(plan, recipe)
    problem = reading_problem(plan, targets)
    if plan.sparse_format:
        notices.append(
            f"only compressed-tensors up to 0.14 reads {plan.sparse_format}; later versions, "
            "and so today's transformers and vLLM, do not"
        )
    elif problem:
        notices.append(
            f"this export is for readers like vLLM; transformers must not load it: {problem}"
        )
    elif any(m.experts and _has_input_scales(m.treatment.solver) for m in members):
        notices.append("transformers drops the experts' input scales, and does not round those")
    notices += dict.fromkeys(n for m in members for n in serving_notices(m.treatment.solver))
    if targets.shared_projections:
        notices.append(
            f"weights shared between layers stay dense: {some(targets.shared_projections)}"
        )
    return replace(plan, transformers_problem=problem)


def _members(
    model_info: ModelInfo, recipe: Recipe, targets: Targets, bits: Mapping[str, int]
) -> list[Member]:
    groups = recipe.precisions

    @cache
    def treatment(at: int | None, pruned: bool, chosen: int | None) -> Treatment:
        return treatment_of(recipe, None if at is None else groups[at], pruned, chosen)

    members = []
    for block in targets.blocks:
        found: list[tuple[str, str, dict[str, tuple[int, int]], torch.dtype, ExpertLayout | None]]
        found = [(p.name, p.layer, {p.stem: p.shape}, p.dtype, None) for p in block.projections]
        for layout in (ExpertLayout(spec, model_info.layout) for spec in block.experts):
            found.append(
                (layout.spec.name, layout.spec.name, layout.matrices, layout.dtype, layout)
            )
        for name, layer, matrices, dtype, experts in found:
            at, pruned = targets.choices[name]
            free = at == len(groups) - 1
            own = treatment(at, pruned, bits.get(layer) if free else None)
            members.append(Member(name, layer, block.index, matrices, dtype, own, free, experts))
    if (head := targets.head) is not None:
        own = _for_head(head, treatment(targets.choices[head.name].group, False, None))
        matrices = {head.stem: head.shape}
        members.append(Member(head.name, head.name, _HEAD, matrices, head.dtype, own, False))
    return members


def _for_head(head: Projection, treatment: Treatment) -> Treatment:
    solver = treatment.solver
    if _has_input_scales(solver):
        raise InputError(
            f"{head.name} sees no data, so it can have no static activation scales; give its group "
            "a scheme such as W8A16 or FP8_DYNAMIC"
        )
    search: Search = "none" if solver.search == "none" else "mse"
    return replace(treatment, solver=replace(solver, method="rtn", search=search, unbias=False))


def _has_input_scales(solver: SolverSettings) -> bool:
    return solver.inputs is not None and solver.inputs.is_observed


def _without_inputs(member: Member) -> Member:
    solver = replace(member.treatment.solver, inputs=None)
    return replace(member, treatment=replace(member.treatment, solver=solver))


def _most_common(quantized: list[Member]) -> QuantizationScheme | None:
    counts: dict[int, int] = defaultdict(int)
    for member in quantized:
        counts[id(member.treatment.scheme)] += len(member.matrices)
    return max((m.treatment.scheme for m in quantized), key=lambda s: counts[id(s)], default=None)


def _declared(quantized: list[Member], compress: bool) -> list[QuantizationScheme]:
    """One group for each scheme. With several, each names its modules, so no order can matter."""
    found: list[tuple[QuantizationScheme, list[str]]] = []
    for member in quantized:
        names = next((names for scheme, names in found if scheme == member.treatment.scheme), None)
        if names is None:
            found.append((member.treatment.scheme, names := []))
        if member.experts is None:
            names += [member.name, *member.matrices]
        else:  # servers put their own prefixes before the block's number
            parents = (member.name, next(iter(member.matrices)).rsplit(".", 2)[0])
            tails = (re.sub(r"^.*?(?=\.\d+\.)", "", parent) for parent in parents)
            names += [rf"re:.*{re.escape(tail)}(\.\d+\.\w+)?$" for tail in tails]
    # To vLLM the head is no `Linear`.
    usual = ["Linear", *(member.name for member in quantized if member.block == _HEAD)]
    # transformers takes the first group with a pattern for experts as that of all experts.
    found.sort(key=lambda pair: not any(name.startswith("re:") for name in pair[1]))
    return [
        scheme.model_copy(
            update={
                "targets": usual if len(found) == 1 else list(dict.fromkeys(names)),
                "format": scheme.format if compress else "dense",
            }
        )
        for scheme, names in found
    ]
