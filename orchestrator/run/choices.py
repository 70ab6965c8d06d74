"""What a run chooses once: its compute type, segments, micro-batch, bit widths and experts."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from orchestrator.cluster.pool import WorkerPool
from orchestrator.data.samples import Inputs, micro_batches
from orchestrator.forecast.costs import CostModel
from orchestrator.forecast.hardware import of_pool
from orchestrator.forecast.memory import Requirements, worker_memory
from orchestrator.forecast.workload import shapes_of
from orchestrator.plan.bit_choice import describe_choice
from orchestrator.plan.plan import Plan
from orchestrator.planner import make_plan
from orchestrator.run.passes import (
    choose_experts,
    probe_bits,
    sweep_bits,
    swept_batches,
    unreached_notices,
)
from orchestrator.run.preparation import PreparedJob
from orchestrator.run.saved_state import has_snapshots, sweep_of
from orchestrator.run.schedules import Sequential, segments_of
from workers.errors import InputError, OutOfMemory, size
from workers.passes.scoring import SizingPass
from workers.protocol import Task

MOST_TOKENS = 16384  # more would be no faster, and a pipeline would take longer to fill
_FIRST_BLOCKS = 8
_LEAST_TUNING_BATCHES = 8  # as some are held out whole
# Beside a forward, the device holds the inputs of statistics and more micro-batches in transit.
_HEADROOM = 2
_WORTH_MOVING = 0.05  # of the device budget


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


def cut_into_segments(prepared: PreparedJob, nodes: Sequence[str]) -> None:
    """`nodes` are the workers' nodes, by rank."""
    if not isinstance(prepared.schedule, Sequential) or prepared.samples is None:
        return
    journal = prepared.journal
    asked = prepared.job.segments
    if "cuts" in journal.notes:
        prepared.schedule = Sequential(tuple(journal.notes["cuts"]))
    elif not journal.blocks:  # else the run began before there were segments, and stays one
        rows = shapes_of(micro_batches(prepared.samples, 1, pad=False))
        workload = prepared.schedule.workload(prepared.plan, torch.bfloat16, rows)
        prepared.schedule = Sequential().segmented(workload, len(set(nodes)), asked)
        journal.note(cuts=list(prepared.schedule.cuts))
    cuts = prepared.schedule.cuts
    if asked not in (None, len(cuts)):
        prepared.progress.notice(
            f"--segments {asked} is not used: the unfinished run keeps its {len(cuts)}"
        )
    if len(cuts) > 1:
        spans = (f"{each[0]}-{each[-1]}" for each in segments_of(cuts, len(prepared.plan.blocks)))
        groups = len(prepared.schedule.groups(nodes))
        prepared.progress.say(f"segments: blocks {', '.join(spans)}, by {groups} group(s)")


def is_measured(device: str) -> bool:
    """On a CPU it is the caches, not the memory, that bound a useful micro-batch."""
    return device != "cpu"


class Sizing:
    """It lasts for a whole run, as each attempt that runs out of memory lowers the sizes."""

    def __init__(self, prepared: PreparedJob, pool: WorkerPool) -> None:
        self._prepared = prepared
        self._pool = pool
        self.batch_tokens = 0  # chosen once the device is known
        self._token_bytes = 0.0  # that a forward takes there
        self._on_device = 0.0  # bytes of activations that are expected to stay there
        self._most_on_device = float("inf")

    def fit(self, task: Task) -> Task:
        """The task with its room for activations. Refuses a job that cannot fit."""
        self._task = task
        if not self.batch_tokens:
            self._choose_batch_tokens()
        costs = self._costs(self.batch_tokens)
        # The two variants run one at a time.
        forward = int(_HEADROOM * self._token_bytes * costs.workload.batch_tokens)
        memory = worker_memory(costs, forward)
        room = min(memory.device_room, self._most_on_device)
        self._on_device = min(room, memory.activations.device)
        return replace(task, device_activations=int(room))

    def batches(self, tokens: int | None = None) -> list[Inputs]:
        prepared = self._prepared
        if prepared.samples is None or not prepared.plan.recipe.calibrator:
            return []
        tokens = tokens or self.batch_tokens
        # A run that began without padding keeps its micro-batches, and so its snapshots.
        placed = bool(prepared.plan.recipe.guided)
        unpadded = micro_batches(prepared.samples, tokens, False, placed)
        if not prepared.plan.pads or has_snapshots(prepared.destination, self._task, unpadded):
            return unpadded
        return micro_batches(prepared.samples, tokens, True, placed)

    def shrink(self, error: OutOfMemory) -> str:
        """Make the next attempt need less memory, and say how.

        Activations leave the device first, as that changes no result and loses no snapshot.
        """
        if self._on_device and self._on_device > _WORTH_MOVING * self._pool.budgets[0].device:
            self._most_on_device = self._on_device / 2
            return f"only {size(self._most_on_device)} of activations stay on the device"
        several = [rows * length for rows, length in shapes_of(self.batches()) if rows > 1]
        if not several:
            raise OutOfMemory(
                f"{error}\nThe micro-batch is down to one row. Use a smaller --device-memory, so "
                "that less is prefetched, a shorter --seq-len, or a larger device"
            ) from None
        self.batch_tokens = max(several) // 2
        return f"micro-batches are cut to {self.batch_tokens} tokens"

    def _choose_batch_tokens(self) -> None:
        earlier = self._prepared.journal.conditions
        chosen = self._prepared.job.batch_tokens or earlier.get("batch_tokens")
        tokens = chosen or self._prepared.plan.batch_tokens(self._pool.device)
        requirements = Requirements(self._costs(tokens))
        if problems := requirements.problems():
            raise InputError("; and ".join(problems))
        self._prepared.progress.notice(*requirements.cautions())
        self._token_bytes = self._measure()
        if self._token_bytes and not chosen:
            tokens = self._fitting_tokens()
        if not chosen and (samples := self._prepared.samples):
            tokens = self._prepared.schedule.batch_tokens(tokens, samples.tokens, self._pool.nodes)
        if self._prepared.plan.recipe.tune and (samples := self._prepared.samples):
            tokens = min(tokens, max(1, samples.tokens // _LEAST_TUNING_BATCHES))
        self.batch_tokens = tokens

    def _fitting_tokens(self) -> int:
        """A power of two, so that a little more or less free memory does not change it.

        Forwards and solves take turns, so a forward has the solver's memory for free. Beyond
        that, it may take one pass's share of the room for activations.
        """

        def spare(tokens: int) -> int:
            forward = int(_HEADROOM * self._token_bytes * tokens)
            return worker_memory(costs, forward).device_spare

        costs = self._costs(1)
        kept = spare(0) * (1 - 1 / self._passes(costs.workload.variants))
        tokens = MOST_TOKENS
        while tokens > 1 and spare(tokens) <= kept:
            tokens //= 2
        return tokens

    def _passes(self, variants: int) -> int:
        """How many forwards' worth of memory a micro-batch takes. A backward keeps its graph."""
        recipe = self._prepared.plan.recipe
        return 2 if recipe.guided or recipe.tune or recipe.target_bits else variants

    def _measure(self) -> float:
        """The device's bytes for each token of a forward; 0 where that does not matter."""
        if not is_measured(self._pool.device) or not (rows := self.batches(1)):
            return 0.0
        longest = max(rows, key=lambda row: row["input_ids"].numel())
        kinds = [(b.dense, len(b.experts)) for b in self._costs(1).workload.blocks[:_FIRST_BLOCKS]]
        role = self._pool.assign(SizingPass, rank=0)(self._task.model)
        return role.call(0, SizingPass.bytes_per_token, longest, 1 + max(map(kinds.index, kinds)))

    def _costs(self, tokens: int) -> CostModel:
        shapes = shapes_of(self.batches(tokens))
        schedule = self._prepared.schedule
        workload = schedule.workload(self._prepared.plan, self._task.model.dtype, shapes)
        return schedule.costs(workload, of_pool(self._pool))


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
