"""Every use of Ray's private names, so that a new release of Ray can break only this file."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

from ray._private import ray_constants, services, state, utils
from ray._private.node import Node


def loopback_only() -> AbstractContextManager[Any]:
    """Ray reads this from its environment on import, which has happened by now."""
    return mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False)


@contextmanager
def bare_nodes() -> Iterator[None]:
    """Nodes started meanwhile have only the processes that actors need."""
    # The API server asks the cloud metadata addresses where it runs, and no flag stops that.
    # The autoscaler and the log monitor have nothing to do here.
    unused = ("start_api_server", "start_monitor", "start_log_monitor")
    skipped: dict[str, Any] = dict.fromkeys(unused, lambda *_, **__: None)
    # With its full dependencies, the node's agent spends seconds on imports that are not used.
    minimal = mock.patch.object(utils, "get_dashboard_dependency_error", ImportError)
    with mock.patch.multiple(Node, **skipped), minimal:
        yield


def no_upload_under_uv() -> AbstractContextManager[Any]:
    """Under `uv run`, Ray would send the whole working folder to its workers."""
    return mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)


def own_address(address: str) -> AbstractContextManager[Any]:
    """Ray would find this node's address by a route to a public resolver."""
    return mock.patch.object(services, "node_ip_address_from_perspective", lambda _: address)


def find_cluster() -> str:
    """The HOST:PORT that `auto` stands for. Raises `ConnectionError` if there is none."""
    found = services.get_ray_address_from_environment("auto", None)
    if found != "auto":
        return found
    with mock.patch.dict(os.environ, RAY_ADDRESS=""):  # Ray would answer with `auto` again
        return services.get_ray_address_from_environment("auto", None)


def free_resources() -> dict[str, dict[str, float]]:
    """By node."""
    return state.available_resources_per_node()


def largest_size() -> dict[str, int]:
    """What an autoscaler may grow the cluster to."""
    return state.state.get_max_resources_from_cluster_config() or {}
