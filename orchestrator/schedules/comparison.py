"""Two models run side by side, block by block, on the same rows."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from orchestrator.cluster.crew import Crew
from orchestrator.data.batches import default_batch_tokens, micro_batches
from orchestrator.data.samples import Samples
from orchestrator.progress import Progress
from orchestrator.survey import Survey
from workers.errors import InputError
from workers.model.activations import input_schemes
from workers.passes.evaluation import EvaluationPass, Scores

_LARGEST_NLL = 700  # whose exponential is still a float


class Comparison:
    def __init__(self, original: Survey, samples: Samples) -> None:
        self._original, self._samples = original, samples
        if samples.tokens == len(samples.inputs):
            raise InputError("evaluation needs a row of at least two tokens")
        if not original.model.can_generate():
            raise InputError(f"{original.folder} has no language-model head to evaluate")
        input_schemes(original.checkpoint)

    def admit(self, folder: Path) -> Survey:
        """Refuse a checkpoint that is not a version of the original."""
        original = self._original
        candidate = Survey(folder, original.trust_remote_code).check()
        input_schemes(candidate.checkpoint)
        for what, of in (
            ("blocks", lambda survey: len(survey.behaviour.blocks)),
            ("tokens", lambda survey: survey.model.config.get_text_config().vocab_size),
        ):
            if of(candidate) != of(original):
                raise InputError(
                    f"{folder} has {of(candidate)} {what} and {original.folder} has "
                    f"{of(original)}, so they cannot be compared"
                )
        return candidate

    def run(
        self,
        crew: Crew,
        candidate: Survey,
        dtype: torch.dtype,
        batch_tokens: int | None,
        progress: Progress,
    ) -> dict[str, Any]:
        surveys = (self._original, candidate)
        pads = all(survey.behaviour.ignores_padding for survey in surveys)
        batches = micro_batches(
            self._samples, batch_tokens or default_batch_tokens(crew.device), pads
        )
        specs = [replace(survey.spec(dtype), decoded=dtype) for survey in surveys]
        crew.everyone("assign", EvaluationPass, *specs, len(batches))
        for number, inputs in enumerate(batches):
            crew.submit(0, "act", "feed", number, inputs)
        count = len(candidate.behaviour.blocks)
        tickets = {}
        for index in range(count):
            upcoming = index + crew.size if index + crew.size < count else None
            tickets[crew.submit(index % crew.size, "act", "visit", index, upcoming)] = index
        with progress.blocks("evaluated", count, at_once=crew.size) as advance:
            for _ in crew.as_completed(tickets):
                advance()
        scores: Scores = crew.call(count % crew.size, "act", "score")
        crew.everyone("act", "finish")
        if not scores.tokens:
            raise InputError("the rows hold no text token to predict")
        return {
            "kl": scores.kl / scores.tokens,
            "perplexity": math.exp(min(scores.nll / scores.tokens, _LARGEST_NLL)),
            "original_perplexity": math.exp(min(scores.original_nll / scores.tokens, _LARGEST_NLL)),
            "top_token_agreement": scores.agreed / scores.tokens,
            "rows": len(self._samples.inputs),
            "tokens": scores.tokens,
        }
