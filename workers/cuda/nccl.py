"""NCCL between GPUs: its environment, and a stream that runs the transfers one at a time."""

import ipaddress
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

_DEFAULTS = {
    # The diagnostics service listens on a fixed port, and answers anyone on the machine.
    "NCCL_RAS_ENABLE": "0",
    # Else each algorithm takes its buffers on first use, after the budget has been measured.
    "NCCL_RUNTIME_CONNECT": "0",
    # It warns that transfers run one at a time, which is how they are scheduled.
    "TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING": "0",
}


class Nccl:
    """An NCCL communicator, which listens on the interface of this worker's `host`.

    Transfers are queued, and run in order. They wait for no compute unless `follow` came first.
    Their tensors must be kept, and neither read nor changed, until `finish` has returned.
    """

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
        """Make one communicator for all pairs of ranks, as each would cost device memory."""
        with torch.cuda.stream(self._stream):
            self._group.eager_connect_single_device(self.device)

    def follow(self) -> None:
        """Make later transfers wait for the work that is now queued on this thread's stream.

        Call it after making a tensor to send, and also after allocating one to receive into:
        queued work may still be using that memory.
        """
        self._stream.wait_stream(torch.cuda.current_stream(self.device))

    def send(self, tensor: Tensor, to: int) -> None:
        self._transfer(self._group.send, [tensor], to, 0)

    def receive(self, tensor: Tensor, sender: int) -> None:
        self._transfer(self._group.recv, [tensor], sender, 0)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        self._transfer(self._group.broadcast, tensor, root)

    def reduce(self, tensor: Tensor, root: int | None) -> None:
        """Sum over all workers, on `root` or on all."""
        if root is None:
            self._transfer(self._group.allreduce, [tensor])
        else:
            self._transfer(self._group.reduce, tensor, root)

    def finish(self) -> None:
        """Wait on the host until all queued transfers are over."""
        self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()

    def abort(self) -> None:
        self._group.abort()

    def _transfer(self, start: Callable[..., Any], *args: Any) -> None:
        # torch starts a transfer after the current stream's work, and `wait` holds up only that
        # stream, not the caller. So the current stream must not be the one that computes.
        with torch.cuda.stream(self._stream):
            start(*args).wait()


def configure(host: str) -> None:
    """Set the environment that NCCL reads as it starts, but for what the user has set.

    Its sockets are kept to the interface of `host`. By itself it prefers any other to loopback.
    """
    chosen = set(os.environ) | _set_in_files()
    settings = dict(_DEFAULTS)
    if "NCCL_SOCKET_IFNAME" not in chosen:
        family, *_, (address, *_) = socket.getaddrinfo(host, 0)[0]
        settings["NCCL_SOCKET_IFNAME"] = f"={_interface_of(str(address))}"  # else it is a prefix
        settings["NCCL_SOCKET_FAMILY"] = family.name
    os.environ.update({name: value for name, value in settings.items() if name not in chosen})


def _interface_of(address: str) -> str:
    wanted = ipaddress.ip_address(address.partition("%")[0])
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family in (socket.AF_INET, socket.AF_INET6):
                own = ipaddress.ip_address(entry.address.partition("%")[0])
                # Loopback answers at all of 127.0.0.0/8, and lists one address.
                if own == wanted or (own.is_loopback and wanted.is_loopback):
                    return name
    raise RuntimeError(f"no network interface has the address {address}; set NCCL_SOCKET_IFNAME")


def _set_in_files() -> set[str]:
    """Return the names that NCCL's own files set, which the environment would override."""
    names: set[str] = set()
    users = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for path in (users, "/etc/nccl.conf"):
        with suppress(OSError):
            lines = Path(path).read_text(errors="replace").splitlines()
            names.update(line.partition("=")[0] for line in lines)
    return names
