"""The inputs of the blocks at which a worker starts, and their way from one segment to the next."""

import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from workers.comm.channel import Channel
from workers.context import WorkerContext
from workers.runtime.serializing import Serialized, taken_apart


class BlockInputs:
    """Values by block and micro-batch, in the activation store.

    A thread for each sender always receives, so no segment ever waits for a later one.
    """

    def __init__(self, context: WorkerContext, channel: Channel | None) -> None:
        """`channel` joins all workers by gloo: NCCL beside a group's collectives could deadlock."""
        self._store = context.activations
        self._phase = context.timeline.phase
        self._channel = channel
        self._sender = ThreadPoolExecutor(1, thread_name_prefix="segment-send")
        self._sending: list[Future[None]] = []

    def put(self, block: int, number: int, value: Any) -> None:
        self._store.put(_key(block, number), value)

    def get(self, block: int, number: int) -> Any:
        """On the device, once it has arrived."""
        with self._phase("wait"):
            self._store.wait_for(_key(block, number))
        return self._store.get(_key(block, number))

    def on_host(self, block: int, number: int) -> Any:
        return self._store.on_host(_key(block, number))

    def discard(self, block: int) -> None:
        self._store.clear(lambda key: isinstance(key, tuple) and key[:2] == _key(block, 0)[:2])

    def send(self, block: int, receivers: Mapping[int, int]) -> None:
        """Start sending each of these micro-batches to its rank."""
        assert self._channel is not None
        self.finish_sending()  # so that only one chunk is held outside the budgets
        for number, rank in receivers.items():
            parts = taken_apart(self.on_host(block, number))
            message = (block, number, parts.structure, parts.tensors)
            self._sending.append(self._sender.submit(self._channel.send, message, rank))

    def finish_sending(self) -> None:
        with self._phase("send"):
            while self._sending:
                self._sending.pop().result()

    def expect(self, counts: Mapping[int, int]) -> None:
        """Start receiving so many micro-batches from each of these ranks."""
        for rank, count in counts.items():
            threading.Thread(target=self._receive, args=(rank, count), daemon=True).start()

    def _receive(self, sender: int, count: int) -> None:
        assert self._channel is not None
        try:
            for _ in range(count):
                block, number, structure, tensors = self._channel.receive(sender).deserialize(None)
                self.put(block, number, Serialized(structure, tensors))
        except Exception as error:  # raised again in the thread that waits
            self._store.fail(error)


def _key(block: int, number: int) -> tuple[str, int, int]:
    return "start", block, number
