"""`doctor`: whether a cluster is fit to run on."""

from contextlib import closing
from typing import Any

from orchestrator.base.settings import Resources, bucket_url, flags_as_settings, refuse_addresses
from orchestrator.cluster.checkup import Checkup, bucket_obstacle, versions
from workers.errors import InputError, size
from workers.io.file_server import FileServer

_OPTIONAL_ROWS = {"driver": "gpu_driver", "NCCL": "nccl", "bucket": "bucket"}
_SLOW_SHARE = 0.25  # of the median link speed


def doctor(**options: Any) -> dict[str, Any]:
    """Check whether a cluster, or this machine, is fit to run on.

    Args:
        **options: These keywords, which are as the flags of `shardline doctor`.
            address: A Ray cluster, as `auto` or HOST:PORT. By default it is RAY_ADDRESS, and
                without that only this machine is checked.
            scratch_dir: The folder that each node must be able to spill to.
            out: A bucket, as `s3://`, `gs://` or `az://`, that each node must be able to write.
            wait: The seconds to wait for each answer of a node, by default 120.

    Returns:
        The state of each of the `nodes`, the `problems` that would stop a run, and `notices`.
    """
    refuse_addresses(options, buckets=True)
    settings = flags_as_settings(options)
    url = bucket_url(out := settings.pop("out", None))
    if out is not None and url is None:
        raise InputError(f"doctor's --out is a bucket, as s3://, gs:// or az://, and not {out}")
    resources = Resources.parse(settings)
    obstacle = url and bucket_obstacle(url)
    if resources.address is not None:
        from orchestrator.cluster.ray_checkup import examine_cluster

        nodes = examine_cluster(resources, None if obstacle else url)
    else:
        checkup = Checkup()
        with closing(FileServer("127.0.0.1")) as server:
            speed = {"from_driver_bytes_per_s": checkup.from_driver(server.address)}
        nodes = [checkup.examine(resources.scratch_dir) | speed]
        nodes[0] |= {"bucket": obstacle or "works"} if url else {}
    problems = ([obstacle] if obstacle else []) + _problems(nodes)
    return {"nodes": nodes, "problems": problems, "notices": _notices(nodes)}


def describe(result: dict[str, Any]) -> str:
    """Render the result of `doctor` as the command prints it."""
    lines = []
    for node in result["nodes"]:
        lines.append(_name(node))
        if "versions" not in node:
            continue
        speeds = {whom: node.get(f"from_{whom}_bytes_per_s") for whom in ("driver", "neighbour")}
        pinning = {True: "works", False: "fails", None: "not needed without a GPU"}
        rows = {
            "versions": ", ".join(f"{k} {v or 'missing'}" for k, v in node["versions"].items()),
            "devices": f"{', '.join(node['devices']) or 'unknown'}; {node['cores']} cores",
            "memory": f"{size(node['free_memory_bytes'])} free",
            "pinning": pinning[node["pinning"]],
            "disk": f"{size(node['free_disk_bytes'])} free in {node['scratch']}",
            "link": "; ".join(f"{size(v)}/s from the {k}" for k, v in speeds.items() if v)
            or "none",
        }
        rows |= {label: node[key] for label, key in _OPTIONAL_ROWS.items() if node.get(key)}
        lines += [f"  {label:<10}{text}" for label, text in rows.items()]
    lines += [f"warning: {notice}" for notice in result["notices"]]
    lines += [f"problem: {problem}" for problem in result["problems"]]
    return "\n".join(lines + ([] if result["problems"] else ["fit to run"]))


def _problems(nodes: list[dict[str, Any]]) -> list[str]:
    drivers = versions()
    found = []
    for node in nodes:
        problems = list(node["errors"])
        for name, theirs in node.get("versions", {}).items():
            if _release(name, theirs) != _release(name, drivers[name]):
                problems.append(
                    f"{name} is {theirs or 'missing'}, and the driver has {drivers[name]}"
                )
        if node.get("ray_gpus") and node.get("devices") == ["cpu"]:
            problems.append(f"Ray counts {node['ray_gpus']} GPUs, and torch sees none")
        if node.get("idle_gpus"):
            problems.append(f"torch cannot use its GPUs: {node['idle_gpus']}")
        found += [f"{_name(node)}: {each}" for each in problems]
    return found


def _release(name: str, version: str | None) -> str | None:
    """Return the part of a version that must match: not torch's build, nor Python's patch."""
    if version is None:
        return None
    return version.rpartition(".")[0] if name == "python" else version.partition("+")[0]


def _notices(nodes: list[dict[str, Any]]) -> list[str]:
    found = [
        f"{_name(node)}: memory cannot be pinned, so weights copy more slowly"
        for node in nodes
        if node.get("pinning") is False
    ]
    if len(kinds := {each for node in nodes for each in node.get("devices", ())} - {"cpu"}) > 1:
        found.append(f"the GPUs differ, and the slowest sets the pace: {', '.join(sorted(kinds))}")
    if len(drivers := set(filter(None, (node.get("gpu_driver") for node in nodes)))) > 1:
        found.append(f"the GPU drivers differ: {', '.join(sorted(drivers))}")
    key = "from_neighbour_bytes_per_s"
    speeds = sorted(node[key] for node in nodes if node.get(key))
    return found + [
        f"{_name(node)}: its link is much slower than the others'"
        for node in nodes
        if node.get(key) and node[key] < _SLOW_SHARE * speeds[len(speeds) // 2]
    ]


def _name(node: dict[str, Any]) -> str:
    return f"node {node['host']}" + (f" ({node['node']})" if "node" in node else "")
