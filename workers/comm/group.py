"""Communication among workers: a group's collectives, and mailboxes for activations."""

import io
import itertools
import pickle
import threading
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

from workers.comm.channel import Channel
from workers.context import WorkerContext
from workers.runtime.serializing import Serialized, taken_apart
from workers.runtime.timeline import Timeline

Value = TypeVar("Value")


class Group:
    """Some of the workers, and the collectives among them. A group of one moves nothing.

    All members must make the same calls in the same order.
    """

    def __init__(self, channel: Channel, device: torch.device, timeline: Timeline) -> None:
        self.channel = channel
        self.rank = channel.rank
        self.size = channel.size
        self.ranks = list(range(self.size))
        self._device = device
        self._timeline = timeline
        self._channels: dict[str, Channel] = {}
        self._hosts: set[str] = set()

    def alone(self) -> "Group":
        """Return a group of this worker alone."""
        return Group(Channel(0, 1, None, "", "alone"), self._device, self._timeline)

    def subgroup(self, ranks: list[int]) -> "Group":
        """Return a group of some members, among them this one. Each of them must call this.

        The same ranks get the same channel again, with the NCCL link that it was given at startup.
        """
        if len(ranks) == self.size:
            return self
        return Group(self._split(ranks, "-".join(map(str, ranks))), self._device, self._timeline)

    def side_channel(self) -> Channel:
        """Return a second channel among all members, by gloo, to use beside the collectives."""
        return self._split(self.ranks, "side")

    @property
    def has_fast_interconnect(self) -> bool:
        """Whether all are on one node, and no tensor between them has to cross the bus."""
        # Python 3.11's `cached_property` locks all instances, so members on threads would deadlock.
        self._hosts = self._hosts or set(self.all_gather(self.channel.host))
        return len(self._hosts) == 1 and (self.channel.is_direct or self._device.type == "cpu")

    def share_of(self, count: int, rank: int | None = None) -> range:
        """Return a member's even part of `range(count)`, by default this one's."""
        rank = self.rank if rank is None else rank
        return range(count * rank // self.size, count * (rank + 1) // self.size)

    def least_loaded(self, loads: Sequence[int], count: int) -> list[int]:
        """Return the `count` ranks that have the least of these loads, in order of rank."""
        return sorted(sorted(self.ranks, key=loads.__getitem__)[:count])

    def all_gather(self, value: Value, senders: Sequence[int] | None = None) -> list[Value]:
        """Return the value of each of `senders`, by default all, with its tensors on the device."""
        senders = self.ranks if senders is None else list(senders)
        outgoing = dict.fromkeys(self.ranks, value) if self.rank in senders else {}
        return self._exchange(outgoing, senders, "wait")

    def gather_rows(self, value: Value, shares: dict[int, slice]) -> list[Value]:
        """Return the parts of a matrix's result, from the ranks that have `shares` of its rows."""
        return self.all_gather(value, list(shares))

    def from_first(self, value: Value) -> Value:
        """Return rank 0's value on every member."""
        return self.all_gather(value, [0])[0]

    def all_to_all(self, values: Sequence[Value]) -> list[Value]:
        """Send one value to each member, and receive one from each."""
        return self._exchange(dict(enumerate(values)), self.ranks, "send")

    def reduce(self, tensor: Tensor, to: Sequence[int] | None = None) -> None:
        """Sum a contiguous tensor in place. Only those in `to` are sure to get the sum."""
        if self.size > 1:
            with self._timeline.phase("send"):
                self.channel.reduce(tensor, self.ranks if to is None else list(to))

    def broadcast(self, tensor: Tensor, root: int) -> None:
        """Overwrite a contiguous tensor with `root`'s."""
        if self.size > 1:
            with self._timeline.phase("send"):
                self.channel.broadcast(tensor, root)

    def _split(self, ranks: list[int], name: str) -> Channel:
        if name not in self._channels:
            self._channels[name] = self.channel.split(ranks, name)
        return self._channels[name]

    def _exchange(self, outgoing: dict[int, Any], senders: list[int], phase: str) -> list[Any]:
        if self.size == 1:
            return list(outgoing.values())
        others = {rank: value for rank, value in outgoing.items() if rank != self.rank}
        with self._timeline.phase(phase):
            arrived = self.channel.exchange(others, [rank for rank in senders if rank != self.rank])
            return [
                outgoing[rank]
                if rank == self.rank
                else self.channel.deserialize(arrived[rank], self._device)
                for rank in senders
            ]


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
