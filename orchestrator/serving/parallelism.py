"""How vLLM can serve an export: the parallel sizes that divide it, and those that it needs."""

import math
from collections.abc import Callable
from typing import Any

from orchestrator.base.gpus import GPUS
from orchestrator.plan.plan import Plan, QuantTarget
from orchestrator.serving.vllm import marlin_takes_experts
from workers.compress.problem import SolverSettings
from workers.errors import Correctable

_LARGEST = 64
# vLLM takes nine tenths of a GPU, and needs some of that for the cache and activations.
_WEIGHTS_SHARE = 0.8
_ASSUMED = ("h100", "a100", "b200")  # with no `--serve-on`, the first of these that loads it
# vLLM's row-parallel layers: it splits their input columns, which can cut through a group.
_SPLIT_BY_INPUT = frozenset(
    """o_proj out_proj down_proj dense dense_4h_to_h fc2 fc_out c_proj w2 wo wo_b
    output_linear""".split()  # noqa: SIM905
)
_SPLIT_BY_OUTPUT = frozenset(("gate_proj", "up_proj", "gate_up_proj", "w1", "w3", "fc1"))
# These are split by heads, which can cut only through a block of scales.
_SPLIT_BY_HEAD = frozenset(
    "q_proj q_b_proj kv_b_proj wq_b in_proj_qkvz in_proj_ba in_proj_qkv in_proj_z".split()  # noqa: SIM905
)
_HEAD_COUNTS = {
    "num_attention_heads": "attention heads",
    "linear_num_key_heads": "key heads of linear attention",
    "o_groups": "groups of attention outputs",
}


def serving_sizes(plan: Plan, expert_parallel: bool = False) -> list[int]:
    """List the tensor-parallel sizes that divide the heads and cut through no group of scales."""
    obstacle = _obstacles(plan, expert_parallel)
    return [size for size in range(1, _LARGEST + 1) if obstacle(size) is None]


def require_servable(plan: Plan, size: int | None) -> None:
    """Refuse a plan that vLLM cannot split over `size` GPUs.

    Expert parallelism counts only with `--serve-on`, which asks for a whole serve line.
    """
    if size is None or (reason := _obstacles(plan, False)(size)) is None:
        return
    if _obstacles(plan, True)(size) is None:
        if plan.serve_on is not None:
            return
        reason += "; with --serve-on, it is served with expert parallelism"
    fitting = serving_sizes(plan)
    smaller = [each for each in fitting if each < size]
    raise Correctable(
        f"the export could not be served at tensor-parallel size {size}: {reason}. Sizes that "
        f"work: {', '.join(map(str, fitting))}",
        {"--serve-tp": max(smaller)} if smaller else None,
    )


def serving_setup(plan: Plan) -> dict[str, Any] | None:
    """Return the report's `serving`: the fewest GPUs that hold the export, if vLLM loads it."""
    gpu = plan.serve_on or next((name for name in _ASSUMED if name not in plan.unserved_on), None)
    if gpu is None:
        return None
    needed = math.ceil(plan.output_bytes / (_WEIGHTS_SHARE * GPUS[gpu].memory))
    plain = serving_sizes(plan)
    # Other sizes seldom divide the vocabulary, or a node.
    sizes = [size for size in {*plain, *serving_sizes(plan, True)} if size.bit_count() == 1]
    enough = [size for size in sizes if size >= needed]
    size = plan.serve_tp or min(enough, default=max(sizes, default=1))
    return {
        "gpu": gpu,
        "gpu_is_assumed": plan.serve_on is None,
        "tensor_parallel": size,
        "pipeline_parallel": -(-needed // size),
        "expert_parallel": size not in plain,
        "moe_backend": "humming" if any(_loses_bias(plan, t, gpu) for t in plan.targets) else None,
    }


def bias_notices(plan: Plan) -> list[str]:
    """Warn of the GPUs on which vLLM's default kernel would drop gpt-oss's expert biases."""
    gpus = [plan.serve_on] if plan.serve_on else [n for n in GPUS if n not in plan.unserved_on]
    if at_risk := [gpu for gpu in gpus if any(_loses_bias(plan, t, gpu) for t in plan.targets)]:
        return [
            f"on {', '.join(at_risk).upper()}, serve this with --moe-backend humming: the kernel "
            "that vLLM would choose leaves out the experts' biases"
        ]
    return []


def _loses_bias(plan: Plan, target: QuantTarget, gpu: str) -> bool:
    """Say whether vLLM takes its Triton kernel, which has no bias, as Marlin does not fit.

    It never does so on Hopper.
    """
    config = plan.model_info.model.config
    scheme = target.scheme
    if config.model_type != "gpt_oss" or target.experts is None or scheme is None:
        return False
    is_tritons = scheme.weights.num_bits in (4, 8) and GPUS[gpu].capability != 90
    return is_tritons and not marlin_takes_experts(scheme, config.hidden_size)


def _obstacles(plan: Plan, expert_parallel: bool) -> Callable[[int], str | None]:
    """Return a function that says why a parallel size does not fit, or gives None if it does.

    With `expert_parallel`, each rank holds whole experts.
    """
    config = plan.model_info.model.config.get_text_config()
    kv_heads = getattr(config, "num_key_value_heads", None)
    counts = [target.experts.spec.count for target in plan.targets if target.experts]
    # By (split width, unit that must stay whole, most slices): a matrix that has them.
    widths: dict[tuple[int, int, int], str] = {}
    for target in plan.targets:
        if expert_parallel and target.experts:
            continue
        tile_rows, tile_columns = _tile(target.solver, target.experts is not None)
        for name, (rows, columns) in target.matrices.items():
            if (leaf := name.rpartition(".")[2]) in _SPLIT_BY_INPUT:
                widths.setdefault((columns, tile_columns, _LARGEST), name)
            elif leaf in _SPLIT_BY_OUTPUT or (leaf in _SPLIT_BY_HEAD and tile_rows > 1):
                widths.setdefault((rows, tile_rows, _LARGEST), name)
            elif leaf == "k_proj" and tile_rows > 1 and isinstance(kv_heads, int):
                widths.setdefault((rows, tile_rows, kv_heads), name)  # further ranks get copies

    def obstacle(size: int) -> str | None:
        for setting, what in _HEAD_COUNTS.items():
            if isinstance(count := getattr(config, setting, None), int) and count % size:
                return f"it does not divide the {count} {what}"
        if isinstance(kv_heads, int) and kv_heads % size and size % kv_heads:
            return f"it does not fit the {kv_heads} key-value heads"
        if expert_parallel and size > min(counts, default=size):
            return f"it is more than the {min(counts)} experts"
        for (width, unit, most), name in widths.items():
            slices = min(size, most)
            if width % slices:
                return f"it does not divide the width {width} of {name}"
            if size > 1 and width // slices % unit:
                smaller = [str(n) for n in (32, 64) if width // slices % n == 0 and n < unit]
                hint = f" (--group-size {' or '.join(smaller)} would)" if smaller else ""
                return (
                    f"{name} would be cut into slices of {width // slices}, which groups of {unit} "
                    f"do not divide{hint}"
                )
        return None

    return obstacle


def _tile(settings: SolverSettings, is_expert: bool) -> tuple[int, int]:
    """Return the rows and columns of a matrix that share a scale, or 1 where a cut does no harm."""
    if (grid := settings.grid) is None:
        return 1, 1
    inputs = settings.inputs and settings.inputs.grid
    if is_expert and inputs and (grid.kind, inputs.kind) == ("int", "float"):
        return 1, 256  # the W4AFP8 kernel's own tile
    return grid.tile_rows or 1, math.lcm(grid.group_size or 1, (inputs and inputs.group_size) or 1)
