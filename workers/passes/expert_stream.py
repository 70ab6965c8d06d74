"""Running a module's experts on the tokens of all micro-batches at once, forward and backward.

Experts that do not fit the device would otherwise be loaded again for every micro-batch. Their
results wait in the activation store, from which the block's own passes are then answered.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workers.comm.group import Group
from workers.compress.products import linear
from workers.context import WorkerContext
from workers.model.backward import GradientMeter, Gradients, differentiating, spliced, tapped
from workers.model.expert_bank import ExpertBank, ExpertBatch
from workers.model.experts import Routing
from workers.model.replay import Activations, Stop
from workers.steps.experts.tokens import ExpertExchange, Tokens, without_padding
from workers.steps.finite import require_finite_weight

_OUTPUT = "output"
_GRADIENT = "gradient"


class ExpertStream:
    """Keeps a module of experts' tokens and outputs, by the number of the micro-batch.

    Padding is sent to no expert. Only a module's first call in a forward is answered.
    """

    def __init__(self, context: WorkerContext, alone: Group, bank: ExpertBank) -> None:
        self.bank = bank
        self._store = context.activations
        self._new_exchange = partial(ExpertExchange, context, alone, bank, has_outputs=False)
        self._exchange = self._new_exchange()
        self._collected: list[Hashable] = []  # the calls whose tokens are in the exchange
        self._stored: set[Hashable] = set()  # its keys in the store
        self._number: int | None = None
        self._is_first_call = False

    @contextmanager
    def streaming(self, forwards: Iterable[Callable[[], Any]]) -> Iterator[None]:
        """Load each expert once for all of `forwards`, however often they are repeated within this.

        Each forward first runs as far as the module, and leaves its tokens here. The experts then
        run on all tokens at once, and the module's later calls get the stored outputs. Resident
        experts need no such pass.
        """

        def collect_and_stop(x: Tensor, routing: Routing) -> None:
            self._collect(x, routing)
            raise Stop

        try:
            if not self.bank.is_resident:
                self.bank.answer = collect_and_stop
                for forward in forwards:
                    with suppress(Stop):
                        forward()
                self._run_collected()
            self.bank.answer = self._answer
            yield
        finally:
            self.bank.answer = None
            while self._stored:
                self._store.discard(self._stored.pop())

    def begin(self, number: int | None, activations: Activations) -> None:
        """Note that a forward of this micro-batch follows."""
        self._number = number
        self._activations = activations
        self._is_first_call = True

    def has_output(self, number: int) -> bool:
        return self._key(_OUTPUT, number) in self._store

    def forget(self, number: int) -> None:
        """Free what is kept for a micro-batch that has been through the block."""
        for kind in (_OUTPUT, _GRADIENT):
            self._store.discard(self._key(kind, number))

    def _collect(self, x: Tensor, routing: Routing) -> None:
        self._add(self._number, {"original": x}, self._without_padding(routing))

    def _run_collected(self) -> None:
        exchange, calls = self._take_collected()
        routed = (e for e in self.bank.owned if exchange.tokens.all_chunks("original", e))
        for batch in self._onloaded(routed) if calls else ():
            exchange.run("original", batch, batch.up, batch.down)
        for call, outputs in zip(calls, exchange.outputs(["original"]), strict=True):
            self._put(_OUTPUT, call, outputs["original"])

    def _answer(self, x: Tensor, routing: Routing) -> Tensor | None:
        """Return the module's output for a call, or None to have the bank compute it."""
        stored = self._first_output()
        return None if stored is None else _with_identities(stored, x, routing)

    def _first_output(self) -> Tensor | None:
        is_first, self._is_first_call = self._is_first_call, False
        return self._get(_OUTPUT, self._number) if is_first else None

    def _without_padding(self, routing: Routing) -> Routing:
        return without_padding(routing, self._activations.padding_mask)

    def _onloaded(self, routed: Iterator[int]) -> Iterator[ExpertBatch]:
        return self.bank.onloaded_for(routed)

    def _add(self, call: Hashable, columns: dict[str, Tensor], routing: Routing) -> None:
        self._exchange.send(Tokens(columns, {"original": routing}))
        self._collected.append(call)

    def _take_collected(self) -> tuple[ExpertExchange, list[Hashable]]:
        """Return what has been collected, ready to run. Collecting then begins anew."""
        exchange, self._exchange = self._exchange, self._new_exchange()
        calls, self._collected = self._collected, []
        exchange.tokens.sort()
        exchange.tokens.open_outputs()
        return exchange, calls

    def _put(self, kind: str, call: Hashable, value: object) -> None:
        self._stored.add(self._key(kind, call))
        self._store.put(self._key(kind, call), value)

    def _get(self, kind: str, call: Hashable) -> Any:
        key = self._key(kind, call)
        return self._store.get(key) if key in self._store else None

    def _key(self, kind: str, call: Hashable) -> Hashable:
        return self.bank.spec.name, kind, call


class ContentStream(ExpertStream):
    """Knows a call by its input and routing, as a user's code may call the block in any way.

    Padding runs too, since the user sees its outputs.
    """

    def _collect(self, x: Tensor, routing: Routing) -> None:
        call = _fingerprint(x)
        self._add(call, {"original": x}, routing)
        self._put("arguments", call, [each.clone() for each in self._arguments(x, routing)])

    def _answer(self, x: Tensor, routing: Routing) -> Tensor | None:
        if not self._stored or x.requires_grad or routing.weights.requires_grad:
            return None
        call = _fingerprint(x)
        asked = self._arguments(x, routing)
        known = self._get("arguments", call) or []
        if len(known) != len(asked) or not all(map(torch.equal, known, asked)):
            return None
        return _with_identities(self._get(_OUTPUT, call), x, routing)

    def _arguments(self, x: Tensor, routing: Routing) -> list[Tensor]:
        """Return all that the output depends on besides the stacks, as a user may change a bias."""
        bank = self.bank
        others = [each for each in map(bank.math.bias, bank.spec.leaves) if each is not None]
        others += [each for child in bank.module.children() for each in child.parameters()]
        return [x, routing.rows, routing.experts, routing.weights, *others]


class DifferentiableStream(ExpertStream):
    """Also takes gradients through the experts, which then load once more.

    It runs resident experts too, so that their padding is left out and a meter sees each product.
    """

    def __init__(self, context: WorkerContext, alone: Group, bank: ExpertBank) -> None:
        super().__init__(context, alone, bank)
        self._pairs: list[tuple[Tensor, Tensor]] = []  # each collected call's rows and experts
        self._checked: set[ExpertBatch] = set()
        self._graph_starts: list[tuple[Tensor, Routing, Tensor]] | None = None
        self._meter: GradientMeter[Any] | None = None

    def _answer(self, x: Tensor, routing: Routing) -> Tensor:
        routing = self._without_padding(routing)
        if (total := self._first_output()) is None:
            total = self._run(x, routing)
        elif self._graph_starts is not None:
            total = total.detach().requires_grad_()
            self._graph_starts.append((x, routing, total))
        elif torch.is_grad_enabled():
            backward = partial(self._stored_gradients, self._number, routing)
            total = spliced(total, backward, x, routing.weights)
        if self._meter is not None:
            see = self._meter.experts_output(self.bank.spec.name, total)
            total = tapped(total, see, self._anchor)
        return _with_identities(total, x, routing)

    @contextmanager
    def measured_by(self, meter: GradientMeter[Any], anchor: Tensor) -> Iterator[None]:
        """Within this, `meter` sees the gradients whenever that of `anchor` is asked for."""
        self._meter = meter
        self._anchor = anchor
        yield
        self._meter = None

    @contextmanager
    def graph_start(self) -> Iterator[list[tuple[Tensor, Routing, Tensor]]]:
        """Within this, a graph starts at the stored output. Yields its input, routing and value."""
        self._graph_starts = []
        yield self._graph_starts
        self._graph_starts = None

    def collect_gradient(self, x: Tensor, routing: Routing, g: Tensor) -> None:
        """Keep the last forward's tokens, with the gradient at their outputs."""
        self._add(self._number, {"original": x, _GRADIENT: g}, routing)
        self._pairs.append((routing.rows, routing.experts))

    def backward_collected(self, meter: GradientMeter[Any]) -> None:
        """Store the gradients of the collected inputs and routing weights."""
        exchange, calls = self._take_collected()
        pairs, self._pairs = self._pairs, []
        if not calls:
            return
        tokens = exchange.tokens
        experts = torch.cat([each for _, each in pairs])
        by_pair = [torch.zeros(0, device=experts.device)]  # the routing weights' gradients
        for batch in self._onloaded(e for e in self.bank.owned if tokens.chunks("original", e)):
            for expert in batch.experts:
                for chunk in tokens.chunks("original", expert):
                    x, y = self._graph(batch, expert, tokens.read("original", chunk), meter)
                    for_x, for_w = _backward(x, y, tokens.read(_GRADIENT, chunk), chunk.weights)
                    whole = replace(chunk, weights=torch.ones_like(chunk.weights))
                    tokens.add_outputs("original", whole, for_x)
                    by_pair.append(for_w)
        # Each expert has its tokens in the order in which they were collected.
        as_collected = torch.cat(by_pair)[experts.argsort(stable=True).argsort()]
        parts = as_collected.split([len(rows) for rows, _ in pairs])
        for at, outputs in enumerate(exchange.outputs(["original"])):
            for_x = outputs["original"]
            for_weights = parts[at].new_zeros(len(for_x), self.bank.spec.count)
            for_weights[pairs[at]] = parts[at]
            self._put(_GRADIENT, calls[at], (for_x, for_weights))

    def _stored_gradients(self, number: int | None, routing: Routing, _: Tensor) -> Gradients:
        for_x, for_weights = self._get(_GRADIENT, number)
        return for_x, for_weights[routing.rows, routing.experts].to(routing.weights.dtype)

    def _run(self, x: Tensor, routing: Routing) -> Tensor:
        """Run the experts on one call's tokens.

        Each expert has its own graph: in a shared one, each would write all of x's gradient.
        """
        total = torch.zeros_like(x)
        batches = self._onloaded(expert for expert, _ in routing.spans(self.bank.owned))
        if not torch.is_grad_enabled():
            for batch in batches:
                self.bank.math.add_outputs(total, x, routing, batch.experts, batch.up, batch.down)
            return total
        weights = routing.weights.detach()[:, None]
        graphs = []
        for batch in batches:
            for expert, span in routing.spans(batch.experts):
                rows = routing.rows[span]
                own, y = self._graph(batch, expert, x.detach()[rows], self._meter)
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
        self, batch: ExpertBatch, expert: int, x: Tensor, meter: GradientMeter[Any] | None
    ) -> tuple[Tensor, Tensor]:
        """Return an expert's input, where a graph starts, and its output."""
        spec = self.bank.spec
        start = x.detach().requires_grad_()

        def product(leaf: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            y = linear(x, weight, bias)
            see = meter.expert_product(spec.name, expert, leaf, x, weight) if meter else None
            return tapped(y, see, start)

        at = expert - batch.experts.start
        math = self.bank.math
        with differentiating():
            inner = math.inner(expert, start, batch.up[at], partial(product, spec.up))
            return start, math.outer(expert, inner, batch.down[at], partial(product, "down_proj"))

    def _onloaded(self, routed: Iterator[int]) -> Iterator[ExpertBatch]:
        """Also refuse NaN in each batch, before it spreads to every block's result."""
        spec = self.bank.spec
        for batch in super()._onloaded(routed):
            if batch not in self._checked:
                self._checked.add(batch)
                for leaf, weights in zip(spec.leaves, (batch.up, batch.down), strict=True):
                    require_finite_weight(weights, f"{spec.name}.{leaf}")
            yield batch


def _with_identities(output: Tensor, x: Tensor, routing: Routing) -> Tensor:
    """Add what identity experts give. The result is a copy, which the model may change in place."""
    return output.clone() if routing.passed is None else output + routing.passed_on(x)


def _fingerprint(x: Tensor) -> Hashable:
    """Return a value that is the same for equal inputs, and seldom for others."""
    return len(x), float(x.sum(dtype=torch.float32)).hex()


def _backward(x: Tensor, y: Tensor, g: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of an expert's input and routing weights, from that of `y * weights`."""
    for_weights = (g * y.detach()).sum(1, dtype=torch.float32)
    (for_x,) = torch.autograd.grad(y, x, (g * weights).to(y.dtype))
    return for_x, for_weights
