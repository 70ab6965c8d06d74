"""`prune_experts`: scoring the source's experts on the workers, and choosing among them."""

import math
from typing import Any

from orchestrator.base.progress import Progress
from orchestrator.cluster.pool import WorkerPool
from orchestrator.data.samples import Inputs
from orchestrator.planning.expert_pruning import ExpertPruning
from orchestrator.schedules.ring import run_forward
from workers.errors import RunError
from workers.passes.expert_scores import ScoringPass
from workers.passes.runner import Route
from workers.passes.sweep.role import Sweep


def choose_experts(
    pool: WorkerPool,
    pruning: ExpertPruning,
    score: str | None,
    sweep: Sweep,
    batches: list[Inputs],
    progress: Progress,
) -> dict[str, dict[str, Any]]:
    """For each layer: the experts `kept`, and the `scores` and `tokens` of all the source's."""
    role = pool.assign(ScoringPass)(sweep)
    with progress.blocks("scored", len(sweep.owners)) as advance:
        by_block, _ = run_forward(role, Route(sweep.owners, heads=[]), batches, advance)
    found = {layer: own for block in by_block for layer, own in block.items()}
    choice = {}
    for layer in pruning.layers:
        own = found[layer]
        scores = own.squared_norms
        if score == "reap":
            scores = [total / max(n, 1) for total, n in zip(own.norms, own.tokens, strict=True)]
        if not all(map(math.isfinite, scores)):
            raise RunError(f"the outputs of {layer} overflowed; try --dtype bfloat16 or float32")
        choice[layer] = {"kept": pruning.choose(scores), "scores": scores, "tokens": own.tokens}
    return choice


def unreached_notices(choice: dict[str, dict[str, Any]]) -> list[str]:
    unreached = sum(
        not tokens and at not in own["kept"]
        for own in choice.values()
        for at, tokens in enumerate(own["tokens"])
    )
    if not unreached:
        return []
    return [
        f"{unreached} experts are dropped because no calibration token reached them; they may "
        "serve text of another kind, so calibrate on all the kinds that the model will meet"
    ]
