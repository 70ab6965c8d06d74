"""The driver. Its names load on first use, so that the command can start before torch has."""

import importlib
from typing import TYPE_CHECKING, Any

from workers.errors import InputError, RunError

if TYPE_CHECKING:
    from orchestrator.evaluation import evaluate
    from orchestrator.export.verify import verify
    from orchestrator.job import quantize
    from orchestrator.sharded import ShardedModel

__all__ = ["InputError", "RunError", "ShardedModel", "evaluate", "quantize", "verify"]

_HOMES = {
    "ShardedModel": "orchestrator.sharded",
    "evaluate": "orchestrator.evaluation",
    "quantize": "orchestrator.job",
    "verify": "orchestrator.export.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
