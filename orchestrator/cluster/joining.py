"""Joining a cluster that is already running."""

import json
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray

import workers
from orchestrator.cluster.embedded import sigterm_restored
from orchestrator.cluster.ray_compat import find_cluster, no_upload_under_uv, own_address
from workers.errors import InputError

_CONNECT_S = 10


@contextmanager
def joined_ray(address: str) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(sigterm_restored())
        host, port, ours = _reach(address)
        stack.callback(ray.shutdown)
        with own_address(ours), no_upload_under_uv():
            try:
                ray.init(
                    address=f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
                    runtime_env=_own_code(),
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                )
            except Exception as error:  # a wrong token or version, or no node on this machine
                raise InputError(
                    f"cannot join the Ray cluster at {address}: {' '.join(str(error).split())}. "
                    "The command must run on one of its nodes, as `ray job submit` does"
                ) from None
        yield


def _reach(address: str) -> tuple[str, int, str]:
    """The cluster's host and port, and the local address from which this node reaches it."""
    if address == "auto":
        try:
            address = find_cluster()
        except ConnectionError:
            raise InputError("--address auto finds no Ray cluster on this machine") from None
    if "://" in address:
        raise InputError(
            f"the address {address} is not a Ray cluster's own; give `auto` or HOST:PORT on one of "
            "its nodes, send the job there with `ray job submit`, or run here with --address local"
        )
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise InputError(f"the address {address!r} is neither `auto` nor HOST:PORT")
    try:  # Ray itself would keep trying for minutes
        with socket.create_connection((host.strip("[]"), int(port)), _CONNECT_S) as link:
            return link.getpeername()[0], int(port), link.getsockname()[0]
    except OSError as error:
        raise InputError(f"no Ray cluster answers at {address}: {error}") from None


def _own_code() -> dict[str, Any] | None:
    """Workers run the driver's copy of Shardline, unless the job was submitted with code."""
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR") or "{}").get("runtime_env") or {}
    if job.get("py_modules"):
        return None
    return {"py_modules": [str(Path(__file__).parents[1]), *workers.__path__]}
