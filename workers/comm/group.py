"""Some of the workers, and the collectives among them."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from workers.comm.channel import Channel
from workers.runtime.timeline import Timeline

Value = TypeVar("Value")


class Group:
    """All members must make the same calls in the same order. A group of one moves nothing."""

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
        """This worker by itself."""
        return Group(Channel(0, 1, None, "", "alone"), self._device, self._timeline)

    def subgroup(self, ranks: list[int]) -> "Group":
        """Some members, among them this one. Each of them must call this.

        The same ranks get the same channel again, with the NCCL link that it was given at startup.
        """
        if len(ranks) == self.size:
            return self
        name = "-".join(map(str, ranks))
        if name not in self._channels:
            self._channels[name] = self.channel.split(ranks, name)
        return Group(self._channels[name], self._device, self._timeline)

    def side_channel(self) -> Channel:
        """Among all members, by gloo, for transfers that run beside the collectives."""
        if "side" not in self._channels:
            self._channels["side"] = self.channel.split(self.ranks, "side")
        return self._channels["side"]

    @property
    def has_fast_interconnect(self) -> bool:
        """Whether all are on one node, and no tensor between them has to cross the bus."""
        self._hosts = self._hosts or set(self.all_gather(self.channel.host))
        return len(self._hosts) == 1 and (self.channel.is_direct or self._device.type == "cpu")

    def share_of(self, count: int, rank: int | None = None) -> range:
        """A member's even part of so many things."""
        rank = self.rank if rank is None else rank
        return range(count * rank // self.size, count * (rank + 1) // self.size)

    def least_loaded(self, loads: Sequence[int], count: int) -> list[int]:
        """The `count` ranks that have the least of these loads, in order of rank."""
        return sorted(sorted(self.ranks, key=loads.__getitem__)[:count])

    def all_gather(self, value: Value, senders: Sequence[int] | None = None) -> list[Value]:
        """The value of each of `senders`, by default all, with its tensors on the device."""
        senders = self.ranks if senders is None else list(senders)
        outgoing = dict.fromkeys(self.ranks, value) if self.rank in senders else {}
        return self._exchange(outgoing, senders, "wait")

    def gather_rows(self, value: Value, shares: dict[int, slice]) -> list[Value]:
        """The parts of a result for a matrix, from the ranks that have `shares` of its rows."""
        return self.all_gather(value, list(shares))

    def from_first(self, value: Value) -> Value:
        """Rank 0's value."""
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
