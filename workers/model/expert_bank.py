"""Experts as batches that load one at a time, so that memory does not follow their number."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from workers.model.expert_batch import ExpertBatch
from workers.model.expert_layout import ExpertLayout
from workers.model.experts import ExpertMath, Routing, routing_of
from workers.offload.dispatch import Dispatch


class ExpertBank:
    """Takes the place of an experts module's forward, for the experts that this worker owns."""

    def __init__(
        self,
        module: nn.Module,
        layout: ExpertLayout,
        dispatch: Dispatch,
        owned: range,
        batch_size: int,
        dtype: torch.dtype,
    ) -> None:
        self.module, self.layout, self.spec, self.owned = module, layout, layout.spec, owned
        self.math = ExpertMath(self.spec, module)
        self.on_call: Callable[[Tensor, Routing], None] | None = None
        self.on_inner: Callable[[int, Tensor, Routing], None] | None = None
        self._dispatch, self.dtype = dispatch, dtype
        self.is_resident = False
        self._batches = [
            ExpertBatch(layout, owned[start : start + batch_size], dtype)
            for start in range(0, len(owned), batch_size)
        ]
        for batch in self._batches:
            dispatch.attach(batch, f"{self.spec.name}[{batch.experts.start}]", source=batch)
        self.nbytes = sum(batch.nbytes for batch in self._batches)

    def prefetch(self) -> None:
        """Start on the first batch; the others follow as each is reached."""
        for batch in self._batches[:1]:
            self._dispatch.prefetch(batch)

    @contextmanager
    def resident(self) -> Iterator[None]:
        with ExitStack() as stack:
            for batch in self._batches:
                stack.enter_context(self._dispatch.holding(batch))
            self.is_resident = True
            stack.callback(setattr, self, "is_resident", False)
            yield

    def batches(self) -> Iterator[ExpertBatch]:
        """Each batch in turn, onloaded, while the next is on its way."""
        for index, batch in enumerate(self._batches):
            with self._dispatch.holding(batch):
                for following in self._batches[index + 1 : index + 2]:
                    self._dispatch.prefetch(following)
                yield batch

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.run(lambda stack: stack, args, kwargs)

    def run(self, change: Callable[[Tensor], Tensor], args: tuple[Any, ...], kwargs: Any) -> Tensor:
        """The forward, with each stack of matrices passed through `change`."""
        x, routing = routing_of(self.spec, args, kwargs)
        if self.on_call is not None:
            self.on_call(x, routing)
        total = torch.zeros_like(x)
        for batch in self.batches():
            up, down = change(batch.up), change(batch.down)
            self.math.add_outputs(total, x, routing, batch.experts, up, down, self.on_inner)
        return total.view((*args, *kwargs.values())[0].shape)
