"""What a cluster's autoscaler may add, and asking it for workers. Ray has no call that tells."""

import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import ray
import yaml
from ray.util.placement_group import placement_group, remove_placement_group

from orchestrator.cluster.placement import ResourceRequest
from orchestrator.cluster.ray_compat import is_launching_nodes

_LAUNCHERS_CONFIG = "~/ray_bootstrap_config.yaml"
_ASKING_S = 20  # an autoscaler looks at what is wanted every five seconds


def largest_size() -> Counter[str]:
    """What the node types of its config add up to. Empty if this node has no such config."""
    config = _config()
    most = config.get("max_workers")
    total: Counter[str] = Counter()
    for resource in ("CPU", "GPU"):
        amounts: list[int] = []  # of each node that may be added
        for name, kind in (config.get("available_node_types") or {}).items():
            amount = int((kind.get("resources") or {}).get(resource, 0))
            total[resource] += amount if name == config.get("head_node_type") else 0
            default = 0 if name == config.get("head_node_type") else most or 0
            amounts += [amount] * min(kind.get("max_workers", default), 1 << 16)
        total[resource] += sum(sorted(amounts, reverse=True)[:most])
    return +total


def is_hidden() -> bool:
    """KubeRay's runs in another container, and reads its config from Kubernetes."""
    return "--no-monitor" in os.environ.get("KUBERAY_GEN_RAY_START_CMD", "")


def exists() -> bool:
    return bool(largest_size()) or is_hidden()


def adds_gpus_when_asked(say: Callable[[str], None]) -> bool:
    """For one that is hidden: ask for a GPU, and see whether a node is started."""
    say(f"asking the autoscaler for up to {_ASKING_S} s whether it has GPU nodes")
    deadline = time.monotonic() + _ASKING_S
    asked = demand(ResourceRequest(workers=1, threads=1, gpus=True))
    try:
        while time.monotonic() < deadline:
            if asked.wait(1) or is_launching_nodes():
                return True
    finally:
        remove_placement_group(asked)
    return False


def demand(request: ResourceRequest) -> Any:
    """A placement group, which makes an autoscaler add nodes and ends with this job."""
    bundle = {"CPU": request.threads or 1} | ({"GPU": 1} if request.gpus else {})
    return placement_group([bundle] * (request.workers or 1), strategy="PACK")


def _config() -> dict[str, Any]:
    with suppress(OSError, yaml.YAMLError):
        if (path := _config_path()) is not None:
            config = yaml.safe_load(path.expanduser().read_bytes())
            return config if isinstance(config, dict) else {}
    return {}


def _config_path() -> Path | None:
    """The one that this cluster's monitor was given. A container may not see that process."""
    port = ray.get_runtime_context().gcs_address.rpartition(":")[2]
    for process in psutil.process_iter(["cmdline", "cwd"]):
        words = process.info["cmdline"] or ()
        flags = dict(word.split("=", 1) for word in words if word.startswith("--") and "=" in word)
        is_monitor = any(word.endswith("/monitor.py") for word in words)
        if is_monitor and flags.get("--gcs-address", "").endswith(f":{port}"):
            given = flags.get("--autoscaling-config")
            return Path(process.info["cwd"] or "", os.path.expanduser(given)) if given else None
    return Path(_LAUNCHERS_CONFIG)
