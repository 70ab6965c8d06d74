"""A worker: one device, its budgets, its links to the others, and the role it has been given."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from logging.handlers import QueueHandler
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch

from workers.comm.channel import Channel, join_store, open_store
from workers.comm.group import Group
from workers.compress import kernels
from workers.context import WorkerContext
from workers.errors import RunError, is_disk_full
from workers.formats.shards import BucketUploader, Shard, ShardUploader
from workers.formats.source_reader import Listing
from workers.io.bucket import Bucket
from workers.io.credentials import Credentials
from workers.io.file_server import FileClient
from workers.io.remote_folder import is_waiting
from workers.io.store import Stamp, checksum, checksums, stamp_of
from workers.runtime import copies
from workers.runtime.call import Call, Result
from workers.runtime.device import Budget, NodeFacts, fastest_dtype, full_precision
from workers.runtime.machine import local_device, usable_cores, why_gpus_are_idle
from workers.runtime.scratch import Scratch
from workers.runtime.timeline import Timeline

_LONGEST_CUDA_PHASE_S = 600
log = logging.getLogger("shardline.worker")


class Worker:
    """What the driver calls. Ray wraps it as an actor, or it runs in the driver's own process."""

    def __init__(
        self, host: str = "127.0.0.1", file_client: FileClient | None = None, on_cpu: bool = False
    ) -> None:
        self.host = host
        self.on_cpu = on_cpu
        self.device = torch.device("cpu") if on_cpu else local_device()
        self.timeline = Timeline()
        self._file_client = file_client
        self._last_phase = (0.0, time.monotonic())
        self._store: Any = None
        self._role: Any = None
        self._warnings: SimpleQueue[logging.LogRecord] = SimpleQueue()
        self._cleanup = ExitStack()

    def open_rendezvous(self) -> tuple[str, int]:
        """On rank 0: open the store at which the workers meet, and return its host and port."""
        self._store, port = open_store(self.host)
        return self.host, port

    def connect(self, rank: int, size: int, rendezvous: tuple[str, int] | None) -> bool:
        """Join the other workers by gloo. Returns whether this worker has a GPU."""
        if self._store is None and rendezvous is not None:
            self._store = join_store(*rendezvous)
        channel = Channel(rank, size, self._store, self.host, "main")
        self.group = Group(channel, self.device, self.timeline)
        return self.device.type == "cuda"

    def use_nccl(self, ranks: list[int]) -> str | None:
        """Make an NCCL communicator with these workers. Returns why not, if NCCL fails."""
        return self.group.subgroup(ranks).channel.use_nccl(self.device)

    def start(
        self,
        *,
        neighbours: int,  # the workers on this node, itself included
        threads: int | None,  # by default its share of the cores, up to `most_threads`
        most_threads: int | None,
        device_memory: int | None,
        host_memory: int | None,
        scratch: Path | None,  # by default `drivers_scratch`, if this node can write there
        drivers_scratch: Path,
    ) -> Budget:
        """Take the budgets. Call it after `connect` and `use_nccl`, as NCCL takes GPU memory."""
        share = max(1, usable_cores() // neighbours)
        self.threads = threads or min(share, most_threads or share)
        self._cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(self.threads)
        handler = QueueHandler(self._warnings)
        handler.setLevel(logging.WARNING)
        log.addHandler(handler)
        self._cleanup.callback(log.removeHandler, handler)
        if not self.on_cpu and (reason := why_gpus_are_idle()):
            log.warning("the job runs on the CPU, though this machine has a GPU: %s", reason)
        with full_precision():  # or the kernels would be compared with TF32
            obstacle = kernels.is_wanted(self.device) and kernels.obstacle(self.device)
        if obstacle:
            log.warning("the solver runs without Triton, and so more slowly: %s", obstacle)
            kernels.do_without()
        budget = Budget.of(self.device, neighbours, device_memory, host_memory)
        if scratch is None and os.access(drivers_scratch, os.W_OK | os.X_OK):
            scratch = drivers_scratch
        folder = self._cleanup.enter_context(Scratch(scratch))
        if (copier := copies.copier_for(self.device)) is not None:
            copier.pinner.share_node(neighbours)
        moved = self.group.channel.moved
        self.context = WorkerContext(
            self.device, copier, budget, folder, self.timeline, self._file_client, moved
        )
        self._cleanup.callback(self.context.close)
        return budget

    def take_notices(self) -> list[str]:
        """Return the warnings logged since the last call, as an actor's own log reaches no one."""
        return [self._warnings.get().message for _ in range(self._warnings.qsize())]

    def fastest_dtype(self, source: torch.dtype) -> torch.dtype:
        return fastest_dtype(self.device, source)

    def facts(self) -> NodeFacts:
        return NodeFacts.of(self.device, self.context.scratch)

    def take_credentials(self, credentials: Credentials) -> None:
        assert self._file_client is not None
        credentials.install(self._file_client.bucket_keys)

    def open_uploader(self, inbox: Path, bucket: Bucket | None) -> bool:
        """Send results to this folder or bucket from now on. Returns whether it is in reach."""
        context = self.context
        if bucket is None:
            context.uploader = ShardUploader(
                inbox, context.scratch, self._file_client, context.copier
            )
        else:
            context.uploader = BucketUploader(bucket, inbox, context.scratch, context.copier)
        return context.uploader.is_direct

    def is_advancing(self, computing: bool) -> bool:
        """Tell the heartbeat's thread whether work goes on, given whether the CPU is `computing`.

        A wait for a GPU spins, so there the CPU counts only for a while after the last new phase.
        """
        if is_waiting():
            return True
        charged = sum(list(self.timeline.seconds.values()))
        if charged != self._last_phase[0]:
            self._last_phase = (charged, time.monotonic())
            return True
        stale = time.monotonic() - self._last_phase[1] > _LONGEST_CUDA_PHASE_S
        return computing and not (stale and self.device.type == "cuda")

    def assign(self, role: Callable[..., Any], args: Any, kwargs: Any) -> None:
        """Take up a role, which is made from the context, the group and these arguments."""
        self._role = None
        self.context.reset()
        self._role = role(self.context, self.group, *args, **kwargs)

    def act(self, call: Call[Any, Result]) -> Result:
        """Make a call on the role."""
        is_callers = getattr(self._role, "runs_callers_code", False)
        with torch.no_grad(), nullcontext() if is_callers else full_precision():
            try:
                return call.on(self._role)
            except OSError as error:
                if not is_disk_full(error):
                    raise
                path = error.filename or self.context.scratch  # new workers would get no further
                raise RunError(f"cannot write {path} on {self.host}: {error.strerror}") from None

    def copy_tensors(
        self, source: Listing, dtypes: dict[str, torch.dtype], stem: str
    ) -> list[Shard]:
        """Write these tensors of a checkpoint, each in the type given for it."""
        with self.timeline.phase("write"):
            checkpoint = self.context.source_reader(source).checkpoint()
            writer = self.context.uploader.writer(stem)
            for key, dtype in dtypes.items():
                writer.add(key, checkpoint.read(key).to(dtype))
            return writer.finish()

    def sees(self, stamps: dict[Path, Stamp | None]) -> set[Path]:
        """Return those of the driver's files that this node has as the very same files.

        One without a stamp is not on the driver's disk but in the bucket, which every node sees.
        """
        return {path for path, stamp in stamps.items() if stamp_of(path) == stamp}

    def checksums(self, paths: list[Path]) -> list[str]:
        """Return the SHA-256 of each of a few files that this worker `sees`."""

        def checksum_of(path: Path) -> str:
            return checksum(path) if path.exists() else self.context.uploader.store.checksum(path)

        with self.timeline.phase("verify"):
            return checksums(paths, checksum_of)

    def summary(self) -> dict[str, Any]:
        """Return this worker's part of the report."""
        figures = self.context.summary()
        figures["notices"][:0] = self.take_notices()
        transport = "nccl" if self.group.channel.is_direct else "gloo"
        return {"rank": self.group.rank, "threads": self.threads, "transport": transport, **figures}

    def close(self) -> None:
        """Leave the process as it was found, as it may be the caller's own."""
        self._role = None
        self._cleanup.close()
