"""What this machine offers a process: memory, cores and GPUs. Importing this imports no torch."""

import ctypes
import glob
import os
import re
import resource
import sys
import unicodedata
from contextlib import suppress
from decimal import Decimal
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from workers.errors import InputError

if TYPE_CHECKING:
    import torch

_PREFIXES = "kmgtp"
_SIZE = re.compile(
    r"\+?((?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:e[+-]?\d{1,2})?)\s*"
    r"(?:([kmgtp])(i?)|(kilo|mega|giga|tera|peta)|(kibi|mebi|gibi|tebi|pebi))?\s*(?:b|bytes?)?"
)
_GROUPING = re.compile(r"(?<=\d)[_ '](?=\d{3}(?!\d))")
_MANY_COMMAS = re.compile(r"\d{1,3}(?:,\d{3}){2,}(?![\d,])")  # no decimal mark comes twice
_CGROUP = Path("/sys/fs/cgroup")
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")
_MEMBERSHIP = Path("/proc/self/cgroup")
_MEMORY_FILES = (
    ("memory.max", "memory.current"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes"),
)
_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def parse_size(value: int | str) -> int:
    """Return the bytes in `20GB` (powers of 1,000), `20 GiB` (powers of 1,024) or a number."""
    text = unicodedata.normalize("NFKC", str(value)).strip().strip("\ufeff\"'").strip().lower()
    text = _GROUPING.sub("", text)
    if _MANY_COMMAS.match(text):
        text = text.replace(",", "")
    match = _SIZE.fullmatch(text)
    if match is None:
        doubt = "a comma may mark decimals or thousands, so " if re.search(r"\d,\d", text) else ""
        raise InputError(
            f"{value!r:.60} is not a size; {doubt}write it like 20GiB, 1.5GB or 500MiB"
        )
    number, letter, binary, decimal_word, binary_word = match.groups()
    prefix = letter or decimal_word or binary_word
    power = _PREFIXES.index(prefix[0]) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary or binary_word else 1000) ** power)


def free_host_bytes() -> int:
    """Return free memory, within a container's or a Slurm job's limit where that is less."""
    free = psutil.virtual_memory().available
    for folder, (limit_file, used_file) in product(_control_groups("memory"), _MEMORY_FILES):
        try:
            limit = int((folder / limit_file).read_text())
            used = int((folder / used_file).read_text())
            stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        except (OSError, ValueError):  # no such controller, or the limit is "max"
            continue
        kinds = ("inactive_file", "active_file")
        page_cache = sum(int(stat.get(f"total_{kind}", stat.get(kind, 0))) for kind in kinds)
        free = min(free, limit - used + page_cache)
    return max(free, 0)


def total_host_bytes() -> int:
    """Return the machine's memory, or a container's or a Slurm job's limit where that is less."""
    total = psutil.virtual_memory().total
    for folder, (limit_file, _) in product(_control_groups("memory"), _MEMORY_FILES):
        with suppress(OSError, ValueError):  # no such controller, or the limit is "max"
            total = min(total, int((folder / limit_file).read_text()))
    return total


def usable_cores() -> int:
    """Count the cores that this process may run on, or that its share of their time comes to."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    for folder, files in product(_control_groups("cpu"), _QUOTA_FILES):
        with suppress(OSError, ValueError):  # no such controller, or the quota is "max"
            quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
            cores = min(cores, max(1, quota // period)) if quota > 0 else cores
    return cores


def peak_rss_bytes() -> int:
    """Return the most resident memory this process has had."""
    status = Path("/proc/self/status")
    if status.exists():  # getrusage would count the parent's peak from before exec
        for line in status.read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def keep_freed_memory() -> None:
    """Have glibc reuse activation-sized blocks instead of faulting in new pages for each.

    Larger ones get huge pages from torch, which fault far less often. This is process-wide, so
    only processes that Shardline owns call it, and they do so before they import torch.
    """
    if _HUGE_PAGES.exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt is not None:
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        mallopt(_M_ARENA_MAX, 2)


def machine_has_gpus() -> bool:
    return bool(glob.glob("/dev/nvidia[0-9]*")) or os.path.exists("/dev/kfd")


def built_for_gpus() -> bool:
    import torch

    return torch.backends.cuda.is_built()


def usable_gpus() -> int:
    import torch

    _refuse_unusable_gpus()
    return torch.cuda.device_count()


def local_device() -> "torch.device":
    """Return the first GPU, or else the CPU. Ray shows each actor only its own GPU."""
    import torch

    _refuse_unusable_gpus()
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def require_gpu(host: str) -> None:
    """Raise if a worker cannot use the cluster's GPU that it holds, which would then be wasted."""
    import torch

    if not torch.cuda.is_available():
        raise InputError(
            f"a worker on {host} was given a GPU that torch cannot use: {_obstacle()}. To run on "
            'CPUs, start Ray with --num-gpus=0, or set CUDA_VISIBLE_DEVICES="" before it starts'
        )


def hide_unusable_gpus() -> None:
    """Hide broken GPUs from a worker process that was given none, so that they do not stop it."""
    import torch

    if torch.cuda.device_count() and not torch.cuda.is_available():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def why_gpus_are_idle() -> str | None:
    """Say why torch cannot use this machine's GPUs. None if it can, or none is visible."""
    import torch

    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return None if hidden or not machine_has_gpus() or torch.cuda.is_available() else _obstacle()


def _control_groups(controller: str) -> list[Path]:
    """List this process's cgroup and all above it, in both versions. Each may set a limit."""
    folders = [_CGROUP, _CGROUP / controller]
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top = _CGROUP / controller if controllers else _CGROUP
            own = Path(name.lstrip("/"))
            folders += [top / each for each in (own, *own.parents)]
    return list(dict.fromkeys(folders))


def _refuse_unusable_gpus() -> None:
    """Raise if torch counts GPUs that it cannot use, as when the driver is too old for it."""
    import torch

    count = torch.cuda.device_count()
    if count and not torch.cuda.is_available():
        gpus = "GPUs" if count > 1 else "GPU"
        raise InputError(
            f"torch finds {count} {gpus} here and cannot use any: {_obstacle()}. "
            'To run on the CPU, set CUDA_VISIBLE_DEVICES=""'
        )


def _obstacle() -> str:
    import torch

    if not built_for_gpus():
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch"
    reason = "torch gives no reason"
    try:
        torch.cuda.init()  # `is_available` warns once at most, while this raises the cause
    except (RuntimeError, AssertionError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
    return (
        f"{reason} (torch {torch.__version__} was built for CUDA {torch.version.cuda}, and "
        "`nvidia-smi` shows the newest that the driver runs). Update the driver, or install a "
        "torch that was built for it"
    )
