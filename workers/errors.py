"""The two kinds of failure that Shardline explains to its user, and helpers for messages."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """The job is refused as given. The command exits with status 2."""


class Correctable(InputError):
    """A refusal that other flags would get past. The command prints itself with those."""

    def __init__(self, message: str, flags: dict[str, object] | None = None) -> None:
        super().__init__(message)
        self.flags = flags or {}  # their values; False for a switch that must go


class RunError(RuntimeError):
    """The job started and cannot go on. The command exits with status 1."""


class WorkerLost(RunError):
    """A worker's process has ended or hangs, or the link to it is broken."""


class WorkerCrashed(RunError):
    """A worker raised what Shardline did not foresee, such as a fault of its device."""


class ClusterLost(RunError):
    """The head of the cluster no longer answers."""


class OutOfMemory(RunError):
    """A worker could not allocate what it needed."""

    @staticmethod
    def of(error: BaseException) -> "OutOfMemory":
        return OutOfMemory(f"a worker ran out of memory: {str(error) or type(error).__name__}")


class SnapshotLost(RunError):
    """Saved activations are damaged, so they have to be computed again."""


class GuidanceLost(RunError):
    """What a sweep saved is damaged, so the sweep has to be made again."""


class SourceChanged(RunError):
    """A file of the source is no longer the version that the run began with."""


def is_disk_full(error: BaseException) -> bool:
    # safetensors and a worker's own messages give the system's words, and no number.
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA's own allocator has a class for it; its libraries and the CPU's just say so.
    signs = ("out of memory", "can't allocate memory", "cannot allocate memory", "_alloc_failed")
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    ours = isinstance(error, RunError | InputError)
    return not ours and any(sign in str(error).lower() for sign in signs)


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), repr(error))


def some(names: Iterable[str], limit: int = 4) -> str:
    """List the first few names for a message, and count the rest."""
    listed = list(names)
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more


def size(nbytes: float) -> str:
    """Format a number of bytes for people, such as `1.5 GiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


@contextmanager
def refusing() -> Iterator[None]:
    """Turn a `RunError` into an `InputError`, around code that runs before any work."""
    try:
        yield
    except RunError as error:
        raise InputError(str(error)) from None
