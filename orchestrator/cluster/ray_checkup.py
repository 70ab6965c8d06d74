"""Running `Checkup` on every node of a Ray cluster, for `shardline doctor`."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

import ray

from orchestrator.base.settings import Resources
from orchestrator.cluster import nodes
from orchestrator.cluster.checkup import Checkup
from orchestrator.cluster.placement import Node
from orchestrator.cluster.ray_session import on_ray
from workers.io.credentials import Credentials, scheme_of
from workers.io.file_server import FileServer, JobFiles
from workers.runtime.call import Call, Result

_ANSWER_S = 120


def examine_cluster(resources: Resources, url: str | None) -> list[dict[str, Any]]:
    """Return a report for each node. With a `url`, each also tries to write to that bucket."""
    files = JobFiles(bucket_schemes=set() if url is None else {scheme_of(url)})
    with (
        on_ray(resources.address, 0),
        closing(_EveryNode(resources.wait or _ANSWER_S)) as cluster,
        closing(FileServer(ray.util.get_node_ip_address(), files=files)) as server,
    ):
        reports = cluster.reports
        examine = Call(Checkup.examine, resources.scratch_dir)
        for node, found in cluster.run("it", dict.fromkeys(reports, examine)).items():
            reports[node] |= found
        healthy = [node for node, report in reports.items() if not report["errors"]]
        for node in healthy:  # one at a time, as they share the driver's link
            download = {node: Call(Checkup.from_driver, server.address)}
            speeds = cluster.run("its link to the driver", download)
            reports[node]["from_driver_bytes_per_s"] = speeds.get(node)
        if len(healthy) > 1:
            _measure_links(cluster, healthy)
        if url is not None:
            credentials = Credentials.here(files.bucket_schemes)
            write = Call(Checkup.try_bucket, url, credentials, server.address)
            cluster.check("bucket", "its use of the bucket", dict.fromkeys(healthy, write))
        return list(reports.values())


class _EveryNode:
    """A `Checkup` on each node. Its actors reserve nothing, so it works beside a running job."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        found = sorted(nodes.list_nodes(), key=lambda node: (not node.is_drivers, node.host))
        sees_gpus = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
        actor = ray.remote(num_cpus=0, runtime_env=sees_gpus)(Checkup)
        self._actors = {
            n: actor.options(scheduling_strategy=nodes.on_node(n)).remote(n.host) for n in found
        }
        self.reports: dict[Node, dict[str, Any]] = {
            n: {"host": n.host, "errors": [], "node": n.id[:8], "ray_gpus": n.all_gpus}
            for n in found
        }

    def run(self, what: str, calls: Mapping[Node, Call[Checkup, Result]]) -> dict[Node, Result]:
        """Make the calls at once. A node that fails has no result, and an error about `what`."""
        started = {n: getattr(self._actors[n], c.name).remote(*c.args) for n, c in calls.items()}
        results = {}
        for node, answer in nodes.answers(started, self._timeout).items():
            errors = self.reports[node]["errors"]
            if isinstance(answer, ray.exceptions.GetTimeoutError):
                errors.append(f"{what} does not answer")
            elif isinstance(answer, Exception):
                errors.append(f"{what} fails: {str(answer).strip().splitlines()[-1]}")
            else:
                results[node] = answer
        return results

    def check(self, key: str, what: str, calls: Mapping[Node, Call[Checkup, str | None]]) -> None:
        """Make calls that return an obstacle or None, and note under `key` if `what` works."""
        obstacles = self.run(what, calls)
        for node in calls:
            if obstacle := obstacles.get(node):
                self.reports[node]["errors"].append(f"{what} fails: {obstacle}")
            self.reports[node][key] = "works" if node in obstacles and not obstacle else "fails"

    def close(self) -> None:
        for actor in self._actors.values():
            ray.kill(actor)


def _measure_links(cluster: _EveryNode, healthy: list[Node]) -> None:
    """Time a ring of the nodes, and try NCCL among those that have GPUs."""
    reports = cluster.reports
    store = cluster.run("its store", {healthy[0]: Call(Checkup.open_rendezvous)}).get(healthy[0])
    if store is None:
        return
    ring = {
        n: Call(Checkup.from_neighbour, at, len(healthy), store) for at, n in enumerate(healthy)
    }
    speeds = cluster.run("its link to the others", ring)
    for node in healthy:
        reports[node]["from_neighbour_bytes_per_s"] = speeds.get(node)
    if len(gpus := [node for node in healthy if reports[node]["devices"] != ["cpu"]]) > 1:
        probes = {n: Call(Checkup.try_nccl, at, len(gpus), store) for at, n in enumerate(gpus)}
        cluster.check("nccl", "NCCL between the nodes", probes)
