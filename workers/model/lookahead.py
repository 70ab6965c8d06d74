"""Prefetching modules in the order in which they will be needed."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import islice

from torch import nn

from workers.offload.dispatch import Dispatch
from workers.runtime.timeline import Timeline


@dataclass(eq=False)
class Lookahead:
    """A queue of modules. As many as the budget has room for are prefetched, up to `depth`."""

    dispatch: Dispatch
    timeline: Timeline
    depth: int | None = None
    _queue: dict[nn.Module, None] = field(default_factory=dict, init=False)

    def expect(self, modules: Iterable[nn.Module], first: bool = False) -> None:
        added = dict.fromkeys(modules)
        self._queue = added | self._queue if first else self._queue | added
        self._fill()

    def forget(self, module: nn.Module) -> None:
        """It is being loaded in some other way, and must not be prefetched again afterwards."""
        self._queue.pop(module, None)

    def clear(self) -> None:
        """Forget what was expected, and free what has been prefetched."""
        self._queue.clear()
        self.dispatch.prefetcher.drop()

    @contextmanager
    def holding(self, module: nn.Module) -> Iterator[None]:
        """Have a module on the device. The room that it leaves goes to the next ones."""
        self._queue.pop(module, None)
        with ExitStack() as stack:
            with self.timeline.phase("load"):
                stack.enter_context(self.dispatch.holding(module))
            self._fill()
            yield
        self._fill()

    def _fill(self) -> None:
        for module in islice(self._queue, self.depth):
            if not self.dispatch.prefetch(module):
                break
