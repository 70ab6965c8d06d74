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
from orchestrator.planning.folds import with_smoothing
from orchestrator.planning.gradients import probe_notices, refuse_without_gradients
from orchestrator.planning.model_info import ModelInfo
from orchestrator.planning.mtp import with_mtp, without_data
from orchestrator.planning.patterns import UnmatchedPatterns
from orchestrator.planning.plan import Plan, QuantTarget
from orchestrator.planning.readers import joined_on_loading, planned_export, planned_refusal
from orchestrator.planning.refusals import refuse_ragged, refuse_split_layers, refuse_unmaskable
from orchestrator.planning.routed import dense_model_notices
from orchestrator.planning.schemes import QuantSpec, quant_spec, serving_notices
from orchestrator.planning.serving import bias_notices, require_servable
from orchestrator.planning.steps import plan_steps
from orchestrator.planning.targets import MatchedLayers
from orchestrator.planning.vllm_faults import unserved_gpus, vllm_problem
from orchestrator.planning.vllm_layers import head_pattern, with_dense_layers
from orchestrator.recipe import Recipe
from workers.compress.packing import grid_of
from workers.compress.problem import SolverSettings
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
    """Decide what each layer of a model becomes, and refuse what cannot be stored or served.

    Args:
        model_info: The model, which has been checked.
        recipe: What to do to it.
        compress: Whether the weights are stored packed.
        serve_tp: A tensor-parallel size that the export must allow.
        bits: Each layer's bits, once `target_bits` has chosen them.
        serve_on: A GPU on which vLLM must load the export.
        experts_kept: Each layer's experts, once `prune_experts` has chosen them.
    """
    pruning = None
    if recipe.prune_experts is not None:
        pruning = plan_pruning(model_info, recipe.prune_experts)
        model_info = pruning.model(experts_kept)
    served_recipe, kept_dense = with_dense_layers(model_info.model, recipe)
    unmatched = UnmatchedPatterns(recipe)
    matched = MatchedLayers(model_info, served_recipe, unmatched)
    targets = _targets(model_info, recipe, matched, bits or {})
    refuse_split_layers(targets)
    refuse_ragged(targets)
    experts = [target.experts for target in targets if target.experts is not None]
    quantized = [target for target in targets if target.scheme is not None]
    notices = [*pruning.notices] if pruning else []
    if kept_dense:
        notices.append(
            f"each {' and '.join(kept_dense)} stays dense, as vLLM does not load it quantized"
        )
    replaced = {key for block in matched.blocks for key in block.replaced}
    storage: Storage = "packed" if compress else "unpacked"
    if not compress and (
        experts or matched.dense_experts or joined_on_loading(model_info.layout, replaced)
    ):
        storage = "plain"
        notices.append("loaders take no scales beside this model's unpacked weights: it has none")
        targets = [replace(t, solver=replace(t.solver, inputs=None)) for t in targets]
    if (storage == "plain" or not quantized) and not all(
        layout.transformers_reads_pieces for layout in experts
    ):
        cause = "no loader reads this model's experts unpacked"
        if quantized:
            raise Correctable(f"{cause}; drop --no-compress", {"--no-compress": False})
        raise InputError(f"{cause}; quantize them too, or --ignore them")
    by_block = defaultdict(list)
    for target in targets:
        by_block[target.block].append(target)
    blocks = [
        replace(block, solvers={t.name: t.solver for t in by_block[block.index]})
        for block in matched.blocks
    ]
    steps = plan_steps(model_info, recipe)
    if storage == "plain" and (lost := [step.setting for step in steps if step.config]):
        raise Correctable(
            f"this model has no config unpacked, so no {lost[0]}; drop --no-compress",
            {"--no-compress": False},
        )
    blocks = with_smoothing(model_info, recipe, blocks, steps, unmatched)
    recipe = unmatched.cleaned_recipe()
    notices = [*recipe.notes, *notices]
    plan = Plan(
        model_info=model_info,
        pruning=pruning,
        recipe=recipe,
        blocks=blocks,
        targets=targets,
        steps=steps,
        head=matched.head,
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
    export = planned_export(plan)
    if problem := vllm_problem(export, serve_on):
        if serve_on is not None:
            raise InputError(f"--serve-on {serve_on}: vLLM {MISREAD}: {problem}")
        problem = f"vLLM {MISREAD}: {problem}"
    plan = replace(
        plan, transformers_problem=planned_refusal(plan), unserved_on=unserved_gpus(export)
    )
    notices += _notices(plan, matched) + probe_notices(plan)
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


def _notices(plan: Plan, matched: MatchedLayers) -> list[str]:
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
    elif any(t.experts and _has_input_scales(t.solver) for t in plan.targets):
        notices.append("transformers drops the experts' input scales, and does not round those")
    notices += dict.fromkeys(n for t in plan.targets for n in serving_notices(t.solver))
    notices += matched.notices
    model_info = plan.model_info
    if unindexed := model_info.unindexed:
        files = sorted({tensor.file.name for tensor in unindexed.values()})
        notices.append(
            f"the source's index omits {some(files)}; these tensors are no copy of others, so they "
            f"are kept and indexed: {some(unindexed, 3)}"
        )
    return notices + model_info.notices + model_info.side_files.notices


def _targets(
    model_info: ModelInfo, recipe: Recipe, matched: MatchedLayers, bits: Mapping[str, int]
) -> list[QuantTarget]:
    groups = recipe.precisions

    @cache
    def spec_of(at: int | None, pruned: bool, chosen: int | None) -> QuantSpec:
        return quant_spec(recipe, None if at is None else groups[at], pruned, chosen)

    def target(block: int, name: str, layer: str, stored: Projection | ExpertLayout) -> QuantTarget:
        at, pruned = matched.choices[name]
        is_free = at == len(groups) - 1
        spec = spec_of(at, pruned, bits.get(layer) if is_free else None)
        return QuantTarget(
            name=name,
            layer=layer,
            block=block,
            matrices=stored.matrices,
            dtype=stored.dtype,
            scheme=spec.scheme,
            solver=without_data(spec.solver) if block == _HEAD else spec.solver,
            is_free=is_free,
            experts=stored if isinstance(stored, ExpertLayout) else None,
        )

    targets = []
    for block in matched.blocks:
        targets += [target(block.index, each.name, each.layer, each) for each in block.projections]
        for each in block.experts:
            layout = ExpertLayout(each, model_info.layout)
            targets.append(target(block.index, each.name, each.name, layout))
    if (head := matched.head) is not None:
        targets.append(target(_HEAD, head.name, head.name, head))
        if _has_input_scales(targets[-1].solver):
            raise InputError(
                f"{head.name} sees no data, so it can have no static activation scales; give its "
                "group a scheme such as W8A16 or FP8_DYNAMIC"
            )
    return targets


def _has_input_scales(solver: SolverSettings) -> bool:
    return solver.inputs is not None and solver.inputs.is_observed


def _most_common(quantized: list[QuantTarget]) -> QuantizationScheme | None:
    counts: dict[int, int] = defaultdict(int)
    for target in quantized:
        counts[id(target.scheme)] += len(target.matrices)
    return max((t.scheme for t in quantized), key=lambda s: counts[id(s)], default=None)


def _config_groups(
    model_info: ModelInfo, quantized: list[QuantTarget], compress: bool
) -> list[QuantizationScheme]:
    """Make the `config_groups`. Several each list their modules, so their order is irrelevant."""
    found: list[tuple[QuantizationScheme, list[str]]] = []
    head = list(filter(None, [head_pattern(model_info.model)]))
    for target in quantized:
        names = next((names for scheme, names in found if scheme == target.scheme), None)
        if names is None:
            found.append((target.scheme, names := []))
        if target.experts is None:
            names += [target.name, *target.matrices, *(head if target.block == _HEAD else ())]
        else:  # servers put their own prefixes before the block's number
            parents = (target.name, next(iter(target.matrices)).rsplit(".", 2)[0])
            tails = (re.sub(r"^.*?(?=\.\d+\.)", "", parent) for parent in parents)
            names += [rf"re:.*{re.escape(tail)}(\.\d+\.\w+)?$" for tail in tails]
    # vLLM does not count the head as a `Linear`, so it must be named.
    usual = ["Linear", *(n for t in quantized if t.block == _HEAD for n in (t.name, *head))]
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
