"""What the owners of neighbouring blocks hand each other, and how one's failure stops the rest."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal, NamedTuple

from workers.comm.group import Group
from workers.comm.mailbox import Mailbox
from workers.context import WorkerContext
from workers.errors import WorkerLost

_POLL_S = 0.05  # how soon a wait learns of a failure; what it waits for wakes it at once


class Aborted(Exception):
    """Another owner has failed, so what this one waits for will not come."""


class Key(NamedTuple):
    """Of a value on the owner of `block`. The head counts as the block after the last."""

    tag: str  # of one of the user's calls, so that none meets what an earlier one left
    block: int
    number: int  # of the micro-batch, or of the step in generating
    kind: Literal["input", "backward", "gradient"] = "input"


class Relay:
    """Block `i` belongs to worker `i % size`. Activations go one way round, gradients the other."""

    def __init__(self, context: WorkerContext, group: Group) -> None:
        self._store = context.activations
        self._size = group.size
        self._neighbours = {(group.rank + step) % group.size for step in (-1, 1)} - {group.rank}
        self._mailbox = Mailbox(context, group, self._neighbours, self._neighbours)

    def post(self, key: Key, value: object, replacing: Key | None = None) -> None:
        """The value's tensors must not change afterwards."""
        self._mailbox.post(key.block % self._size, key, value, replacing)

    def peek(self, key: Key) -> Any:
        """Wait for a value. The next micro-batch's is meanwhile on its way to the device."""
        while not self._mailbox.wait_for(key, _POLL_S):
            if (key.tag, Aborted) in self._store and key not in self._store:
                raise Aborted("another block has failed")
        value = self._store.get(key)
        self._store.prefetch([key._replace(number=key.number + 1)])
        return value

    def take(self, key: Key) -> Any:
        value = self.peek(key)
        self.discard(key)
        return value

    def discard(self, key: Key) -> None:
        self._store.discard(key)

    def close(self) -> None:
        """Every worker must call this, at the same point."""
        self._mailbox.close()

    @contextmanager
    def awaited(self, tag: str) -> Iterator[None]:
        """Around work that others wait for. If it fails, they raise `Aborted` in turn."""
        try:
            yield
        except Exception:
            self.abort(tag)
            raise
        self._mailbox.finish_sending()

    def abort(self, tag: str) -> None:
        for rank in self._neighbours:
            with suppress(WorkerLost):  # the driver reports a death
                self._mailbox.post(rank, (tag, Aborted), True)
