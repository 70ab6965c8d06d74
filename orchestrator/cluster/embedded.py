"""A Ray cluster of the job's own: on loopback, contacting nothing, and leaving nothing behind."""

import logging
import os
import secrets
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil
import ray

from orchestrator.cluster.ray_compat import bare_nodes, loopback_only, no_upload_under_uv
from workers.errors import RunError
from workers.runtime.gpus import built_for_gpus, machine_has_gpus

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


@contextmanager
def on_loopback() -> Iterator[str]:
    """Yields a folder for a cluster's files. The processes that name it end with the context."""
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, _ENVIRONMENT, PYTHONPATH=path))
        if _lacks_a_place_for_a_token():
            os.environ["RAY_AUTH_TOKEN"] = _TOKEN
        stack.enter_context(loopback_only())
        # Ray puts sockets below this folder, and a socket's path has at most 107 bytes.
        parent = tempfile.gettempdir()
        folder = tempfile.mkdtemp(prefix="ray-", dir=parent if len(parent) <= 24 else "/tmp")
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        stack.enter_context(sigterm_restored())
        stack.callback(_stop, folder)
        yield folder


@contextmanager
def embedded_ray(cpus: int) -> Iterator[None]:
    # Ray would hand out the GPUs that it counts, even to a torch that was installed for CPUs.
    gpus = None if not machine_has_gpus() or built_for_gpus() else 0
    with on_loopback() as folder:
        with bare_nodes(), no_upload_under_uv():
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
def sigterm_restored() -> Iterator[None]:
    """Restore the SIGTERM handler, which Ray replaces and does not put back."""
    before = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread() and before is not None:
            signal.signal(signal.SIGTERM, before)


def _lacks_a_place_for_a_token() -> bool:
    """Ray would write one into the home folder, which a container may have read-only."""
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
