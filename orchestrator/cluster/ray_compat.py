"""Every use of Ray's private names, so that a new release of Ray can break only this file."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants, services, state, utils
from ray._private.node import Node
from ray.core.generated import common_pb2


def loopback_only() -> AbstractContextManager[Any]:
    """Keep Ray on 127.0.0.1. It reads that from its environment on import, which is over by now."""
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
    """Keep Ray from sending the whole working folder to its workers, as it would under `uv run`."""
    return mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)


def own_address(address: str) -> AbstractContextManager[Any]:
    """Tell Ray this node's address, which it would find by a route to a public resolver."""
    return mock.patch.object(services, "node_ip_address_from_perspective", lambda _: address)


def find_cluster() -> str:
    """Return the HOST:PORT that `auto` stands for. Raises `ConnectionError` if there is none."""
    found = services.get_ray_address_from_environment("auto", None)
    if found != "auto":
        return found
    with mock.patch.dict(os.environ, RAY_ADDRESS=""):  # Ray would answer with `auto` again
        return services.get_ray_address_from_environment("auto", None)


def free_resources() -> dict[str, dict[str, float]]:
    """Return each node's free resources."""
    return state.available_resources_per_node()


def draining_nodes() -> dict[str, float | None]:
    """Return the nodes that are about to end, each with the time of that if it is known."""
    return {node: at / 1000 or None for node, at in state.state.get_draining_nodes().items()}


def has_left_in_order(node: dict[str, Any]) -> bool:
    """Whether an entry of `ray.nodes()` has ended by a signal or a drain, and not by a fault."""
    reasons = common_pb2.NodeDeathInfo
    faults = (reasons.UNSPECIFIED, reasons.UNEXPECTED_TERMINATION)
    return not node["Alive"] and node.get("DeathReason") not in (None, *faults)


def is_launching_nodes() -> bool:
    """Whether the autoscaler is starting nodes. Only its second version tells."""
    from ray.autoscaler.v2.sdk import get_cluster_status

    status = get_cluster_status(ray.get_runtime_context().gcs_address)
    return bool(status.pending_launches or status.pending_nodes)
