"""The driver. Its names load on first use, so that the command can start before torch has."""

import importlib
from typing import TYPE_CHECKING, Any

from workers.errors import InputError, RunError

if TYPE_CHECKING:
    from orchestrator.api import evaluate, plan_job, push, quantize, verify
    from orchestrator.cluster.doctor import doctor
    from orchestrator.sharded.model import ShardedModel
    from orchestrator.sharded.owners import BlockError

__all__ = [
    "BlockError",
    "InputError",
    "RunError",
    "ShardedModel",
    "doctor",
    "evaluate",
    "plan_job",
    "push",
    "quantize",
    "verify",
]

_HOMES = {
    "BlockError": "orchestrator.sharded.owners",
    "ShardedModel": "orchestrator.sharded.model",
    "doctor": "orchestrator.cluster.doctor",
    "evaluate": "orchestrator.api",
    "plan_job": "orchestrator.api",
    "push": "orchestrator.api",
    "quantize": "orchestrator.api",
    "verify": "orchestrator.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
