"""Values that go from one worker's activation store to another's, beside the compute."""

import io
import itertools
import pickle
import threading
from collections import deque
from collections.abc import Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from workers.comm.channel import Channel
from workers.context import WorkerContext
from workers.runtime.serializing import Serialized, taken_apart


class Mailbox:
    """Sends values on one thread, and receives them on a thread for each sender.

    A receiver may be busy with work that waits for the sender. A bounded queue would then deadlock,
    so values are always received, into whichever tier of the activation store has room.

    Args:
        context: The worker whose activation store gets the values.
        channel: Joins the workers. No other thread may use it meanwhile.
    """

    def __init__(self, context: WorkerContext, channel: Channel) -> None:
        self._channel = channel
        self._store = context.activations
        self._phase = context.timeline.phase
        self._sender = ThreadPoolExecutor(1, thread_name_prefix="mail-send")
        self._sending: deque[Future[None]] = deque()
        self._listeners: list[threading.Thread] = []

    def listen(self, sender: int, count: int | None = None) -> None:
        """Start receiving `count` values from the rank `sender`, or all until it closes."""
        thread = threading.Thread(
            target=self._receive, args=(sender, count), name="mail", daemon=True
        )
        self._listeners.append(thread)
        thread.start()

    def post(self, to: int, key: tuple[Hashable, ...], value: object) -> None:
        """Start sending a value, which the rank `to` stores under `key`."""
        parts = taken_apart(value)
        # The key has a pickle of its own, so the receiver stores the value still serialized.
        self._send(Serialized(pickle.dumps(tuple(key)) + parts.structure, parts.tensors), to)

    def wait_for(self, key: Hashable, timeout: float | None = None) -> bool:
        """Return whether the value is in the store within `timeout` seconds."""
        with self._phase("wait"):
            return self._store.wait_for(key, timeout)

    def finish_sending(self, leaving: int = 0) -> None:
        """Wait until no more than `leaving` values have yet to be received."""
        with self._phase("send"):
            while len(self._sending) > leaving:
                self._sending.popleft().result()

    def close(self, receivers: Iterable[int]) -> None:
        """Tell the `receivers` that nothing more will come, and wait for the senders to say so."""
        for rank in receivers:
            self._send(None, rank)
        self.finish_sending()
        for listener in self._listeners:
            listener.join()

    def _send(self, message: object, to: int) -> None:
        self._sending.append(self._sender.submit(self._channel.send, message, to))

    def _receive(self, sender: int, count: int | None) -> None:
        try:
            for _ in itertools.islice(itertools.count(), count):
                message = self._channel.receive(sender)
                pickles = io.BytesIO(message.structure)
                if (key := pickle.load(pickles)) is None:
                    return
                self._store.put(key, Serialized(pickles.read(), message.tensors))
        except Exception as error:  # raised again in the thread that waits
            self._store.fail(error)
