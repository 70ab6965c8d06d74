"""A Ray cluster of two one-core nodes on loopback, whose second node can be replaced."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

import psutil
from ray.cluster_utils import Cluster

from orchestrator.cluster.ray_compat import bare_nodes
from orchestrator.cluster.ray_session import on_loopback
from scripts.testbed.warm import fork_of, warm_path

_NODE = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}


class Nodes:
    def __init__(self, folder: str, **more: Any) -> None:
        # Ray then gives up on a killed node in seconds, and on a frozen one only after a minute.
        checks = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}
        self.cluster = Cluster(shutdown_at_exit=False)
        self.head = self.add(
            temp_dir=folder, include_dashboard=False, _system_config=checks, **more
        )
        self.address: str = self.cluster.address
        self.second = self.add(**more)

    def add(self, **settings: Any) -> Any:
        with bare_nodes():  # counting TPUs would ask a metadata address
            return self.cluster.add_node(**_NODE | {"resources": {"TPU": 0}} | settings)

    def processes(self, node: Any) -> list[psutil.Process]:
        found = []
        for started in (each for group in node.all_processes.values() for each in group):
            with suppress(psutil.Error):
                parent = psutil.Process(started.process.pid)
                found += [parent, *parent.children(recursive=True)]
        for fork in filter(None, [fork_of(process.pid) for process in found]):
            with suppress(psutil.Error):
                found.append(psutil.Process(fork))
        return found

    def replace_second(self) -> None:
        for process in self.processes(self.second):
            with suppress(psutil.Error):
                process.kill()
        self.cluster.remove_node(self.second, allow_graceful=False)
        self.second = self.add()

    def wait_until_idle(self, timeout: float = 120) -> None:
        deadline = time.monotonic() + timeout
        state = self.cluster.global_state
        while True:
            alive = [node["NodeID"] for node in state.node_table() if node["Alive"]]
            free = state.available_resources_per_node()
            if [free.get(node, {}).get("CPU") for node in alive] == [1, 1]:
                return
            if time.monotonic() > deadline:
                raise RuntimeError(f"the cluster did not come to rest: {free}")
            time.sleep(0.2)


@contextmanager
def two_nodes(environment: dict[str, str] | None = None, **settings: Any) -> Iterator[Nodes]:
    """`environment` is the nodes' and, meanwhile, this process's."""
    with on_loopback() as folder:
        os.mkdir(f"{folder}/ray")  # where Ray notes the address that `auto` stands for
        added = {"RAY_TMPDIR": folder, "RAY_enable_worker_prestart": "0", **(environment or {})}
        with mock.patch.dict(os.environ, added):
            os.environ["PYTHONPATH"] = warm_path(os.environ["PYTHONPATH"])
            yield Nodes(folder, **settings)
