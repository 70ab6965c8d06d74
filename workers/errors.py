"""The two kinds of failure that Shardline explains to its user."""

from collections.abc import Iterable


class InputError(ValueError):
    """The job is refused as given. The command exits with status 2."""


class RunError(RuntimeError):
    """The job started and cannot go on. The command exits with status 1."""


class WorkerLost(RunError):
    """A worker's process has ended."""


def some(names: Iterable[str], limit: int = 4) -> str:
    """List the first few names for a message, and count the rest."""
    listed = list(names)
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more


def size(nbytes: float) -> str:
    """A byte count as people read it."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"
