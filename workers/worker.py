"""A worker: one device, its budgets, its links to the others, and the role it has been given."""

import logging
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from workers.comm.channel import Channel, join_store, open_store
from workers.comm.group import Group
from workers.compress import kernels
from workers.context import WAYS, WorkerContext
from workers.errors import RunError, is_disk_full, size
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
from workers.runtime.machine import local_device, peak_rss_bytes, usable_cores, why_gpus_are_idle
from workers.runtime.scratch import Scratch
from workers.runtime.timeline import Timeline
from workers.steps.writer import copy_tensors

_LONGEST_CUDA_PHASE_S = 600
log = logging.getLogger("shardline.worker")


def summary_of(context: WorkerContext, group: Group, threads: int) -> dict[str, Any]:
    context.tally_models()
    device = context.device
    budget = context.budget
    store = context.activations
    copier = context.copier
    cuda = device.type == "cuda"
    notices = []
    if context.peak_weight_bytes > budget.device:
        notices.append(
            f"{size(context.peak_weight_bytes)} of weights had to be on the device at once, which "
            f"is more than its budget of {size(budget.device)}"
        )
    waited = context.idle.seconds / context.busy_seconds if context.busy_seconds else 0.0
    return {
        "rank": group.rank,
        "device": torch.cuda.get_device_name(device) if cuda else "cpu",
        "threads": threads,
        "seconds": {phase: round(s, 3) for phase, s in context.timeline.seconds.items()},
        "spans": context.timeline.spans(),
        "device_budget_bytes": budget.device,
        "host_budget_bytes": budget.host,
        "peak_rss_bytes": peak_rss_bytes(),
        "peak_cuda_bytes": torch.cuda.max_memory_allocated(device) if cuda else None,
        "peak_onloaded_bytes": context.peak_weight_bytes,
        "peak_device_activation_bytes": store.peak_bytes["device"],
        "peak_activation_bytes": store.peak_bytes["host"],
        "spilled_bytes": store.tiers.moved["to_disk"],
        "recomputed_bytes": store.dropped_bytes,
        "sent_bytes": context.moved["sent"],
        "source_bytes": dict(
            sum((s.read_bytes for s in context.source_readers.values()), Counter())
        ),
        "traffic": [
            {"block": block, **{way: moved[way] for way in WAYS}}
            for block, moved in sorted(context.traffic.items())
        ],
        "device_waited_share": round(min(waited, 1.0), 4),
        "pinned_bytes": copier and copier.pinner.peak_pinned_bytes,
        "pinned_live_bytes": copier and copier.pinner.peak_live_bytes,
        "pageable_bytes": copier and copier.pinner.pageable_bytes,
        "stalled_seconds": copier and copier.streams.stalled_seconds(),
        "waited_for_weights_seconds": round(context.weights_waited_s, 3),
        "transport": "nccl" if group.channel.is_direct else "gloo",
        "prefetched": context.prefetch_hits,
        "notices": notices,
    }


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    rank: int
    size: int
    neighbours: int  # workers on this node, itself included
    threads: int | None
    most_threads: int | None = None  # if `threads` is None
    device_memory: int | None
    host_memory: int | None
    scratch: Path
    scratch_is_chosen: bool = True  # else it is the driver's, to be used only where it is seen
    rendezvous: tuple[str, int] | None  # where rank 0 has opened its store


class Worker:
    """A plain class. Ray wraps it as an actor, or it runs in the driver's own process."""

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
        self._threads_before = torch.get_num_threads()
        self._notices = _Notices()
        self._started = False

    def open_rendezvous(self) -> tuple[str, int]:
        self._store, port = open_store(self.host)
        return self.host, port

    def connect(self, settings: WorkerSettings) -> bool:
        """Join the other workers by gloo. Returns whether this worker has a GPU."""
        if self._store is None and settings.rendezvous is not None:
            self._store = join_store(*settings.rendezvous)
        channel = Channel(settings.rank, settings.size, self._store, self.host, "main")
        self.group = Group(channel, self.device, self.timeline)
        return self.device.type == "cuda"

    def use_nccl(self, ranks: list[int]) -> str | None:
        """Make an NCCL communicator with these workers. Returns why not, if NCCL fails."""
        return self.group.subgroup(ranks).channel.use_nccl(self.device)

    def start(self, settings: WorkerSettings) -> Budget:
        """Take the budgets. Call it after `connect` and `use_nccl`, as NCCL takes GPU memory."""
        share = max(1, usable_cores() // settings.neighbours)
        self.threads = settings.threads or min(share, settings.most_threads or share)
        torch.set_num_threads(self.threads)
        log.addHandler(self._notices)
        if not self.on_cpu and (reason := why_gpus_are_idle()):
            log.warning("the job runs on the CPU, though this machine has a GPU: %s", reason)
        with full_precision():  # or the kernels would be compared with TF32
            obstacle = kernels.is_wanted(self.device) and kernels.obstacle(self.device)
        if obstacle:
            log.warning("the solver runs without Triton, and so more slowly: %s", obstacle)
            kernels.do_without()
        budget = Budget.of(
            self.device, settings.neighbours, settings.device_memory, settings.host_memory
        )
        usable = settings.scratch_is_chosen or os.access(settings.scratch, os.W_OK | os.X_OK)
        self._scratch = Scratch(settings.scratch if usable else Path(tempfile.gettempdir()))
        if (copier := copies.copier_for(self.device)) is not None:
            copier.pinner.share_node(settings.neighbours)
        self.context = WorkerContext(
            self.device,
            copier,
            budget,
            self._scratch.folder,
            self.timeline,
            self._file_client,
            self.group.channel.moved,
        )
        self._started = True
        return budget

    def take_notices(self) -> list[str]:
        messages = self._notices.messages
        self._notices.messages = []
        return messages

    def fastest_dtype(self, source: torch.dtype) -> torch.dtype:
        return fastest_dtype(self.device, source)

    def facts(self) -> NodeFacts:
        return NodeFacts.of(self.device, self.context.scratch)

    def take_credentials(self, credentials: Credentials) -> None:
        assert self._file_client is not None
        credentials.install(self._file_client.bucket_keys)

    def open_uploader(self, inbox: Path, bucket: Bucket | None) -> bool:
        """Results go to this folder or bucket from now on. Says whether it is in reach."""
        context = self.context
        if bucket is None:
            context.uploader = ShardUploader(
                inbox, context.scratch, self._file_client, context.copier
            )
        else:
            context.uploader = BucketUploader(bucket, inbox, context.scratch, context.copier)
        return context.uploader.is_direct

    def is_advancing(self, computing: bool) -> bool:
        """Asked on another thread. A wait for a GPU spins, so there only new phases count."""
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
            return copy_tensors(self.context, source, dtypes, stem)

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
        """This worker's part of the report."""
        summary = summary_of(self.context, self.group, self.threads)
        summary["notices"][:0] = self.take_notices()
        return summary

    def close(self) -> None:
        """Leave the process as it was found: it may be the caller's own."""
        torch.set_num_threads(self._threads_before)
        log.removeHandler(self._notices)
        self._role = None
        if self._started:
            self.context.close()
            self._scratch.remove()


class _Notices(logging.Handler):
    """Keeps this package's warnings for the report, as an actor's own log reaches no one."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())
