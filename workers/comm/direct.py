"""Using a device-to-device link, whose transfers block each other, without deadlock.

NCCL's send does not end until its receive runs, and a GPU runs its transfers one at a time. So a
worker queues a transfer only when its partner is bound to, and both queue theirs in one order.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Protocol

import torch
from torch import Tensor

from workers.errors import first_line

PROBE_S = 120


class DeviceLink(Protocol):
    """Transfers are queued, and run in order. They wait for no compute unless `follow` came first.

    Their tensors must be kept, and neither read nor changed, until `finish` has returned.
    """

    device: torch.device

    def connect(self) -> None: ...

    def follow(self) -> None:
        """Later transfers wait for the work that is queued on this thread's current stream now.

        Call it after making a tensor to send, and also after allocating one to receive into:
        queued work may still be using that memory.
        """

    def send(self, tensor: Tensor, to: int) -> None: ...
    def receive(self, tensor: Tensor, sender: int) -> None: ...
    def broadcast(self, tensor: Tensor, root: int) -> None: ...

    def reduce(self, tensor: Tensor, root: int | None) -> None:
        """Sum over all workers, on `root` or on all."""

    def finish(self) -> None:
        """Wait on the host until all queued transfers are over."""

    def abort(self) -> None: ...


def in_common_order(pairs: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Senders and receivers as every worker sorts them. Pairs of one round share no worker."""
    return sorted(pairs, key=lambda pair: (pair[0] ^ pair[1], pair))


class Turns:
    """For a ring, in which a worker sends on one thread and receives on another.

    A transfer takes both workers' turns, the lower rank's first, so waits never form a circle.
    """

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._lock = threading.Lock()

    @contextmanager
    def both(self, peer: int, tell: Callable[[], None], hear: Callable[[], None]) -> Iterator[None]:
        if peer < self._rank:
            hear()
        with self._lock:
            tell()
            if peer > self._rank:
                hear()
            yield


def probe(make: Callable[[], DeviceLink], rank: int, size: int, nbytes: int) -> DeviceLink | str:
    """The link, if every kind of transfer comes out right at this size; else why not.

    Small messages pass where shared memory or peer access is broken, and large ones then hang.
    Every pair talks both ways, as NCCL takes a pair's device memory when it is first used.
    """
    links: list[DeviceLink] = []
    verdict = [f"it did not answer in {PROBE_S} s"]

    def attempt() -> None:
        try:
            links.append(link := make())
            with _apart_from_compute(link.device):
                link.connect()
                right = _exercise(link, rank, size, nbytes)
            verdict[0] = "" if right else "it gave wrong values"
        except Exception as error:  # whatever the library raises
            verdict[0] = first_line(error)

    thread = threading.Thread(target=attempt, name="probe", daemon=True)
    thread.start()
    thread.join(PROBE_S)
    if failure := verdict[0]:
        for link in links:
            give_up(link)
    return failure or links[0]


def give_up(link: DeviceLink) -> None:
    threading.Thread(target=link.abort, name="abort", daemon=True).start()  # it too may hang


def _apart_from_compute(device: torch.device) -> AbstractContextManager[object]:
    """A probe that hangs must leave nothing queued on the stream that the job then computes on."""
    return torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else nullcontext()


def _exercise(link: DeviceLink, rank: int, size: int, nbytes: int) -> bool:
    """Whether all values came out right. It goes on past a wrong one, as the others would hang."""
    buffer = torch.empty(nbytes // 4, device=link.device)
    right = []

    def filled(length: int | None = None) -> Tensor:
        link.finish()
        values = buffer[:length].fill_(rank + 1)
        link.follow()
        return values

    def expect(values: Tensor, value: int) -> None:
        link.finish()
        right.append(bool((values == value).all()))

    peers = [peer for peer in range(size) if peer != rank]
    pairs = [pair for peer in peers for pair in ((rank, peer), (peer, rank))]
    for sender, to in in_common_order(pairs):
        # Only the ring gets the full size, so that a worker's bytes do not grow with their number.
        values = filled(None if to == (sender + 1) % size else len(buffer) // size)
        if sender == rank:
            link.send(values, to)
        else:
            link.receive(values, sender)
            expect(values, sender + 1)
    link.broadcast(filled(), size - 1)
    expect(buffer, size)
    for root in (0, None):
        link.reduce(filled(), root)
        if root in (rank, None):
            expect(buffer, size * (size + 1) // 2)
    return all(right)
