"""Connecting to Ray: joining a running cluster, or starting one of the job's own on loopback."""

import json
import logging
import os
import secrets
import shutil
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import ray

import workers
from orchestrator.base.settings import Resources
from orchestrator.cluster import ray_compat
from orchestrator.cluster.actor import import_heavy
from orchestrator.cluster.nodes import Membership
from orchestrator.cluster.ray_pool import RayPool
from workers.errors import InputError, RunError
from workers.runtime.machine import built_for_gpus, machine_has_gpus, usable_cores

_ENVIRONMENT = {
    # Keeps every listener on 127.0.0.1, and stops the probe of a public resolver.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_worker_niceness": "0",  # or any other busy process would starve the workers
    "RAY_task_events_report_interval_ms": "0",
    # Workers keep to their own budgets; Ray's monitor would kill them for others' memory.
    "RAY_memory_monitor_refresh_ms": "0",
}
_TOKEN = secrets.token_hex(32)  # one for the process, as Ray keeps the first that it reads
_OBJECT_STORE_BYTES = 256 << 20  # only control messages pass through it
_CONNECT_S = 10


@contextmanager
def ray_pool(resources: Resources, say: Callable[[str], None]) -> Iterator[RayPool]:
    """Connect to Ray and launch the actors, while this process imports torch on a thread."""
    membership = Membership()
    cpus = max(resources.workers or 1, usable_cores())
    with membership.guarding(), ExitStack() as stack:
        with ThreadPoolExecutor(1, "imports") as background:
            background.submit(import_heavy)  # what fails is raised by the import that needs it
            stack.enter_context(on_ray(resources.address, cpus))
            stack.enter_context(membership.polling())
            pool = stack.enter_context(closing(RayPool(resources, say, membership)))
        yield pool


def on_ray(address: str | None, cpus: int) -> AbstractContextManager[None]:
    """Use the cluster that this process has joined, else the one named, else one with `cpus`."""
    if ray.is_initialized():
        return nullcontext()
    return embedded_ray(cpus) if address is None else _joined_ray(address)


@contextmanager
def embedded_ray(cpus: int) -> Iterator[None]:
    """Start a cluster of the job's own, which contacts nothing and leaves nothing behind."""
    # Ray would hand out the GPUs that it counts, even to a torch that was installed for CPUs.
    gpus = None if not machine_has_gpus() or built_for_gpus() else 0
    with on_loopback() as folder:
        with ray_compat.bare_nodes(), ray_compat.no_upload_under_uv():
            try:
                ray.init(
                    address="local",
                    num_cpus=cpus,
                    num_gpus=gpus,
                    resources={"TPU": 0},  # counting TPUs would ask a metadata address too
                    include_dashboard=False,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    _temp_dir=folder,
                    _node_ip_address="127.0.0.1",
                )
            except Exception as error:
                raise RunError(f"Ray did not start: {error}") from error
        yield


@contextmanager
def on_loopback() -> Iterator[str]:
    """Keep the Ray nodes that start meanwhile on loopback, and yield a folder for their files.

    The processes that name that folder end with the context.
    """
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, _ENVIRONMENT, PYTHONPATH=path))
        if _lacks_a_place_for_a_token():
            os.environ["RAY_AUTH_TOKEN"] = _TOKEN
        stack.enter_context(ray_compat.loopback_only())
        # Ray puts sockets below this folder, and a socket's path has at most 107 bytes.
        parent = tempfile.gettempdir()
        folder = tempfile.mkdtemp(prefix="ray-", dir=parent if len(parent) <= 24 else "/tmp")
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        stack.enter_context(_sigterm_restored())
        stack.callback(_stop, folder)
        yield folder


@contextmanager
def _joined_ray(address: str) -> Iterator[None]:
    """Join a cluster that is already running."""
    with ExitStack() as stack:
        stack.enter_context(_sigterm_restored())
        host, port, ours = _reach(address)
        stack.callback(ray.shutdown)
        with ray_compat.own_address(ours), ray_compat.no_upload_under_uv():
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
    """Return the cluster's host and port, and the local address from which it is reached."""
    if address == "auto":
        try:
            address = ray_compat.find_cluster()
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
    """Return a runtime environment with the driver's Shardline, unless the job came with code."""
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR") or "{}").get("runtime_env") or {}
    if job.get("py_modules"):
        return None
    return {"py_modules": [str(Path(__file__).parents[1]), *workers.__path__]}


@contextmanager
def _sigterm_restored() -> Iterator[None]:
    """Restore the SIGTERM handler, which Ray replaces and does not put back."""
    before = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread() and before is not None:
            signal.signal(signal.SIGTERM, before)


def _lacks_a_place_for_a_token() -> bool:
    """Whether Ray would have to write a token into a read-only home folder, as in a container."""
    folder = Path("~/.ray").expanduser()
    given = os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH")
    existing = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    is_writable = existing.is_dir() and os.access(existing, os.W_OK)
    return not (given or is_writable or os.path.exists(folder / "auth_token"))


def _stop(folder: str) -> None:
    """End this cluster's processes: the children that name its folder, and all below them."""
    ours: list[psutil.Process] = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if any(folder in word for word in child.cmdline()):
                ours += [child, *child.children(recursive=True)]
    try:
        ray.shutdown()
    finally:
        for process in ours:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs([process for process in ours if _is_running(process)], timeout=5)


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
