"""NCCL between GPUs, on a stream of its own that runs the transfers one at a time."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from workers.cuda.nccl_settings import configure


class Nccl:
    """A `workers.comm.direct.DeviceLink`. NCCL listens on the interface of this worker's `host`."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        device: torch.device,
        timeout: timedelta,
        host: str,
    ) -> None:
        self.device = device
        backend: Any = getattr(dist, "ProcessGroupNCCL", None)
        if backend is None:
            raise RuntimeError("this torch was built without it")
        configure(host)
        options = backend.Options()
        options._timeout = timeout
        options.is_high_priority_stream = True  # a peer waits for it, and compute fills the GPU
        self._group = backend(dist.PrefixStore("nccl", store), rank, size, options)
        self._stream = torch.cuda.Stream(device)

    def connect(self) -> None:
        """One communicator for all pairs, as each costs device memory."""
        with torch.cuda.stream(self._stream):
            self._group.eager_connect_single_device(self.device)

    def follow(self) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self.device))

    def send(self, tensor: Tensor, to: int) -> None:
        self._transfer(self._group.send, [tensor], to, 0)

    def receive(self, tensor: Tensor, sender: int) -> None:
        self._transfer(self._group.recv, [tensor], sender, 0)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        self._transfer(self._group.broadcast, tensor, root)

    def reduce(self, tensor: Tensor, root: int | None) -> None:
        if root is None:
            self._transfer(self._group.allreduce, [tensor])
        else:
            self._transfer(self._group.reduce, tensor, root)

    def finish(self) -> None:
        self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()

    def abort(self) -> None:
        self._group.abort()

    def _transfer(self, start: Callable[..., Any], *args: Any) -> None:
        # torch starts a transfer after the current stream's work, and `wait` holds up only that
        # stream, not the caller. So the current stream must not be the one that computes.
        with torch.cuda.stream(self._stream):
            start(*args).wait()
