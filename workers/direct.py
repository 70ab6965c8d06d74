"""Using a device-to-device link, whose calls block, without deadlock.

NCCL's send does not end until its receive runs, and a GPU may run its transfers one at a time. So
a worker has one transfer under way at most, and starts it only when its partner is bound to.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor

from workers.errors import first_line

PROBE_S = 120


class Link(Protocol):
    device: torch.device

    def connect(self) -> None: ...
    def send(self, tensor: Tensor, to: int) -> None: ...
    def receive(self, tensor: Tensor, sender: int) -> None: ...
    def add_up(self, tensor: Tensor, root: int | None) -> None: ...
    def abort(self) -> None: ...


def in_common_order(pairs: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Senders and receivers as every worker sorts them. Pairs of one round share no worker."""
    return sorted(pairs, key=lambda pair: (pair[0] ^ pair[1], pair))


class Turns:
    """For a ring, in which a worker sends on one thread and receives on another.

    A transfer takes both workers' turns, the lower rank's first, so waits never form a circle.
    """

    def __init__(self, rank: int) -> None:
        self._rank, self._lock = rank, threading.Lock()

    @contextmanager
    def both(self, peer: int, tell: Callable[[], None], hear: Callable[[], None]) -> Iterator[None]:
        if peer < self._rank:
            hear()
        with self._lock:
            tell()
            if peer > self._rank:
                hear()
            yield


def probe(make: Callable[[], Link], rank: int, size: int, nbytes: int) -> Link | str:
    """The link, if a sum and a trip round the ring of this size come out right; else why not.

    Small messages pass where shared memory or peer access is broken, and large ones then hang.
    """
    links: list[Link] = []
    verdict = [f"it did not answer in {PROBE_S} s"]

    def attempt() -> None:
        try:
            links.append(link := make())
            link.connect()
            verdict[0] = _exercise(link, rank, size, nbytes)
        except Exception as error:  # whatever the library raises
            verdict[0] = first_line(error)

    thread = threading.Thread(target=attempt, name="probe", daemon=True)
    thread.start()
    thread.join(PROBE_S)
    if failure := verdict[0]:
        for link in links:
            give_up(link)
    return failure or links[0]


def give_up(link: Link) -> None:
    threading.Thread(target=link.abort, name="abort", daemon=True).start()  # it too may hang


def _exercise(link: Link, rank: int, size: int, nbytes: int) -> str:
    mine = torch.full((nbytes // 4,), float(rank), device=link.device)
    theirs, before = torch.empty_like(mine), (rank - 1) % size
    for sender, to in in_common_order([(rank, (rank + 1) % size), (before, rank)]):
        link.send(mine, to) if sender == rank else link.receive(theirs, sender)
    link.add_up(mine, None)
    right = bool((theirs == before).all() and (mine == size * (size - 1) // 2).all())
    return "" if right else "it gave wrong values"
