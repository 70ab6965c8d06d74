"""Having the workers look for NaN and infinity in a model's weights."""

from collections.abc import Iterable

from orchestrator.cluster.pool import WorkerPool
from orchestrator.planning.model_info import ModelInfo
from workers.errors import RunError, some
from workers.passes.finite import FinitePass


def require_finite(pool: WorkerPool, model_info: ModelInfo, keys: Iterable[str]) -> None:
    """Each file goes to one worker, which may have to fetch it."""
    checkpoint = model_info.checkpoint
    by_file: dict[object, list[str]] = {}
    for key in sorted(keys):
        stored = checkpoint.stored.get(key)
        by_file.setdefault(stored and stored.file, []).append(key)
    role = pool.assign(FinitePass)(model_info.listing())
    tickets = [
        role.submit(at % role.size, FinitePass.non_finite_keys, group)
        for at, group in enumerate(by_file.values())
    ]
    if faulty := [key for found in role.gather(tickets) for key in found]:
        raise RunError(f"in {model_info.folder}, {some(faulty)} holds NaN or infinity")
