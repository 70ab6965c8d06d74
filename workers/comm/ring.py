"""Micro-batches going from each block's owner to the next one's."""

from collections.abc import Iterator

from workers.comm.group import Group
from workers.comm.mailbox import Mailbox
from workers.context import WorkerContext
from workers.model.local import LocalModel
from workers.model.replay import Activations


class Ring:
    """Block `i` belongs to worker `i % size`, so each worker hears only from the one before."""

    def __init__(self, context: WorkerContext, group: Group) -> None:
        self._store = context.activations
        self._following = (group.rank + 1) % group.size
        self._mailbox = Mailbox(context, group, [(group.rank - 1) % group.size], [self._following])

    def feed(self, tag: str, number: int, activations: Activations) -> None:
        self._store.put((tag, len(activations.outputs), number), activations)

    def wait_for(self, tag: str, block: int, number: int, timeout: float | None = None) -> bool:
        return self._mailbox.wait_for((tag, block, number), timeout)

    def peek(self, tag: str, block: int, number: int) -> Activations:
        self.wait_for(tag, block, number)
        return self._store.get((tag, block, number))

    def on_host(self, tag: str, block: int, number: int) -> Activations:
        return self._store.on_host((tag, block, number))

    def take(self, tag: str, block: int, number: int) -> Activations:
        activations = self.peek(tag, block, number)
        self._store.discard((tag, block, number))
        return activations

    def arrivals(
        self, tag: str, block: int, count: int, keep: bool = False
    ) -> Iterator[tuple[int, Activations]]:
        """Each micro-batch in turn, while the next is on its way to the device."""
        for number in range(count):
            activations = self.peek(tag, block, number)
            self._store.prefetch([(tag, block, number + 1)])
            yield number, activations
            if not keep:
                self._store.discard((tag, block, number))
        self._mailbox.finish_sending()

    def discard(self, tag: str, block: int, count: int) -> None:
        for number in range(count):
            self._store.discard((tag, block, number))

    def forget(self, tag: str) -> None:
        self._store.clear(lambda key: key[0] == tag)

    def run_block(self, tag: str, model: LocalModel, index: int, count: int) -> None:
        """Take the micro-batches with this tag through an onloaded block, and pass them on."""
        with model.trunk() as call_for:
            for number, activations in self.arrivals(tag, index, count):
                call = call_for(activations)
                output = model.blocks[index](*call.args, **call.kwargs)
                self.pass_on(tag, number, model.replay.advance(activations, call, output))

    def pass_on(self, tag: str, number: int, activations: Activations, keep: bool = False) -> None:
        """Unless it is to `keep` them, the inputs that these came from may be discarded."""
        block = len(activations.outputs)
        before = None if keep else (tag, block - 1, number)
        self._mailbox.post(self._following, (tag, block, number), activations, replacing=before)

    def close(self) -> None:
        """Every worker must call this, at the same point."""
        self._mailbox.close()
