"""The type in which a run calibrates."""

from collections.abc import Callable

import torch

from orchestrator.cluster.pool import WorkerPool
from orchestrator.planning.plan import Plan
from orchestrator.run.preparation import PreparedJob


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def working_dtype(
    fastest: torch.dtype, device: str, plan: Plan, notice: Callable[[str], None]
) -> torch.dtype:
    """The `fastest` type, or on a CPU float32 for a model whose own code fails in bfloat16.

    A job without data runs no forward, so a CPU keeps its weights as they are stored.
    """
    model_info = plan.model_info
    stored = model_info.checkpoint.dtype
    if device == "cpu" and not plan.recipe.needs_data and stored.itemsize == 2:
        return stored
    if device == "cpu" and fastest == torch.bfloat16 and (problem := model_info.bfloat16_obstacle):
        notice(f"the compute type is float32, as the model's code fails in bfloat16 ({problem})")
        return torch.float32
    return fastest


def compute_dtype(prepared: PreparedJob, pool: WorkerPool) -> torch.dtype:
    """The type that was given, or that the run began with, or else the best for these workers."""
    if prepared.job.dtype is not None:
        return getattr(torch, prepared.job.dtype)
    notice = prepared.progress.notice
    fastest = pool.fastest_dtype(prepared.plan.model_info.checkpoint.dtype)
    best = working_dtype(fastest, pool.device, prepared.plan, notice)
    kept = prepared.journal.conditions.get("dtype")
    if kept is None or kept == name_of(best):
        return best
    notice(
        f"the run goes on in {kept}, as it began; a new run on these workers would compute in "
        f"{name_of(best)}"
    )
    return getattr(torch, kept)
