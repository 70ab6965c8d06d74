"""What a run measures once, before its first block. The journal keeps what the blocks follow."""

from dataclasses import replace

from orchestrator.cluster.pool import WorkerPool
from orchestrator.data.batches import micro_batches
from orchestrator.planning.bit_choice import describe_choice
from orchestrator.planning.building import make_plan
from orchestrator.run.guidance import sweep_of
from orchestrator.run.preparation import PreparedJob
from orchestrator.schedules.expert_scores import choose_experts, unreached_notices
from orchestrator.schedules.sensitivity import probe_bits, sweep_bits, swept_batches
from workers.protocol import Task


class Choices:
    def __init__(self, prepared: PreparedJob, pool: WorkerPool) -> None:
        self._prepared = prepared
        self._pool = pool
        self._journal = prepared.journal
        self._progress = prepared.progress
        self._kept: dict[str, list[int]] | None = None

    def experts(self, task: Task, batch_tokens: int) -> Task:
        """From here on, the source is the model with only the chosen experts."""
        if self._kept is not None:
            return task
        prepared = self._prepared
        plan = prepared.plan
        assert prepared.samples is not None and plan.pruning is not None
        dtype = task.model.dtype
        if "pruned_experts" not in self._journal.notes:
            batches = micro_batches(prepared.samples, batch_tokens, plan.pads)
            whole = replace(task, model=plan.source.spec(dtype))
            sweep = sweep_of(prepared, self._pool, whole, batches)
            score = plan.recipe.expert_score
            chosen = choose_experts(self._pool, plan.pruning, score, sweep, batches, self._progress)
            self._journal.note(pruned_experts=chosen)
        chosen = self._journal.notes["pruned_experts"]
        self._kept = {layer: each["kept"] for layer, each in chosen.items()}
        self._plan_again(None)
        self._progress.say(f"each layer keeps {plan.pruning.kept} of {plan.pruning.count} experts")
        self._progress.notice(*unreached_notices(chosen))
        return replace(task, model=prepared.plan.model_info.spec(dtype))

    def bits(self, task: Task, batch_tokens: int) -> None:
        prepared = self._prepared
        before = prepared.plan
        if "precisions" not in self._journal.notes:
            assert prepared.samples is not None
            batches = swept_batches(before, prepared.samples, batch_tokens)
            sweep = sweep_of(prepared, self._pool, task, batches)
            if before.model_info.backward_obstacle is None:
                chosen = sweep_bits(self._pool, before, sweep, batches, self._progress)
            else:
                chosen = probe_bits(
                    self._pool, before, sweep.model, prepared.samples, self._progress
                )
            self._journal.note(precisions=chosen)
        bits = {name: each["bits"] for name, each in self._journal.notes["precisions"].items()}
        self._plan_again(bits)
        self._progress.say(describe_choice(prepared.plan, bits))

    def _plan_again(self, bits: dict[str, int] | None) -> None:
        before = self._prepared.plan
        job = self._prepared.job
        self._prepared.plan = plan = make_plan(
            before.source, before.recipe, job.compress, job.serve_tp, bits, job.serve_on, self._kept
        )
        self._progress.notice(*(each for each in plan.notices if each not in before.notices))
