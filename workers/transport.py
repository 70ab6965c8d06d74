"""Tensors between workers, through torch.distributed, in pieces of bounded size."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from workers.errors import WorkerLost, is_out_of_memory
from workers.wire import Frozen, freeze

PIECE_BYTES = 64 << 20
_MEETING = timedelta(minutes=5)
# A worker may wait for as long as another's block takes. The driver checks that all are alive.
_PATIENCE = timedelta(days=7)


@contextmanager
def _linked() -> Iterator[None]:
    """torch reports a peer's death as a plain `RuntimeError`."""
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error) or isinstance(error, WorkerLost):
            raise
        raise WorkerLost(f"the link between workers broke: {str(error).splitlines()[0]}") from error


def open_store(host: str) -> tuple[dist.Store, int]:
    """The store at which workers meet, and its port."""
    # Left to bind for itself, TCPStore listens on every interface.
    listener = socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0])
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        host,
        port,
        is_master=True,
        timeout=_MEETING,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return store, port


@_linked()
def join_store(host: str, port: int) -> dist.Store:
    return dist.TCPStore(host, port, is_master=False, timeout=_MEETING)


class Channel:
    """One ordered conversation among all workers. Two threads need two channels.

    It is a process group of its own, so it neither needs nor disturbs torch's default one.
    """

    @_linked()
    def __init__(
        self, rank: int, size: int, store: dist.Store | None, host: str, name: str
    ) -> None:
        self.rank, self.size = rank, size
        self.sent_bytes = 0
        self._group: Any = None
        if size > 1:
            assert store is not None
            gloo: Any = dist.ProcessGroupGloo
            options = gloo._Options()
            options._devices = [gloo.create_device(hostname=host)]
            options._timeout = _PATIENCE
            self._group = gloo(dist.PrefixStore(name, store), rank, size, options)

    @_linked()
    def send(self, value: Any, to: int) -> None:
        """Returns once `to` has received it."""
        for work in self._start_sending(value, to):
            work.wait()

    @_linked()
    def receive(self, sender: int) -> Frozen:
        length = torch.empty(1, dtype=torch.int64)
        self._group.recv([length], sender, 0).wait()
        header = torch.empty(int(length), dtype=torch.uint8)
        self._group.recv([header], sender, 0).wait()
        frozen = Frozen.blank(header.numpy().tobytes())
        for buffer in frozen.buffers():
            for piece in _pieces(buffer):
                self._group.recv([piece], sender, 0).wait()
        return frozen

    @_linked()
    def exchange(self, outgoing: dict[int, Any], senders: list[int]) -> dict[int, Frozen]:
        """Send each value to its rank, and receive one from each of `senders`."""
        frozen = {id(value): value for value in outgoing.values()}
        frozen = {key: freeze(value) for key, value in frozen.items()}
        sending = [
            work
            for to, value in outgoing.items()
            if to != self.rank
            for work in self._start_sending(frozen[id(value)], to)
        ]
        received = {
            sender: frozen[id(outgoing[sender])] if sender == self.rank else self.receive(sender)
            for sender in senders
        }
        for work in sending:
            work.wait()
        return received

    def share(self, value: Any, senders: list[int], device: torch.device) -> list[Any]:
        """The value of each of `senders`, on every worker."""
        outgoing = dict.fromkeys(range(self.size), value) if self.rank in senders else {}
        return [each.thaw(device) for each in self.exchange(outgoing, senders).values()]

    @_linked()
    def broadcast(self, tensor: Tensor, root: int) -> None:
        """Overwrite a contiguous host tensor with `root`'s."""
        if self.size > 1 and tensor.numel():
            for piece in _pieces(tensor.view(-1).view(torch.uint8)):
                self._group.broadcast(piece, root).wait()
            self.sent_bytes += tensor.nbytes * (self.size - 1) * (root == self.rank)

    @_linked()
    def reduce(self, tensor: Tensor, to: list[int]) -> None:
        """Sum a contiguous tensor over all workers. Only those in `to` are sure to get the sum."""
        if self.size == 1:
            return
        for piece in _pieces(tensor.view(-1)):
            host = piece.cpu()
            work = (
                self._group.reduce(host, to[0]) if len(to) == 1 else self._group.allreduce([host])
            )
            work.wait()
            if host is not piece:
                piece.copy_(host)
        self.sent_bytes += tensor.nbytes

    def _start_sending(self, value: Any, to: int) -> list[Any]:
        frozen = value if isinstance(value, Frozen) else freeze(value)
        header = torch.frombuffer(bytearray(frozen.header()), dtype=torch.uint8)
        pieces = [piece for buffer in frozen.buffers() for piece in _pieces(buffer)]
        self.sent_bytes += frozen.nbytes
        return [
            self._group.send([p], to, 0) for p in (torch.tensor([len(header)]), header, *pieces)
        ]


def _pieces(flat: Tensor) -> Iterator[Tensor]:
    yield from flat.split(PIECE_BYTES // flat.element_size())
