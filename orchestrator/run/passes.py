"""The driver's side of the passes that measure a model: evaluation, sweeps and experts' scores."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from orchestrator.base.progress import Progress
from orchestrator.cluster.pool import Remote, Ticket, WorkerPool
from orchestrator.data.samples import Inputs, Samples, default_batch_tokens, micro_batches
from orchestrator.forecast.workload import spans_of
from orchestrator.plan.bit_choice import BitChoice
from orchestrator.plan.expert_pruning import ExpertPruning
from orchestrator.plan.plan import Plan
from orchestrator.run.schedules import Snapshot, SnapshotFiles
from orchestrator.source.finding import ModelSource
from orchestrator.source.model_info import ModelInfo
from workers.errors import InputError, RunError, some
from workers.model.backward import Found
from workers.model.input_rounding import activation_schemes
from workers.model.local import ModelSpec
from workers.model.replay import COUNTED
from workers.passes.evaluation import EvaluationPass
from workers.passes.runner import ForwardPass, PerBlock, Route, Score
from workers.passes.scoring import ScoringPass, Sensitivity, SensitivityPass, SensitivitySweep
from workers.passes.snapshots import Pace
from workers.passes.sweep import Sweep, SweepPass
from workers.passes.without_data import FinitePass

_SWEPT_SHARE = 4  # one row in so many
_MOST_SWEPT_TOKENS = 1 << 16
# What the probe measures on.
_ROWS = 4
_LENGTH = 128
_LARGEST_NLL = 700  # whose exponential is still a float


def run_forward(
    role: Remote[ForwardPass[PerBlock, Score]],
    route: Route,
    batches: list[Inputs],
    advance: Callable[[], None],
) -> tuple[list[PerBlock], list[Score]]:
    """Take micro-batches through every block, and return the blocks' results and the heads'.

    `advance` is called after each block.
    """
    for number, inputs in enumerate(batches):
        role.submit(route.owners[0], ForwardPass.feed, number, inputs)
    order = range(len(route.owners))
    tickets = {
        role.submit(rank, ForwardPass.run_block, index, route.next_block(order, index)): index
        for index, rank in enumerate(route.owners)
    }
    found = []
    for _, result in role.as_completed(tickets):
        found.append(result)
        advance()
    scores = role.gather([role.submit(rank, ForwardPass.score) for rank in route.heads])
    role.call_all(ForwardPass.finish)
    return found, scores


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


class SavedGradients(NamedTuple):
    """Those at a block's input. A sweep that has them needs no later block, and not the head."""

    block: int
    folder: Path
    files: SnapshotFiles


class _Visit(NamedTuple):
    block: int
    is_backward: bool
    kept: bool = True  # whether the block's input is, and then its output
    next_kept: bool = True


def run_sweep(
    role: Remote[SweepPass[Found]],
    sweep: Sweep,
    batches: list[Inputs],
    lowest: int = 0,
    saved: SavedGradients | None = None,
    pace: Pace | None = None,
) -> Iterator[tuple[int, Found | None] | Snapshot]:
    """Yield what is found in each block down to `lowest`, and with a `pace` some snapshots."""
    route = sweep.route
    owners = route.owners
    top = len(owners) if saved is None else saved.block
    spans = spans_of(range(lowest, top))
    kept = {span.start for span in spans} | {*spans[-1], top}
    first_pass = range(top if saved is None else top - 1)
    order = [_Visit(at, False, at in kept, at + 1 in kept) for at in first_pass]
    for span in reversed(spans):
        order += [_Visit(at, False) for at in span[:-1] if span is not spans[-1]]
        order += [_Visit(at, True) for at in reversed(span)]
    if pace is not None:
        role.call_all(SweepPass.enable_snapshots, pace)
    for number, inputs in enumerate(batches):
        role.submit(owners[0], SweepPass.feed, number, inputs, 0 in kept)
        if saved is not None:
            file = saved.files[number]
            role.submit(owners[top - 1], SweepPass.restore, top, number, saved.folder, file)
    tickets: dict[Ticket[Any], tuple[int, bool]] = {}  # the block, and whether it is a snapshot
    boundaries = {span.stop for span in spans[:-1]} if pace is not None else set()
    for at, visit in enumerate(order):
        for rank in route.heads if saved is None and at == len(first_pass) else ():
            role.submit(rank, SweepPass.backward_from_head)
        block = visit.block
        rank = owners[block]
        upcoming = route.next_block([each.block for each in order], at)
        if not visit.is_backward:
            role.submit(rank, SweepPass.forward, block, visit.kept, visit.next_kept, upcoming)
            continue
        if block + 1 in boundaries:
            tickets[role.submit(rank, SweepPass.save, block + 1)] = (block + 1, True)
        ticket = role.submit(rank, SweepPass.backward, block, block > lowest, upcoming)
        tickets[ticket] = (block, False)
    for (block, is_snapshot), result in role.as_completed(tickets):
        yield Snapshot(block, [result]) if is_snapshot else (block, result)
    role.call_all(SweepPass.finish)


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


def swept_rows(rows: int, tokens: int) -> int:
    """How many of so many rows and tokens the sweep takes."""
    return max(1, min(rows // _SWEPT_SHARE, _MOST_SWEPT_TOKENS * rows // tokens))


def swept_batches(plan: Plan, samples: Samples, batch_tokens: int) -> list[Inputs]:
    """Rows from all over the samples, which may be in the order of their sources."""
    rows = len(samples.inputs)
    count = swept_rows(rows, samples.tokens)
    picks = [at * rows // count for at in range(count)]
    masks = samples.masks and [samples.masks[at] for at in picks]
    some = replace(samples, inputs=[samples.inputs[at] for at in picks], masks=masks)
    return micro_batches(some, batch_tokens, plan.pads, placed=True)


def sweep_bits(
    pool: WorkerPool, plan: Plan, sweep: Sweep, batches: list[Inputs], progress: Progress
) -> dict[str, dict[str, Any]]:
    """For each layer: its `bits`, and the `kl` that rounding it alone would cost."""
    choice = BitChoice(plan)
    role = pool.assign(SensitivitySweep)(sweep, choice.layers)
    lowest = min(layer.block for layer in choice.layers)
    found: dict[int, Sensitivity] = {}
    with progress.blocks("measured", len(plan.blocks) - lowest) as advance:
        for result in run_sweep(role, sweep, batches, lowest):
            assert not isinstance(result, Snapshot)
            found |= result[1] or {}
            advance()
    tokens = sum(map(_counted_tokens, batches))
    kls = [found[at].kl / tokens for at in range(len(found))]
    return choice.choose({at: each.errors for at, each in found.items()}, kls)


def probe_bits(
    pool: WorkerPool, plan: Plan, spec: ModelSpec, samples: Samples, progress: Progress
) -> dict[str, dict[str, Any]]:
    """The same with no backward: the `kl` is measured with each layer rounded in turn."""
    choice = BitChoice(plan)
    role = pool.assign(SensitivityPass)(spec, choice.layers)
    route = Route.round_robin(len(plan.blocks), pool.size)
    with progress.blocks("measured", len(plan.blocks), at_once=pool.size) as advance:
        found, (kls,) = run_forward(role, route, [_few_tokens(samples)], advance)
    return choice.choose({at: errors for block in found for at, errors in block.items()}, kls)


def probed_tokens(plan: Plan) -> int:
    """As tokens through the whole model: each layer's copy goes on from its own block."""
    blocks = len(plan.blocks)
    forwards = 1 + sum(1 - layer.block / blocks for layer in BitChoice(plan).layers)
    return int(_ROWS * _LENGTH * forwards)


def _counted_tokens(batch: Inputs) -> int:
    mask = batch.get(COUNTED, batch.get("attention_mask"))
    return batch["input_ids"].numel() if mask is None else int(mask.sum())


def _few_tokens(samples: Samples) -> Inputs:
    """One micro-batch of the longest rows' starts. A row with an image cannot be cut."""
    rows = [inputs["input_ids"][0] for inputs in samples.inputs if set(inputs) == {"input_ids"}]
    if not rows:
        return samples.inputs[0]
    rows = sorted((row[:_LENGTH] for row in rows), key=len, reverse=True)
    rows = [row for row in rows if len(row) >= len(rows[0]) // 2][: _ROWS * _LENGTH // len(rows[0])]
    ids = torch.stack([row[: len(rows[-1])] for row in rows])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


class Comparison:
    def __init__(self, original: ModelInfo, samples: Samples) -> None:
        self._original = original
        self._samples = samples
        if samples.tokens == len(samples.inputs):
            raise InputError("evaluation needs a row of at least two tokens")
        if not original.model.can_generate():
            raise InputError(f"{original.folder} has no language-model head to evaluate")
        activation_schemes(original.checkpoint)

    def admit(self, source: ModelSource) -> ModelInfo:
        """Refuse a checkpoint that is not a version of the original."""
        original = self._original
        candidate = ModelInfo(source, original.trust_remote_code).check()
        activation_schemes(candidate.checkpoint)
        for what, of in (
            ("blocks", lambda model_info: len(model_info.traits.blocks)),
            ("tokens", lambda model_info: model_info.model.config.get_text_config().vocab_size),
        ):
            if of(candidate) != of(original):
                raise InputError(
                    f"{source.place} has {of(candidate)} {what} and {original.source.place} has "
                    f"{of(original)}, so they cannot be compared"
                )
        return candidate

    def run(
        self,
        pool: WorkerPool,
        candidate: ModelInfo,
        dtype: torch.dtype,
        batch_tokens: int | None,
        progress: Progress,
    ) -> dict[str, Any]:
        models = (self._original, candidate)
        pads = all(model_info.traits.ignores_padding for model_info in models)
        batches = micro_batches(
            self._samples, batch_tokens or default_batch_tokens(pool.device), pads
        )
        specs = [replace(model_info.spec(dtype), decoded=dtype) for model_info in models]
        role = pool.assign(EvaluationPass)(specs[0], specs[1], len(batches))
        count = len(candidate.traits.blocks)
        with progress.blocks("evaluated", count, at_once=pool.size) as advance:
            _, (scores,) = run_forward(role, Route.round_robin(count, pool.size), batches, advance)
        if not scores.tokens:
            raise InputError("the rows hold no text token to predict")
        if math.isnan(scores.kl + scores.nll + scores.original_nll):
            faulty = self._original if math.isnan(scores.original_nll) else candidate
            require_finite(pool, faulty, faulty.checkpoint.tensors)
            advice = "; try --dtype bfloat16 or float32" if dtype == torch.float16 else ""
            raise RunError(f"the logits of {faulty.folder} overflowed or are NaN{advice}")
        return {
            "kl": scores.kl / scores.tokens,
            "perplexity": math.exp(min(scores.nll / scores.tokens, _LARGEST_NLL)),
            "original_perplexity": math.exp(min(scores.original_nll / scores.tokens, _LARGEST_NLL)),
            "top_token_agreement": scores.agreed / scores.tokens,
            "rows": len(self._samples.inputs),
            "tokens": scores.tokens,
        }
