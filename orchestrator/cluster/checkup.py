"""What `shardline doctor` asks of one node. It must work where the libraries are broken."""

import hashlib
import platform
import re
import shutil
import tempfile
import time
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import workers
from workers.errors import InputError, RunError, first_line
from workers.io.bucket import Bucket, try_writing
from workers.io.credentials import Credentials
from workers.io.file_server import PIECE_BYTES, FileClient, FileServerAddress, FileService
from workers.runtime.machine import free_host_bytes, usable_cores, why_gpus_are_idle

_LIBRARIES = ("ray", "torch", "transformers", "accelerate", "compressed-tensors", "safetensors")
_PROBE_BYTES = 8 * PIECE_BYTES


class Checkup:
    """The tests of one node. On a cluster, each node runs one as an actor."""

    def __init__(self, host: str = "127.0.0.1") -> None:
        self._host = host
        self._store: Any = None

    def examine(self, scratch: Path | None) -> dict[str, Any]:
        """Return the node's versions, memory, disk and devices, and the `errors` among them."""
        folder = scratch or Path(tempfile.gettempdir())
        existing = next(each for each in (folder, *folder.parents) if each.exists())
        found: dict[str, Any] = {
            "host": self._host,
            "versions": versions(),
            "cores": usable_cores(),
            "free_memory_bytes": free_host_bytes(),
            "scratch": str(folder),
            "free_disk_bytes": shutil.disk_usage(existing).free,
            "gpu_driver": _gpu_driver(),
            "devices": [],
            "pinning": None,
            "errors": [],
        }
        try:
            tempfile.TemporaryFile(dir=existing).close()
        except OSError as error:
            found["errors"].append(f"{existing} is not writable: {error.strerror}")
        try:
            found |= _devices(found["errors"])
        except Exception as error:  # a broken install raises anything
            found["errors"].append(f"the worker's libraries do not load: {error!r}")
        return found

    def from_driver(self, address: FileServerAddress) -> float:
        """Measure the bytes a second on the link that streams the source."""
        link = FileClient(address)
        link.call(FileService.zeros, 0)
        started = time.perf_counter()
        for _ in range(_PROBE_BYTES // PIECE_BYTES):
            link.call(FileService.zeros, PIECE_BYTES)
        return _PROBE_BYTES / (time.perf_counter() - started)

    def try_bucket(
        self, url: str, credentials: Credentials, address: FileServerAddress
    ) -> str | None:
        credentials.install(FileClient(address).bucket_keys)
        return bucket_obstacle(url)

    def try_nccl(self, rank: int, size: int, rendezvous: tuple[str, int]) -> str | None:
        """Return why this node's first GPU cannot exchange tensors with the others', or None."""
        import torch

        return self._channel(rank, size, rendezvous, "nccl").use_nccl(torch.device("cuda", 0))

    def open_rendezvous(self) -> tuple[str, int]:
        from workers.comm.channel import open_store

        self._store, port = open_store(self._host)
        return self._host, port

    def from_neighbour(self, rank: int, size: int, rendezvous: tuple[str, int]) -> float:
        """Measure the bytes a second from the node before this one, as each sends to the next."""
        import torch

        channel = self._channel(rank, size, rendezvous, "checkup")
        for nbytes in (1, _PROBE_BYTES):  # the first round only lines the nodes up
            payload = torch.zeros(nbytes, dtype=torch.uint8)
            started = time.perf_counter()
            channel.exchange({(rank + 1) % size: payload}, [(rank - 1) % size])
        return _PROBE_BYTES / (time.perf_counter() - started)

    def _channel(self, rank: int, size: int, rendezvous: tuple[str, int], name: str) -> Any:
        from workers.comm.channel import Channel, join_store

        return Channel(rank, size, self._store or join_store(*rendezvous), self._host, name)


def versions() -> dict[str, str | None]:
    """Return the versions of Python and the libraries, and a hash of the workers' code."""
    found: dict[str, str | None] = {"python": platform.python_version()}
    for name in _LIBRARIES:
        try:
            found[name] = version(name)
        except PackageNotFoundError:
            found[name] = None
    digest = hashlib.sha256()
    for path in sorted(Path(workers.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return found | {"shardline": digest.hexdigest()[:8]}


def bucket_obstacle(url: str) -> str | None:
    """Return why a run could not write to this bucket from this process, or None if it can."""
    bucket = Bucket(str(url))
    try:
        bucket.objects(Path(".shardline"))
        try_writing(bucket, Path(".shardline"))
    except (InputError, RunError) as error:
        return str(error)
    return None


def _gpu_driver() -> str | None:
    status = Path("/proc/driver/nvidia/version")
    found = re.search(r"\s(\d{3}\.[\d.]+)\s", status.read_text()) if status.exists() else None
    return found and found[1]


def _devices(errors: list[str]) -> dict[str, Any]:
    import torch

    import workers.worker  # noqa: F401
    from workers.runtime.pinning import Pinner, host_slab

    if not torch.cuda.is_available():
        return {"devices": ["cpu"], "idle_gpus": why_gpus_are_idle()}
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    names = [f"{card.name} ({card.total_memory >> 30} GiB)" for card in cards]
    for index in range(len(names)):
        try:  # a driver that is too old, or a GPU that this torch has no code for, fails only now
            float(torch.ones(8, 8, device=f"cuda:{index}").square().sum())
        except RuntimeError as error:
            errors.append(f"GPU {index} cannot compute: {first_line(error)}")
    pinner = Pinner()
    slab = host_slab(_PROBE_BYTES, pinner)
    return {"devices": names, "pinning": pinner.pinned_bytes == slab.nbytes}
