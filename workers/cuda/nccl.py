"""NCCL between GPUs. Each call returns when its transfer is over."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Nccl:
    def __init__(
        self, store: dist.Store, rank: int, size: int, device: torch.device, patience: timedelta
    ) -> None:
        self.device = device
        backend: Any = getattr(dist, "ProcessGroupNCCL", None)
        if backend is None:
            raise RuntimeError("this torch was built without it")
        options = backend.Options()
        options._timeout = patience
        self._group = backend(dist.PrefixStore("nccl", store), rank, size, options)

    def connect(self) -> None:
        """One communicator for all pairs, as each costs device memory."""
        self._group.eager_connect_single_device(self.device)

    def send(self, tensor: Tensor, to: int) -> None:
        self._finish(self._group.send([tensor], to, 0))

    def receive(self, tensor: Tensor, sender: int) -> None:
        self._finish(self._group.recv([tensor], sender, 0))

    def add_up(self, tensor: Tensor, root: int | None) -> None:
        """On `root`, or on all."""
        group = self._group
        self._finish(group.allreduce([tensor]) if root is None else group.reduce(tensor, root))

    def abort(self) -> None:
        self._group.abort()

    def _finish(self, work: Any) -> None:
        work.wait()
        torch.cuda.current_stream(self.device).synchronize()
