"""Experts as batches that load one at a time, so that memory does not follow their number."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from workers.model.expert_layout import ExpertLayout
from workers.model.experts import ExpertMath, Routing, routing_of
from workers.offload.dispatch import Dispatch


class ExpertBatch(nn.Module):
    """A run of experts, each matrix as [out, in]. It is its own source in the weights map."""

    def __init__(self, layout: ExpertLayout, experts: range, dtype: torch.dtype) -> None:
        super().__init__()
        self.experts, self._layout = experts, layout
        shapes = [(len(experts), *layout.spec.shape(leaf)) for leaf in layout.spec.leaves]
        self.up, self.down = (
            nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), False) for shape in shapes
        )
        self.nbytes = self.up.nbytes + self.down.nbytes

    def exact(self, leaf: str) -> Tensor:
        """The onloaded matrices, read again if the compute type has rounded the source's."""
        stack = self.down if leaf == "down_proj" else self.up
        if stack.dtype in (torch.float32, self._layout.dtype):
            return stack
        source = torch.empty(stack.shape, dtype=self._layout.dtype)
        self._layout.read_into(leaf, self.experts, source)
        return source.to(stack.device)

    def fill(self, tensors: dict[str, Tensor]) -> None:
        for key, out in tensors.items():
            leaf = "down_proj" if key.endswith(".down") else self._layout.spec.up
            self._layout.read_into(leaf, self.experts, out)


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
