"""Prefetching modules in the order in which they will be needed."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice

from torch import nn

from workers.offload.dispatch import Dispatch
from workers.runtime.timeline import Timeline


class Lookahead:
    """As many as the budget has room for are on their way, up to `depth`."""

    def __init__(self, dispatch: Dispatch, timeline: Timeline, depth: int | None = None) -> None:
        self._dispatch = dispatch
        self._timeline = timeline
        self._depth = depth
        self._queue: dict[nn.Module, None] = {}

    def expect(self, modules: Iterable[nn.Module], first: bool = False) -> None:
        added = dict.fromkeys(modules)
        self._queue = added | self._queue if first else self._queue | added
        self._fill()

    @contextmanager
    def holding(self, module: nn.Module) -> Iterator[None]:
        """Have a module on the device. The room that it leaves goes to the next ones."""
        self._queue.pop(module, None)
        with ExitStack() as stack:
            with self._timeline.phase("load"):
                stack.enter_context(self._dispatch.holding(module))
            self._fill()
            yield
        self._fill()

    def _fill(self) -> None:
        for module in islice(self._queue, self._depth):
            if not self._dispatch.prefetch(module):
                break
