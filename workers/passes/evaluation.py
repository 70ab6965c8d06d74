"""Evaluation on one worker: two models run block by block, and their logits meet at the head."""

from dataclasses import astuple, dataclass
from functools import partial

import torch
from torch import Tensor

from workers.comm.group import Group
from workers.context import WorkerContext
from workers.model.local import ModelSpec
from workers.model.replay import Activations
from workers.passes.runner import ForwardPass, Route


@dataclass(frozen=True)
class Scores:
    """The negative log-likelihoods, KL divergence and top-1 agreement, summed over tokens."""

    tokens: int = 0
    original_nll: float = 0.0
    nll: float = 0.0
    kl: float = 0.0
    agreed: int = 0

    def __add__(self, other: "Scores") -> "Scores":
        return Scores(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


class EvaluationPass(ForwardPass[None, Scores]):
    """Compares two models on `batches` micro-batches. Each runs as a server would run it."""

    def __init__(
        self,
        context: WorkerContext,
        group: Group,
        original: ModelSpec,
        candidate: ModelSpec,
        batches: int,
    ) -> None:
        context.keep_on_device(context.budget.device_activations)
        load = partial(context.load, share=2, as_served=True, right_padded=True)
        route = Route.round_robin(len(original.traits.blocks), group.size)
        super().__init__(context, group, route, original=load(original), candidate=load(candidate))
        self._numbers = range(batches)
        self._logits_at_once = context.budget.logits_at_once(context.device)

    def run_block(self, index: int, upcoming: int | None) -> None:
        with self._phase("evaluate"):
            for tag, model in self._models.items():
                with (
                    model.onloaded(index, upcoming),
                    self._runner.block(model, index, tag, self._numbers) as block,
                ):
                    block.forward()

    def score(self) -> Scores:
        original, candidate = self._models.values()
        arrivals = (self._runner.at_head(tag, self._numbers) for tag in self._models)
        total = Scores()
        with self._phase("evaluate"), original.head() as first, candidate.head() as second:
            for (_, a), (_, b) in zip(*arrivals, strict=True):
                ids = a.inputs["input_ids"]
                predicting = torch.arange(ids.shape[1] - 1, device=ids.device)
                for positions in first.chunks(len(ids), predicting, self._logits_at_once):
                    wanted, targets = self._targets(a, positions)
                    p = first.logits(a, positions)[wanted]
                    q = second.logits(b, positions)[wanted]
                    total += _compare(p, q, targets)
                    del p, q
        return total

    def _targets(self, activations: Activations, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return which of these positions predict a text token that counts, and those tokens."""
        targets = activations.inputs["input_ids"][:, positions + 1]
        mask = activations.masks.counted
        wanted = torch.ones_like(targets, dtype=torch.bool)
        if mask is not None:
            wanted &= mask[:, positions + 1]
        image = getattr(self._models["original"].module.config, "image_token_id", None)
        if image is not None:
            wanted &= targets != image
        return wanted, targets[wanted]


def _compare(original: Tensor, candidate: Tensor, targets: Tensor) -> Scores:
    agreed = int((original.argmax(-1) == candidate.argmax(-1)).sum())
    p, q = (logits.float().log_softmax(-1) for logits in (original, candidate))
    original_nll, nll = (-float(each.gather(1, targets[:, None]).double().sum()) for each in (p, q))
    gap = q.neg_().add_(p)
    chance = p.exp_()
    kl = float(gap.masked_fill_(chance == 0, 0).mul_(chance).sum(1).double().sum())
    return Scores(len(targets), original_nll, nll, kl, agreed)
