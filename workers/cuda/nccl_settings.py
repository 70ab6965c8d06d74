"""The environment that NCCL reads as it starts. What the user has set is left as it is."""

import ipaddress
import os
import socket
from contextlib import suppress
from pathlib import Path

import psutil

_DEFAULTS = {
    # The diagnostics service listens on a fixed port, and answers anyone on the machine.
    "NCCL_RAS_ENABLE": "0",
    # Else each algorithm takes its buffers on first use, after the budget has been measured.
    "NCCL_RUNTIME_CONNECT": "0",
    # It warns that transfers run one at a time, which is how they are scheduled.
    "TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING": "0",
}


def configure(host: str) -> None:
    """Keep NCCL's sockets to the interface of `host`. By itself it prefers any to loopback."""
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
    """The settings in NCCL's own files, which the environment would override."""
    names: set[str] = set()
    users = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for path in (users, "/etc/nccl.conf"):
        with suppress(OSError):
            lines = Path(path).read_text(errors="replace").splitlines()
            names.update(line.partition("=")[0] for line in lines)
    return names
