"""Values that go from one worker's activation store to another's."""

import threading
from collections import deque
from collections.abc import Collection, Hashable
from concurrent.futures import Future, ThreadPoolExecutor

from workers.comm.group import Group
from workers.context import WorkerContext
from workers.runtime.serializing import Serialized, taken_apart

_SENDING = 2  # values at once; each keeps its device memory until it has gone


class Mailbox:
    """A receiver may be busy with work that waits for the sender. A bounded queue would then
    deadlock, so a thread for each sender always receives. Another sends, beside the compute.
    """

    def __init__(
        self,
        context: WorkerContext,
        group: Group,
        senders: Collection[int],
        receivers: Collection[int],
    ) -> None:
        self._group = group
        self._store = context.activations
        self._phase = context.timeline.phase
        self._receivers = sorted(set(receivers) - {group.rank})
        self._sender = ThreadPoolExecutor(1, thread_name_prefix="mail-send")
        self._sending: deque[Future[None]] = deque()
        self._listeners = [
            threading.Thread(target=self._listen, args=(rank,), name="mail", daemon=True)
            for rank in set(senders) - {group.rank}
        ]
        for listener in self._listeners:
            listener.start()

    def post(self, to: int, key: Hashable, value: object, replacing: Hashable = None) -> None:
        """If the value stays on this worker, it takes the room of the one under `replacing`."""
        if to == self._group.rank:
            self._store.put(key, value, replacing=replacing)
            return
        self.finish_sending(leaving=_SENDING - 1)
        serialized = taken_apart(value)
        # The tensors stay at the top level, so the receiver stores them still serialized.
        self._send((key, serialized.structure, serialized.tensors), to)

    def wait_for(self, key: Hashable, timeout: float | None = None) -> bool:
        with self._phase("wait"):
            return self._store.wait_for(key, timeout)

    def finish_sending(self, leaving: int = 0) -> None:
        with self._phase("send"):
            while len(self._sending) > leaving:
                self._sending.popleft().result()

    def close(self) -> None:
        """Every worker must call this, at the same point."""
        for rank in self._receivers:
            self._send(None, rank)
        self.finish_sending()
        for listener in self._listeners:
            listener.join()

    def _send(self, message: object, to: int) -> None:
        self._sending.append(self._sender.submit(self._group.channel.send, message, to))

    def _listen(self, sender: int) -> None:
        try:
            while message := self._group.channel.receive(sender).deserialize(None):
                key, structure, tensors = message
                self._store.put(key, Serialized(structure, tensors))
        except Exception as error:  # raised again in the thread that waits
            self._store.fail(error)
