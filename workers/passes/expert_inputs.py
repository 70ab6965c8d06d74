"""An experts module's inputs and routing, which are kept in place of a Hessian for each expert."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from workers.compress.expert_sums import ExpertSums
from workers.compress.hessian import Hessian
from workers.compress.ranges import Needs
from workers.model.expert_bank import ExpertBank
from workers.model.experts import Routing
from workers.worker import Worker

SAMPLE_TOKENS = 1024  # of the block's, kept to run through thinly fed experts


@dataclass(frozen=True)
class Partners:
    """What the correction knows of each input row."""

    original_x: Tensor
    importance: Tensor | None = None
    drift: Tensor | None = None  # what an expert should add to its output, per unit of its weight

    def select(self, rows: Tensor) -> "Partners":
        importance, drift = (t if t is None else t[rows] for t in (self.importance, self.drift))
        return Partners(self.original_x[rows], importance, drift)


@dataclass(frozen=True)
class Tokens:
    """Some of the layer's input rows, with their routing."""

    x: Tensor
    routing: Routing
    partners: Partners | None = None


class ExpertInputs:
    """What one experts module was given, kept in the spill store, and the block's statistics."""

    def __init__(self, worker: Worker, bank: ExpertBank, needs: Needs | None = None) -> None:
        self.worker, self.bank, self.needs = worker, bank, needs
        self.ranges = needs.make_ranges(bank.spec.hidden, worker.device) if needs else None
        self.downs: list[ExpertSums] = []
        self.pooled = Hessian(bank.spec.hidden, worker.device)
        self.sample = torch.empty(0, bank.spec.hidden, device=worker.device)
        self._stride = 1
        self.keys: list[tuple[str, int]] = []

    @contextmanager
    def recording(self, mask: Tensor | None) -> Iterator[None]:
        spec, worker = self.bank.spec, self.worker
        # Where they are small, gathering these in the forward saves computing its first half again.
        if not self.downs and 4 * spec.count * spec.width**2 <= worker.budget.device // 12:
            shape = spec.shape("down_proj")
            self.downs = [
                ExpertSums(shape, worker.device, False, self.needs) for _ in range(spec.count)
            ]

        def see(expert: int, inner: Tensor, routing: Routing) -> None:
            real = slice(None) if mask is None else _is_real(routing, mask)
            with worker.timeline.phase("statistics"):
                self.downs[expert].add(inner[real], routing.weights[real].float(), None)

        def record(x: Tensor, routing: Routing) -> None:
            routing = without_padding(routing, mask)
            with self.worker.timeline.phase("statistics"):
                rows, local = routing.rows.unique(return_inverse=True)
                self.pool(x[rows])
                self.add(Tokens(x[rows], replace(routing, rows=local)))

        self.bank.on_call, self.bank.on_inner = record, see if self.downs else None
        try:
            yield
        finally:
            self.bank.on_call = self.bank.on_inner = None

    def pool(self, x: Tensor) -> None:
        """Count tokens for the block as a whole, keeping an even sample of them."""
        self.pooled.add(x)
        if self.ranges is not None:
            self.ranges.add(x)
        self.sample = torch.cat([self.sample.to(x.dtype), x[self._stride // 2 :: self._stride]])
        while len(self.sample) > 2 * SAMPLE_TOKENS:
            self.sample, self._stride = self.sample[::2], self._stride * 2

    def add(self, tokens: Tokens) -> None:
        self.keys.append((self.bank.spec.name, len(self.keys)))
        self.worker.spill.put(self.keys[-1], tokens)

    def __iter__(self) -> Iterator[Tokens]:
        return map(self.worker.spill.get, self.keys)

    def discard(self) -> None:
        for key in self.keys:
            self.worker.spill.discard(key)


def without_padding(routing: Routing, mask: Tensor | None) -> Routing:
    return routing if mask is None else routing.select(_is_real(routing, mask))


def _is_real(routing: Routing, mask: Tensor) -> Tensor:
    return mask.reshape(-1)[routing.rows % mask.numel()]
