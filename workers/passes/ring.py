"""Micro-batches going from each block's owner to the next one's."""

import threading
from collections.abc import Iterator
from typing import Any

from workers.model.local import LocalModel
from workers.model.replay import Carry
from workers.wire import Frozen, taken_apart
from workers.worker import Worker


class Ring:
    """Block `i` belongs to worker `i % size`, so each worker hears only from the one before.

    When the ring comes round, the first worker is still busy with its earlier block. A bounded
    queue would then deadlock, so a thread always receives, into host memory and then onto disk.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._listener = threading.Thread(target=self._listen, name="ring", daemon=True)
        if worker.size > 1:
            self._listener.start()

    def feed(self, stream: str, number: int, carry: Carry) -> None:
        self._worker.spill.put((stream, 0, number), carry)

    def arrivals(self, stream: str, block: int, count: int) -> Iterator[tuple[int, Carry]]:
        for number in range(count):
            yield number, self.take(stream, block, number)

    def take(self, stream: str, block: int, number: int) -> Carry:
        with self._worker.timeline.phase("wait"):
            self._worker.spill.wait_for((stream, block, number))
            return self._worker.spill.take((stream, block, number))

    def peek(self, stream: str, block: int, number: int) -> Carry:
        self._worker.spill.wait_for((stream, block, number))
        return self._worker.spill.get((stream, block, number))

    def forget(self, stream: str) -> None:
        self._worker.spill.clear(lambda key: key[0] == stream)

    def run_block(self, stream: str, model: LocalModel, index: int, count: int) -> None:
        """Take a stream through an onloaded block, and pass it on."""
        with model.trunk() as call_for:
            for number, carry in self.arrivals(stream, index, count):
                call = call_for(carry)
                output = model.blocks[index](*call.args, **call.kwargs)
                self.pass_on(stream, number, model.replay.advance(carry, call, output))

    def pass_on(self, stream: str, number: int, carry: Carry) -> None:
        worker, key = self._worker, (stream, len(carry.outputs), number)
        with worker.timeline.phase("send"):
            if worker.size == 1:
                worker.spill.put(key, carry)
            else:
                self._send(key, taken_apart(carry))

    def close(self) -> None:
        """Every worker must call this, at the same point."""
        if self._worker.size > 1:
            self._send(None, None)
            self._listener.join()

    def _send(self, key: Any, frozen: Frozen | None) -> None:
        # The tensors stay at the top level, so the receiver can store them without thawing.
        parts = None if frozen is None else (key, frozen.structure, frozen.tensors)
        self._worker.channel.send(parts, (self._worker.rank + 1) % self._worker.size)

    def _listen(self) -> None:
        worker = self._worker
        try:
            while parts := worker.channel.receive((worker.rank - 1) % worker.size).thaw(None):
                key, structure, tensors = parts
                worker.spill.put(key, Frozen(structure, tensors))
        except Exception as error:  # raised again in the thread that waits
            worker.spill.fail(error)
