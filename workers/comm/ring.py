"""Micro-batches going from each block's owner to the next one's."""

import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from workers.comm.group import Group
from workers.model.local import LocalModel
from workers.model.replay import Carry
from workers.runtime.runtime import Runtime
from workers.wire import Frozen, taken_apart

_SENDING = 2  # micro-batches at once; each keeps its device memory until it has gone


class Ring:
    """Block `i` belongs to worker `i % size`, so each worker hears only from the one before.

    When the ring comes round, the first worker is still busy with its earlier block. A bounded
    queue would then deadlock, so a thread always receives, into the activation store. Another
    sends, while the next micro-batch is computed.
    """

    def __init__(self, runtime: Runtime, group: Group) -> None:
        self._group = group
        self._store = runtime.activations
        self._phase = runtime.timeline.phase
        self._sender = ThreadPoolExecutor(1, thread_name_prefix="ring-send")
        self._sending: deque[Future[None]] = deque()
        self._listener = threading.Thread(target=self._listen, name="ring", daemon=True)
        if group.size > 1:
            self._listener.start()

    def feed(self, stream: str, number: int, carry: Carry) -> None:
        self._store.put((stream, len(carry.outputs), number), carry)

    def wait_for(self, stream: str, block: int, number: int, timeout: float | None = None) -> bool:
        with self._phase("wait"):
            return self._store.wait_for((stream, block, number), timeout)

    def peek(self, stream: str, block: int, number: int) -> Carry:
        self.wait_for(stream, block, number)
        return self._store.get((stream, block, number))

    def on_host(self, stream: str, block: int, number: int) -> Carry:
        return self._store.on_host((stream, block, number))

    def take(self, stream: str, block: int, number: int) -> Carry:
        carry = self.peek(stream, block, number)
        self._store.discard((stream, block, number))
        return carry

    def arrivals(
        self, stream: str, block: int, count: int, keep: bool = False
    ) -> Iterator[tuple[int, Carry]]:
        """Each micro-batch in turn, while the next is on its way to the device."""
        for number in range(count):
            carry = self.peek(stream, block, number)
            self._store.prefetch([(stream, block, number + 1)])
            yield number, carry
            if not keep:
                self._store.discard((stream, block, number))
        self._finish_sending()

    def forget(self, stream: str) -> None:
        self._store.clear(lambda key: key[0] == stream)

    def run_block(self, stream: str, model: LocalModel, index: int, count: int) -> None:
        """Take a stream through an onloaded block, and pass it on."""
        with model.trunk() as call_for:
            for number, carry in self.arrivals(stream, index, count):
                call = call_for(carry)
                output = model.blocks[index](*call.args, **call.kwargs)
                self.pass_on(stream, number, model.replay.advance(carry, call, output))

    def pass_on(self, stream: str, number: int, carry: Carry) -> None:
        block = len(carry.outputs)
        key = (stream, block, number)
        if self._group.size == 1:
            self._store.put(key, carry, replacing=(stream, block - 1, number))
            return
        self._finish_sending(leaving=_SENDING - 1)
        frozen = taken_apart(carry)
        # The tensors stay at the top level, so the receiver can store them without thawing.
        self._send((key, frozen.structure, frozen.tensors))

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
            while message := self._group.channel.receive(previous).thaw(None):
                key, structure, tensors = message
                self._store.put(key, Frozen(structure, tensors))
        except Exception as error:  # raised again in the thread that waits
            self._store.fail(error)
