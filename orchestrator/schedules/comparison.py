"""Two models run side by side, block by block, on the same rows."""

import math
from dataclasses import replace
from typing import Any

import torch

from orchestrator.base.progress import Progress
from orchestrator.cluster.pool import WorkerPool
from orchestrator.data.batches import default_batch_tokens, micro_batches
from orchestrator.data.samples import Samples
from orchestrator.planning.model_info import ModelInfo
from orchestrator.planning.source import ModelSource
from orchestrator.schedules.finite import require_finite
from orchestrator.schedules.ring import run_forward
from workers.errors import InputError, RunError
from workers.model.input_rounding import activation_schemes
from workers.passes.evaluation import EvaluationPass
from workers.passes.runner import Route

_LARGEST_NLL = 700  # whose exponential is still a float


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
