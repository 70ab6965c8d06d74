"""The forward of experts that do not fit the device together. Only those routed to are loaded."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from workers.comm.group import Group
from workers.context import WorkerContext
from workers.model.expert_bank import ExpertBank
from workers.model.expert_batch import ExpertBatch
from workers.model.experts import Routing, forward_by_expert, routing_of
from workers.model.lookahead import Lookahead
from workers.model.replay import Stop, cloned, first_tensor
from workers.owner.stacks import ExpertStacks
from workers.steps.experts.exchange import ExpertExchange
from workers.steps.experts.tokens import Tokens

Answer = Callable[[Tensor, Routing], Tensor | None]


class StreamedExperts(ExpertBank):
    """It becomes the module's forward for good, so that it works in a block made plain too.

    Each expert is a unit of its own, as a step of generating needs only a few.
    """

    def __init__(
        self, module: nn.Module, stacks: ExpertStacks, lookahead: Lookahead, dtype: torch.dtype
    ) -> None:
        super().__init__(module, stacks, lookahead, range(stacks.spec.count), 1, dtype)
        self.stacks = stacks
        self.is_whole = False  # whether the module has its stacks as parameters for now
        self._answer: Answer | None = None
        for leaf in self.spec.leaves:
            del module._parameters[leaf]
        vars(module)["forward"] = partial(self._forward_of, module)

    def __deepcopy__(self, _: object) -> Self:
        """A copy of the module has stacks of its own, and needs only the spec from here."""
        return self

    @contextmanager
    def run_ahead(
        self, context: WorkerContext, alone: Group, forwards: Iterable[Callable[[], Any]]
    ) -> Iterator[None]:
        """Run the experts on the tokens of all these forwards at once, so that each loads once.

        Inside, a call with just such an input and routing is answered from the activation store.
        """
        store = context.activations
        exchange = ExpertExchange(context, alone, self)
        keys = []

        def collect(x: Tensor, routing: Routing) -> None:
            exchange.send(Tokens({"original": x}, {"original": routing}))
            keys.append(self._key(x))
            store.put(keys[-1], cloned(self._question(x, routing)))
            raise Stop

        def recall(x: Tensor, routing: Routing) -> Tensor | None:
            key = self._key(x)
            asked = self._question(x, routing)
            known = store.get(key) if key in store else []
            if len(known) != len(asked) or not all(map(torch.equal, known, asked)):
                return None
            return store.get((key, "output")).clone()

        try:
            self._answer = collect
            for forward in forwards:
                with suppress(Stop):
                    forward()
            tokens = exchange.tokens
            tokens.sort()
            tokens.open_outputs()
            for batch in self._loading(e for e in self.owned if tokens.all_chunks("original", e)):
                exchange.run("original", batch, batch.up, batch.down)
            for key, outputs in zip(keys, exchange.outputs(["original"]), strict=True):
                store.put((key, "output"), outputs["original"])
            self._answer = recall
            yield
        finally:
            self._answer = None
            for key in keys:
                store.discard(key)
                store.discard((key, "output"))

    def _forward_of(self, module: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        hidden = first_tensor((args, kwargs))
        if not self.is_whole and module is self.module:
            return self._streamed(*routing_of(self.spec, args, kwargs)).view(hidden.shape)
        if module.down_proj.device != hidden.device or hasattr(module, "activation_roundings"):
            return forward_by_expert(self.spec, module, *args, **kwargs)
        return type(module).forward(module, *args, **kwargs)

    def _streamed(self, x: Tensor, routing: Routing) -> Tensor:
        has_graph = x.requires_grad or routing.weights.requires_grad
        if self._answer and not has_graph and (known := self._answer(x, routing)) is not None:
            return known
        total = routing.passed_on(x)
        for batch in self._loading(expert for expert, _ in routing.spans(self.owned)):
            self.math.add_outputs(total, x, routing, batch.experts, batch.up, batch.down)
        return total

    def _loading(self, experts: Iterable[int]) -> Iterator[ExpertBatch]:
        """Each in turn, while the next are on their way."""
        batches = [self.batches[expert] for expert in experts]
        self._lookahead.expect(batches, first=True)
        for batch in batches:
            with self._lookahead.holding(batch):
                yield batch

    def _question(self, x: Tensor, routing: Routing) -> list[Tensor]:
        """All that the output depends on besides the stacks. A user may change biases meanwhile."""
        passed = [] if routing.passed is None else [routing.passed]
        biases = [self.math.bias(leaf) for leaf in self.spec.leaves]
        others = [each for each in biases if each is not None]
        others += [each for child in self.module.children() for each in child.parameters()]
        return [x, routing.rows, routing.experts, routing.weights, *passed, *others]

    def _key(self, x: Tensor) -> tuple[str, int, str]:
        """The same for equal inputs, and seldom for others."""
        return self.spec.name, len(x), float(x.sum(dtype=torch.float32)).hex()
