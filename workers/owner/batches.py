"""The micro-batches at a block, as a user's function and the owner's own passes see them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from workers.model.replay import Activations, BlockCall


class Batch(BlockCall):
    """It unpacks as `args, kwargs` for the block."""

    def __init__(self, call: BlockCall, activations: Activations, gradient: Tensor | None) -> None:
        super().__init__(call.args, call.kwargs)
        ids = activations.inputs["input_ids"]
        real = activations.padding_mask
        # `[rows, tokens]`, false at padding.
        self.mask = torch.ones_like(ids, dtype=torch.bool) if real is None else real
        # The loss's, at the block's output, in float32. None unless it was asked for.
        self.gradient = gradient


class Batches(Sequence[Batch]):
    """They are made one at a time, from activations that may lie on disk."""

    def __init__(self, count: int, make: Callable[[int], Batch]) -> None:
        self._numbers = range(count)
        self._make = make

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, at: Any) -> Any:
        chosen = self._numbers[at]
        return list(map(self._make, chosen)) if isinstance(chosen, range) else self._make(chosen)

    def __iter__(self) -> Iterator[Batch]:
        return map(self._make, self._numbers)
