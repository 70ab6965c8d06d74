"""How much memory and how many cores this process may use, and what it has used."""

import ctypes
import os
import resource
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
)
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def free_host_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Free memory, within a container's limit where that is below the machine's."""
    free = psutil.virtual_memory().available
    for limit_file, used_file, stat_file in _CGROUP_FILES:
        try:
            limit = int((cgroup / limit_file).read_text())
            used = int((cgroup / used_file).read_text())
            stat = dict(line.split() for line in (cgroup / stat_file).read_text().splitlines())
        except (OSError, ValueError):  # no such controller, or the limit is "max"
            continue
        page_cache = int(stat.get("inactive_file", 0)) + int(stat.get("active_file", 0))
        free = min(free, limit - used + page_cache)
    return max(free, 0)


def total_host_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The machine's memory, or a container's limit where that is less."""
    total = psutil.virtual_memory().total
    for limit_file, _, _ in _CGROUP_FILES:
        with suppress(OSError, ValueError):  # no such controller, or the limit is "max"
            total = min(total, int((cgroup / limit_file).read_text()))
    return total


def usable_cores() -> int:
    """The cores this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def peak_rss_bytes() -> int:
    """The most resident memory this process has had."""
    status = Path("/proc/self/status")
    if status.exists():  # getrusage would count the parent's peak from before exec
        for line in status.read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def keep_freed_memory() -> None:
    """Have glibc reuse activation-sized blocks instead of faulting in new pages for each.

    This is process-wide, so only processes that Shardline owns call it.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt is not None:
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        mallopt(_M_ARENA_MAX, 2)
