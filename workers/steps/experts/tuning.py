"""Tuning one expert's two matrices on its own tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from workers.compress.products import TOKENS_AT_ONCE
from workers.compress.tuning import tune
from workers.model.backward import differentiating
from workers.model.experts import ExpertMath
from workers.steps.solved import Solved

MOST_CHUNKS = 4  # of an expert's tokens are used
LEAST_TOKENS = 64
_PARTS = 8  # the last is held out, and a step takes one of the others
_LEAST_STEP_TOKENS = 256


def step_tokens(tokens: int) -> int:
    """About how many a step takes of an expert that has so many."""
    return max(min(tokens, MOST_CHUNKS * TOKENS_AT_ONCE) // _PARTS, min(tokens, _LEAST_STEP_TOKENS))


class Examples(NamedTuple):
    x: Tensor
    target: Tensor
    weights: Tensor  # [tokens, 1]: what each token's error is multiplied by

    def part(self, rows: slice) -> "Examples":
        return Examples(*(each[rows] for each in self))


def tune_expert(
    math: ExpertMath, expert: int, examples: Examples, pair: list[Solved], steps: int
) -> list[Solved]:
    """Train an expert's up and down matrices for so many `steps`.

    Tokens are in the order of their rows, so the last ones, which are held out, are of other rows.
    """
    tokens = len(examples.x)
    training = tokens - tokens // _PARTS
    count = max(1, min(_PARTS - 1, training // _LEAST_STEP_TOKENS))
    held_out = examples.part(slice(training, None))
    for_up, for_down = (each.rounding for each in pair)

    def error(some: Examples, up: Tensor, down: Tensor) -> Tensor:
        inner = math.inner(expert, for_up(some.x) if for_up else some.x, up)
        output = math.outer(expert, for_down(inner) if for_down else inner, down)
        return ((output.float() - some.target) * some.weights).square().sum()

    def gradients(step: int, weights: list[Tensor]) -> list[Tensor]:
        some = examples.part(slice(step % count, training, count))
        with differentiating():
            leaves = [each.to(some.x.dtype).detach().requires_grad_() for each in weights]
            return list(torch.autograd.grad(error(some, *leaves), leaves))

    def loss(weights: list[Tensor]) -> float:
        return float(error(held_out, *(each.to(held_out.x.dtype) for each in weights)))

    found, ratio = tune([each.trainable() for each in pair], steps, gradients, loss)
    return [each.tuned(quantized, ratio) for each, quantized in zip(pair, found, strict=True)]
