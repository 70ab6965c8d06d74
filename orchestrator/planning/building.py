"""Applying a recipe to a model. `plan` and `quantize` both build their `Plan` here."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import torch
from compressed_tensors.quantization import QuantizationScheme

from orchestrator.planning.bit_choice import BitChoice
from orchestrator.planning.expert_pruning import plan_pruning
from orchestrator.planning.export_config import MISREAD
from orchestrator.planning.folds import with_folds
from orchestrator.planning.gradients import probe_notices, refuse_without_gradients
from orchestrator.planning.model_info import ModelInfo
from orchestrator.planning.mtp import with_mtp
from orchestrator.planning.patterns import DeadPatterns
from orchestrator.planning.plan import Member, Plan
from orchestrator.planning.readers import joined_on_loading, planned_export, planned_refusal
from orchestrator.planning.refusals import refuse_ragged, refuse_split_layers, refuse_unmaskable
from orchestrator.planning.routed import dense_model_notices
from orchestrator.planning.schemes import Treatment, serving_notices, treatment_of
from orchestrator.planning.serving import bias_notices, require_servable
from orchestrator.planning.steps import plan_steps
from orchestrator.planning.targets import Targets
from orchestrator.planning.vllm_faults import vllm_faults, vllm_problem
from orchestrator.planning.vllm_layers import head_pattern, with_dense_layers
from orchestrator.recipe import Recipe
from workers.compress.packing import grid_of
from workers.compress.problem import Search, SolverSettings
from workers.errors import Correctable, InputError, some
from workers.model.expert_layout import ExpertLayout
from workers.model.targets import Projection
from workers.protocol import Storage

_HEAD = -1  # in place of a block's number


def make_plan(
    model_info: ModelInfo,
    recipe: Recipe,
    compress: bool,
    serve_tp: int | None = None,
    bits: Mapping[str, int] | None = None,
    serve_on: str | None = None,
    experts_kept: dict[str, list[int]] | None = None,
) -> Plan:
    """Refuses what cannot be stored or served.

    `bits` are `target_bits`' choices and `experts_kept` those of `prune_experts`, by layer.
    """
    pruning = None
    if recipe.prune_experts is not None:
        pruning = plan_pruning(model_info, recipe.prune_experts)
        model_info = pruning.model(experts_kept)
    served_recipe, kept_dense = with_dense_layers(model_info.model, recipe)
    dead = DeadPatterns(recipe)
    targets = Targets(model_info, served_recipe, dead)
    members = _members(model_info, recipe, targets, bits or {})
    refuse_split_layers(members)
    refuse_ragged(members)
    experts = [member.experts for member in members if member.experts is not None]
    quantized = [member for member in members if member.treatment.scheme is not None]
    notices = [*pruning.notices] if pruning else []
    if kept_dense:
        notices.append(
            f"each {' and '.join(kept_dense)} stays dense, as vLLM does not load it quantized"
        )
    replaced = {key for block in targets.blocks for key in block.replaced}
    storage: Storage = "packed" if compress else "unpacked"
    if not compress and (
        experts or targets.dense_experts or joined_on_loading(model_info.layout, replaced)
    ):
        storage = "plain"
        notices.append("loaders take no scales beside this model's unpacked weights: it has none")
        members = [_without_inputs(member) for member in members]
    if (storage == "plain" or not quantized) and not all(
        layout.transformers_reads_pieces for layout in experts
    ):
        cause = "no loader reads this model's experts unpacked"
        if quantized:
            raise Correctable(f"{cause}; drop --no-compress", {"--no-compress": False})
        raise InputError(f"{cause}; quantize them too, or --ignore them")
    by_block = defaultdict(list)
    for member in members:
        by_block[member.block].append(member)
    blocks = [
        replace(block, solvers={m.name: m.treatment.solver for m in by_block[block.index]})
        for block in targets.blocks
    ]
    steps = plan_steps(model_info, recipe)
    if storage == "plain" and (lost := [step.setting for step in steps if step.config]):
        raise Correctable(
            f"this model has no config unpacked, so no {lost[0]}; drop --no-compress",
            {"--no-compress": False},
        )
    blocks = with_folds(model_info, recipe, blocks, steps, dead)
    recipe = dead.cleaned_recipe()
    notices = [*recipe.notes, *notices]
    plan = Plan(
        model_info=model_info,
        pruning=pruning,
        recipe=recipe,
        blocks=blocks,
        members=members,
        steps=steps,
        head=targets.head,
        storage=storage,
        scheme=_most_common(quantized),
        schemes=[] if storage == "plain" else _config_groups(model_info, quantized, compress),
        open_target=recipe.target_bits if bits is None else None,
        serve_tp=serve_tp,
        serve_on=serve_on,
        notices=notices,
    )
    refuse_unmaskable(plan)
    refuse_without_gradients(plan)
    require_servable(plan, serve_tp)
    if plan.open_target is not None:
        BitChoice(plan)  # it refuses a target that cannot be met
    export = planned_export(plan, targets)
    if problem := vllm_problem(export, serve_on):
        if serve_on is not None:
            raise InputError(f"--serve-on {serve_on}: vLLM {MISREAD}: {problem}")
        problem = f"vLLM {MISREAD}: {problem}"
    plan = replace(
        plan,
        transformers_problem=planned_refusal(plan),
        unserved_on=frozenset(gpu for fault in vllm_faults(export) for gpu in fault.gpus),
    )
    notices += _notices(plan, targets) + probe_notices(plan)
    notices += [problem] if problem else []
    return with_mtp(replace(plan, notices=notices + bias_notices(plan) + _type_notices(plan)))


def _type_notices(plan: Plan) -> list[str]:
    dtype = plan.model_info.checkpoint.dtype
    is_micro = any(grid_of(scheme).scale_format != "float" for scheme in plan.schemes)
    is_decoded = is_micro and plan.storage == "packed" and plan.transformers_problem is None
    if not is_decoded or dtype == torch.bfloat16:
        return []
    return [
        "transformers decodes FP4 and MX weights to bfloat16 and this model is "
        f'{str(dtype).removeprefix("torch.")}, so load the export there with dtype="bfloat16"'
    ]


def _notices(plan: Plan, targets: Targets) -> list[str]:
    notices = dense_model_notices(plan.recipe, plan.model_info)
    if plan.head is not None:
        untied = ", and is untied from the embedding, which stays dense" if plan.unties_head else ""
        notices.append(f"{plan.head.name} is rounded plainly, without data{untied}")
    if plan.recipe.sparse_format:
        notices.append(
            f"only compressed-tensors up to 0.14 reads {plan.recipe.sparse_format}; later "
            "versions, and so today's transformers and vLLM, do not"
        )
    if problem := plan.transformers_problem:
        notices.append(problem)
    elif any(m.experts and _has_input_scales(m.treatment.solver) for m in plan.members):
        notices.append("transformers drops the experts' input scales, and does not round those")
    notices += dict.fromkeys(n for m in plan.members for n in serving_notices(m.treatment.solver))
    notices += targets.notices
    model_info = plan.model_info
    if unindexed := model_info.unindexed:
        files = sorted({tensor.file.name for tensor in unindexed.values()})
        notices.append(
            f"the source's index omits {some(files)}; these tensors are no copy of others, so they "
            f"are kept and indexed: {some(unindexed, 3)}"
        )
    return notices + model_info.notices + model_info.side_files.notices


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
        found = [(p.name, p.layer, p.matrices, p.dtype, None) for p in block.projections]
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


def _config_groups(
    model_info: ModelInfo, quantized: list[Member], compress: bool
) -> list[QuantizationScheme]:
    """The `config_groups`. With several schemes each lists its modules, so order is irrelevant."""
    found: list[tuple[QuantizationScheme, list[str]]] = []
    head = list(filter(None, [head_pattern(model_info.model)]))
    for member in quantized:
        names = next((names for scheme, names in found if scheme == member.treatment.scheme), None)
        if names is None:
            found.append((member.treatment.scheme, names := []))
        if member.experts is None:
            names += [member.name, *member.matrices, *(head if member.block == _HEAD else ())]
        else:  # servers put their own prefixes before the block's number
            parents = (member.name, next(iter(member.matrices)).rsplit(".", 2)[0])
            tails = (re.sub(r"^.*?(?=\.\d+\.)", "", parent) for parent in parents)
            names += [rf"re:.*{re.escape(tail)}(\.\d+\.\w+)?$" for tail in tails]
    # vLLM does not count the head as a `Linear`, so it must be named.
    usual = ["Linear", *(n for m in quantized if m.block == _HEAD for n in (m.name, *head))]
    # transformers takes the first group with a pattern for experts as that of all experts.
    found.sort(key=lambda pair: not any(n.startswith("re:") and n not in head for n in pair[1]))
    return [
        scheme.model_copy(
            update={
                "targets": usual if len(found) == 1 else list(dict.fromkeys(names)),
                "format": scheme.format if compress else "dense",
            }
        )
        for scheme, names in found
    ]
