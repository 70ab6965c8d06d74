"""`prune_experts`: scoring the source's experts on the workers, and choosing among them."""

import math
from typing import Any

from orchestrator.base.progress import Progress
from orchestrator.cluster.pool import WorkerPool
from orchestrator.data.samples import Inputs
from orchestrator.planning.expert_pruning import ExpertPruning
from workers.errors import RunError
from workers.passes.expert_scores import Contributions, ScoringPass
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
    owners = sweep.owners
    role = pool.assign(ScoringPass)(sweep)
    for number, inputs in enumerate(batches):
        role.submit(owners[0], ScoringPass.feed, number, inputs)
    tickets = {}
    for at, rank in enumerate(owners):
        upcoming = next(
            (later for later in range(at + 1, len(owners)) if owners[later] == rank), None
        )
        tickets[role.submit(rank, ScoringPass.score, at, upcoming)] = at
    found: dict[str, Contributions] = {}
    with progress.blocks("scored", len(owners)) as advance:
        for _, result in role.as_completed(tickets):
            found |= result
            advance()
    role.call_all(ScoringPass.finish)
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
