"""Tuning one expert's two matrices on its own tokens."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from workers.compress.grid import Quantized
from workers.compress.inputs import Rounding
from workers.compress.products import TOKENS_AT_ONCE
from workers.compress.tuning import Trainable, tune
from workers.model.backward import differentiating
from workers.model.experts import ExpertMath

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


@dataclass(frozen=True)
class ExpertTuning:
    """Tokens are in the order of their rows, so those that are held out are of other rows."""

    math: ExpertMath
    expert: int
    examples: Examples
    roundings: list[Rounding | None]  # of each matrix's input

    def apply(self, matrices: list[Trainable], steps: int) -> tuple[list[Quantized], float]:
        tokens = len(self.examples.x)
        training = tokens - tokens // _PARTS
        count = max(1, min(_PARTS - 1, training // _LEAST_STEP_TOKENS))
        held_out = self.examples.part(slice(training, None))

        def gradients(step: int, weights: list[Tensor]) -> list[Tensor]:
            some = self.examples.part(slice(step % count, training, count))
            with differentiating():
                leaves = [each.to(some.x.dtype).detach().requires_grad_() for each in weights]
                return list(torch.autograd.grad(self._error(some, leaves), leaves))

        def loss(weights: list[Tensor]) -> float:
            return float(self._error(held_out, [each.to(held_out.x.dtype) for each in weights]))

        return tune(matrices, steps, gradients, loss)

    def _error(self, examples: Examples, matrices: list[Tensor]) -> Tensor:
        up, down = matrices
        for_up, for_down = self.roundings
        inner = self.math.inner(self.expert, for_up(examples.x) if for_up else examples.x, up)
        output = self.math.outer(self.expert, for_down(inner) if for_down else inner, down)
        return ((output.float() - examples.target) * examples.weights).square().sum()
