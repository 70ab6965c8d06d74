"""What runs beside one device. Nothing here imports `orchestrator` or Ray."""

from importlib import import_module
from typing import Any

__all__ = ["load_offloaded"]


def __getattr__(name: str) -> Any:
    """It is imported on first use, as it brings torch and transformers."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("workers.model.pretrained"), name)
