"""A module of experts in a sweep.

Experts that fit the device run on each micro-batch as it comes. Others run on all tokens at once,
forward and then backward, so that each loads once for either, and the block's passes take the
results from the store.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workers.comm.group import Group
from workers.compress.cpu_products import linear
from workers.context import WorkerContext
from workers.model.backward import Gradients, differentiating, spliced, tapped
from workers.model.expert_bank import ExpertBank
from workers.model.expert_batch import ExpertBatch
from workers.model.experts import Routing
from workers.passes.sweep.meter import Meter
from workers.steps.experts.exchange import ExpertExchange
from workers.steps.experts.tokens import Tokens
from workers.steps.finite import require_finite_weight

_GRADIENT = "gradient"


class SweptExperts:
    def __init__(self, context: WorkerContext, alone: Group, bank: ExpertBank) -> None:
        self.bank = bank
        self._store = context.activations
        self._new_exchange = partial(ExpertExchange, context, alone, bank, has_outputs=False)
        self._exchange = self._new_exchange()
        self._sent: dict[int, tuple[Tensor, Tensor]] = {}  # rows and experts, by micro-batch
        self._checked: set[ExpertBatch] = set()

    def collect(self, number: int, x: Tensor, routing: Routing, g: Tensor | None = None) -> None:
        """Keep a micro-batch's tokens for `run_all`, or with their gradients for `backward_all`."""
        columns = {"original": x} if g is None else {"original": x, _GRADIENT: g}
        self._exchange.send(Tokens(columns, {"original": routing}))
        self._sent[number] = (routing.rows, routing.experts)

    def run_all(self) -> None:
        exchange, sent = self._start()
        for batch in self._onloaded() if sent else ():
            exchange.run("original", batch, batch.up, batch.down)
        for number, outputs in zip(sent, exchange.outputs(["original"]), strict=True):
            self._store.put(self._key("output", number), outputs["original"])

    def backward_all(self, meter: Meter[Any]) -> None:
        exchange, sent = self._start()
        if not sent:
            return
        tokens = exchange.tokens
        experts = torch.cat([each for _, each in sent.values()])
        by_pair = [torch.zeros(0, device=experts.device)]  # the routing weights' gradients
        for batch in self._onloaded():
            for expert in batch.experts:
                for chunk in tokens.chunks("original", expert):
                    x, y = self._graph(batch, expert, tokens.read("original", chunk), meter)
                    for_x, for_weight = _backward(
                        x, y, tokens.read(_GRADIENT, chunk), chunk.weights
                    )
                    whole = replace(chunk, weights=torch.ones_like(chunk.weights))
                    tokens.add_outputs("original", whole, for_x)
                    by_pair.append(for_weight)
        # Each expert has its tokens in the order in which they were sent.
        as_sent = torch.cat(by_pair)[experts.argsort(stable=True).argsort()]
        parts = as_sent.split([len(rows) for rows, _ in sent.values()])
        for number, part, outputs in zip(sent, parts, exchange.outputs(["original"]), strict=True):
            for_x = outputs["original"]
            for_weights = part.new_zeros(len(for_x), self.bank.spec.count)
            for_weights[sent[number]] = part
            self._store.put(self._key(_GRADIENT, number), (for_x, for_weights))

    def stored_output(self, number: int) -> Tensor | None:
        key = self._key("output", number)
        return self._store.get(key) if key in self._store else None

    def stored_gradients(self, number: int, routing: Routing, _: Tensor) -> Gradients:
        for_x, for_weights = self._store.get(self._key(_GRADIENT, number))
        return for_x, for_weights[routing.rows, routing.experts].to(routing.weights.dtype)

    def forget(self, number: int) -> None:
        for kind in ("output", _GRADIENT):
            self._store.discard(self._key(kind, number))

    def run(self, x: Tensor, routing: Routing, meter: Meter[Any] | None) -> Tensor:
        """Each expert has its own graph: in a shared one, each would write all of x's gradient."""
        total = torch.zeros_like(x)
        if not torch.is_grad_enabled():
            for batch in self._onloaded():
                self.bank.math.add_outputs(total, x, routing, batch.experts, batch.up, batch.down)
            return total
        weights = routing.weights.detach()[:, None]
        graphs = []
        for batch in self._onloaded():
            for expert, span in routing.spans(batch.experts):
                rows = routing.rows[span]
                own, y = self._graph(batch, expert, x.detach()[rows], meter)
                total.index_add_(0, rows, (y.detach() * weights[span]).to(x.dtype))
                graphs.append((span, own, y))

        def backward(g: Tensor) -> Gradients:
            for_x = torch.zeros_like(g)
            for_weights = torch.zeros_like(weights[:, 0])
            while graphs:
                span, own, y = graphs.pop()
                rows = routing.rows[span]
                for_own, for_weights[span] = _backward(own, y, g[rows], weights[span])
                for_x.index_add_(0, rows, for_own)
            return for_x, for_weights

        return spliced(total, backward, x, routing.weights)

    def _graph(
        self, batch: ExpertBatch, expert: int, x: Tensor, meter: Meter[Any] | None
    ) -> tuple[Tensor, Tensor]:
        """An expert's input, where a graph starts, and its output."""
        spec = self.bank.spec
        start = x.detach().requires_grad_()

        def product(leaf: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            y = linear(x, weight, bias)
            see = meter.expert_product(spec.name, expert, leaf, x, weight) if meter else None
            return y if see is None else tapped(y, see, start)

        at = expert - batch.experts.start
        math = self.bank.math
        with differentiating():
            inner = math.inner(expert, start, batch.up[at], partial(product, spec.up))
            return start, math.outer(expert, inner, batch.down[at], partial(product, "down_proj"))

    def _onloaded(self) -> Iterator[ExpertBatch]:
        spec = self.bank.spec
        for batch in self.bank.onloaded():
            if batch not in self._checked:
                self._checked.add(batch)
                for leaf, weights in zip(spec.leaves, (batch.up, batch.down), strict=True):
                    require_finite_weight(weights, f"{spec.name}.{leaf}")
            yield batch

    def _start(self) -> tuple[ExpertExchange, dict[int, tuple[Tensor, Tensor]]]:
        """What has been collected, ready to run. Collecting then begins anew."""
        collected = (self._exchange, self._sent)
        self._exchange.tokens.sort()
        self._exchange.tokens.open_outputs()
        self._exchange = self._new_exchange()
        self._sent = {}
        return collected

    def _key(self, kind: str, number: int) -> tuple[str, str, int]:
        return self.bank.spec.name, kind, number


def _backward(x: Tensor, y: Tensor, g: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of an expert's input and routing weights, given that of `y * weights`."""
    for_weights = (g * y.detach()).sum(1, dtype=torch.float32)
    (for_x,) = torch.autograd.grad(y, x, (g * weights).to(y.dtype))
    return for_x, for_weights
