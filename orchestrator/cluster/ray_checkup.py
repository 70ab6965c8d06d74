"""A checkup on every node of a cluster."""

from contextlib import closing
from typing import Any

import ray

from orchestrator.base.settings import Resources
from orchestrator.cluster import nodes
from orchestrator.cluster.checkup import Checkup
from orchestrator.cluster.ray_pool import on_ray
from workers.errors import RunError
from workers.storage.file_server import FileServer

_ANSWER_S = 120


def examine_cluster(resources: Resources) -> list[dict[str, Any]]:
    """The actors reserve nothing, so this works beside a running job."""
    timeout = resources.wait or _ANSWER_S
    with on_ray(resources.address, 0):
        found = sorted(nodes.list_nodes(), key=lambda node: (not node.is_drivers, node.host))
        sees_gpus = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
        actor = ray.remote(num_cpus=0, runtime_env=sees_gpus)(Checkup)
        actors = [actor.options(scheduling_strategy=nodes.on_node(n)).remote(n.host) for n in found]
        try:
            reports: list[dict[str, Any]] = [{"host": node.host, "errors": []} for node in found]
            tickets = [each.examine.remote(resources.scratch_dir) for each in actors]
            ray.wait(tickets, num_returns=len(tickets), timeout=timeout)
            for node, report, ticket in zip(found, reports, tickets, strict=True):
                report |= _answer(ticket, report, "it", 0) or {}
                report |= {"node": node.id[:8], "ray_gpus": node.all_gpus}
            sound = [(a, r) for a, r in zip(actors, reports, strict=True) if not r["errors"]]
            _measure_links(sound, timeout)
            return reports
        finally:
            for each in actors:
                ray.kill(each)


def _measure_links(sound: list[tuple[Any, dict[str, Any]]], timeout: float) -> None:
    with closing(FileServer(ray.util.get_node_ip_address())) as server:
        for actor, report in sound:
            ticket = actor.from_driver.remote(server.address)
            speed = _answer(ticket, report, "its link to the driver", timeout)
            report["from_driver_bytes_per_s"] = speed
    if len(sound) < 2:
        return
    first, its = sound[0]
    if (rendezvous := _answer(first.open_rendezvous.remote(), its, "its store", timeout)) is None:
        return
    tickets = [
        a.from_neighbour.remote(at, len(sound), rendezvous) for at, (a, _) in enumerate(sound)
    ]
    ray.wait(tickets, num_returns=len(tickets), timeout=timeout)
    for ticket, (_, report) in zip(tickets, sound, strict=True):
        report["from_neighbour_bytes_per_s"] = _answer(ticket, report, "its link to the others", 0)


def _answer(ticket: Any, report: dict[str, Any], what: str, timeout: float) -> Any:
    try:
        return ray.get(ticket, timeout=max(timeout, 0.1))
    except ray.exceptions.GetTimeoutError:
        report["errors"].append(f"{what} does not answer")
    except (ray.exceptions.RayError, RunError) as error:
        report["errors"].append(f"{what} fails: {str(error).strip().splitlines()[-1]}")
    return None
