"""Micro-batches going from each block's owner to the next one's."""

import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from workers.comm.group import Group
from workers.context import WorkerContext
from workers.model.local import LocalModel
from workers.model.replay import Activations
from workers.runtime.serializing import Serialized, taken_apart

_SENDING = 2  # micro-batches at once; each keeps its device memory until it has gone


class Ring:
    """Block `i` belongs to worker `i % size`, so each worker hears only from the one before.

    When the ring comes round, the first worker is still busy with its earlier block. A bounded
    queue would then deadlock, so a thread always receives, into the activation store. Another
    sends, while the next micro-batch is computed.
    """

    def __init__(self, context: WorkerContext, group: Group) -> None:
        self._group = group
        self._store = context.activations
        self._phase = context.timeline.phase
        self._sender = ThreadPoolExecutor(1, thread_name_prefix="ring-send")
        self._sending: deque[Future[None]] = deque()
        self._listener = threading.Thread(target=self._listen, name="ring", daemon=True)
        if group.size > 1:
            self._listener.start()

    def feed(self, tag: str, number: int, activations: Activations) -> None:
        self._store.put((tag, len(activations.outputs), number), activations)

    def wait_for(self, tag: str, block: int, number: int, timeout: float | None = None) -> bool:
        with self._phase("wait"):
            return self._store.wait_for((tag, block, number), timeout)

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
        self._finish_sending()

    def forget(self, tag: str) -> None:
        self._store.clear(lambda key: key[0] == tag)

    def run_block(self, tag: str, model: LocalModel, index: int, count: int) -> None:
        """Take the micro-batches with this tag through an onloaded block, and pass them on."""
        with model.trunk() as call_for:
            for number, activations in self.arrivals(tag, index, count):
                call = call_for(activations)
                output = model.blocks[index](*call.args, **call.kwargs)
                self.pass_on(tag, number, model.replay.advance(activations, call, output))

    def pass_on(self, tag: str, number: int, activations: Activations) -> None:
        block = len(activations.outputs)
        key = (tag, block, number)
        if self._group.size == 1:
            self._store.put(key, activations, replacing=(tag, block - 1, number))
            return
        self._finish_sending(leaving=_SENDING - 1)
        serialized = taken_apart(activations)
        # The tensors stay at the top level, so the receiver stores them still serialized.
        self._send((key, serialized.structure, serialized.tensors))

    def close(self) -> None:
        """Every worker must call this, at the same point."""
        if self._group.size > 1:
            self._send(None)
            self._finish_sending()
            self._listener.join()

    def _send(self, message: object) -> None:
        following = (self._group.rank + 1) % self._group.size
        self._sending.append(self._sender.submit(self._group.channel.send, message, following))

    def _finish_sending(self, leaving: int = 0) -> None:
        with self._phase("send"):
            while len(self._sending) > leaving:
                self._sending.popleft().result()

    def _listen(self) -> None:
        previous = (self._group.rank - 1) % self._group.size
        try:
            while message := self._group.channel.receive(previous).deserialize(None):
                key, structure, tensors = message
                self._store.put(key, Serialized(structure, tensors))
        except Exception as error:  # raised again in the thread that waits
            self._store.fail(error)
