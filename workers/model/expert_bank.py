"""Running experts in batches that load one at a time, so that memory does not grow with them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from workers.model.expert_batch import ExpertBatch
from workers.model.expert_layout import ExpertLayout
from workers.model.experts import ExpertMath, Routing, routing_of
from workers.model.lookahead import Lookahead
from workers.model.replay import Stop


class Stream(Protocol):
    """Where `ExpertBank.streaming` keeps the tokens, and then the experts' outputs."""

    def collect(self, x: Tensor, routing: Routing) -> None:
        """Keep one call's input rows and their routing."""

    def run_collected(self) -> None:
        """Run each expert on all of its collected tokens."""

    def answer(self, x: Tensor, routing: Routing) -> Tensor | None:
        """Return the module's output for a call, or None to have the bank compute it."""

    def clear(self) -> None:
        """Free all that is kept."""


class ExpertBank:
    """Takes the place of an experts module's forward, for the experts that this worker owns."""

    def __init__(
        self,
        module: nn.Module,
        layout: ExpertLayout,
        lookahead: Lookahead,
        owned: range,
        batch_size: int,
        dtype: torch.dtype,
    ) -> None:
        self.module = module
        self.layout = layout
        self.spec = layout.spec
        self.owned = owned
        self.dtype = dtype
        self.math = ExpertMath(self.spec, module)
        self.on_call: Callable[[Tensor, Routing], None] | None = None
        self.on_inner: Callable[[int, Tensor, Routing], None] | None = None
        self.batches = [
            ExpertBatch(layout, owned[start : start + batch_size], dtype)
            for start in range(0, len(owned), batch_size)
        ]
        self.nbytes = sum(batch.nbytes for batch in self.batches)
        self._answer: Callable[[Tensor, Routing], Tensor | None] | None = None
        self._lookahead = lookahead
        self._resident: dict[ExpertBatch, ExitStack] = {}

    @property
    def is_resident(self) -> bool:
        return len(self._resident) == len(self.batches)

    @contextmanager
    def resident(self) -> Iterator[None]:
        """Keep all batches onloaded."""
        self._lookahead.expect(self.batches, first=True)
        with ExitStack() as stack:
            stack.callback(self._resident.clear)
            for batch in self.batches:
                self._resident[batch] = stack.enter_context(ExitStack())
                self._resident[batch].enter_context(self._lookahead.holding(batch))
            yield

    @contextmanager
    def streaming(self, stream: Stream, forwards: Iterable[Callable[[], Any]]) -> Iterator[None]:
        """Load each expert once for all of `forwards`, however often they are repeated within this.

        Each forward first runs as far as this module, which gives its tokens to `stream`. The
        experts then run on all tokens at once, and `stream` answers the module's later calls.
        Resident experts need no such pass.
        """

        def collect(x: Tensor, routing: Routing) -> None:
            stream.collect(x, routing)
            raise Stop

        try:
            if not self.is_resident:
                self._answer = collect
                for forward in forwards:
                    with suppress(Stop):
                        forward()
                stream.run_collected()
            self._answer = stream.answer
            yield
        finally:
            self._answer = None
            stream.clear()

    def onloaded_for(self, routed: Iterable[int]) -> Iterator[ExpertBatch]:
        """Yield at least the batches of these experts. All load, as all may be prefetched."""
        return self.onloaded()

    def onloaded(self, last: bool = False) -> Iterator[ExpertBatch]:
        """Each batch in turn, while the next are on their way.

        On the `last` pass, each resident batch is offloaded as soon as it has been used.
        """
        if not self._resident:
            self._lookahead.expect(self.batches, first=True)
        for batch in self.batches:
            if batch not in self._resident:
                with self._lookahead.holding(batch):
                    yield batch
                continue
            yield batch
            if last:
                self._resident.pop(batch).close()

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.run(lambda stack: stack, args, kwargs)

    def run(self, change: Callable[[Tensor], Tensor], args: tuple[Any, ...], kwargs: Any) -> Tensor:
        """The forward, with each stack of matrices passed through `change`."""
        x, routing = routing_of(self.spec, args, kwargs)
        if self.on_call is not None:
            self.on_call(x, routing)
        total = None if self._answer is None else self._answer(x, routing)
        if total is None:
            total = routing.passed_on(x)
            for batch in self.onloaded_for(expert for expert, _ in routing.spans(self.owned)):
                up = change(batch.up)
                down = change(batch.down)
                self.math.add_outputs(total, x, routing, batch.experts, up, down, self.on_inner)
        return total.view((*args, *kwargs.values())[0].shape)
