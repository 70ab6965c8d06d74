"""A worker: one device, its budgets, its links to the others, and the role it has been given."""

import gc
import logging
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from workers.buffered import BufferedSpillStore
from workers.checkpoint.shards import Shard
from workers.compress import kernels
from workers.cuda.nccl import Nccl
from workers.device import Budget, Facts, fastest_dtype
from workers.durable import checksum
from workers.errors import size
from workers.memory import peak_rss_bytes, usable_cores
from workers.model.local import LocalModel, ModelSpec
from workers.offload import copies
from workers.remote.depot import DepotLink
from workers.remote.outbox import Outbox
from workers.remote.supply import Listing, Supply
from workers.runtime.gpus import local_device, why_gpus_are_idle
from workers.scratch import Scratch
from workers.spill import SpillStore
from workers.timeline import Timeline
from workers.transport import PATIENCE, Channel, join_store, open_store

_LONGEST_CUDA_PHASE_S = 600
log = logging.getLogger("shardline.worker")


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    rank: int
    size: int
    neighbours: int  # workers on this node, itself included
    threads: int | None
    device_memory: int | None
    host_memory: int | None
    scratch: Path
    scratch_is_chosen: bool = True  # else it is the driver's, to be used only where it is seen
    meeting: tuple[str, int] | None  # where rank 0 has opened its store


class Worker:
    """A plain class. Ray wraps it as an actor, or it runs in the driver's own process."""

    outbox: Outbox  # set by `open_outbox`

    def __init__(self, host: str = "127.0.0.1", depot: DepotLink | None = None) -> None:
        self.host, self._depot = host, depot
        self._supplies: dict[Path, Supply] = {}
        self._last_phase = (0.0, time.monotonic())
        self.device = local_device()
        self.copier = copies.copier_for(self.device)
        self.timeline = Timeline()
        self._store: Any = None
        self._role: Any = None
        self._models: list[LocalModel] = []
        self._earlier = _Loading()  # of the models that have been dropped
        self._threads_before = torch.get_num_threads()
        self._notices = _Notices()
        self._started = False

    def open_meeting(self) -> tuple[str, int]:
        self._store, port = open_store(self.host)
        return self.host, port

    def start(self, settings: WorkerSettings) -> Budget:
        self.rank, self.size = settings.rank, settings.size
        self.threads = settings.threads or max(1, usable_cores() // settings.neighbours)
        torch.set_num_threads(self.threads)
        self.budget = Budget.of(
            self.device, settings.neighbours, settings.device_memory, settings.host_memory
        )
        usable = settings.scratch_is_chosen or os.access(settings.scratch, os.W_OK | os.X_OK)
        self._scratch = Scratch(settings.scratch if usable else Path(tempfile.gettempdir()))
        self.scratch = self._scratch.folder
        self._started = True
        log.addHandler(self._notices)
        if reason := why_gpus_are_idle():
            log.warning("the job runs on the CPU, though this machine has a GPU: %s", reason)
        room = self.budget.host_activations
        self.spill = (
            SpillStore(room, self.scratch, self.device)
            if self.copier is None
            else BufferedSpillStore(room, self.scratch, self.copier)
        )
        if self._store is None and settings.meeting is not None:
            self._store = join_store(*settings.meeting)
        self.channel, self.side_channel = (
            Channel(self.rank, self.size, self._store, self.host, name) for name in ("main", "side")
        )
        if self.size > 1 and self.device.type == "cuda":
            nccl = partial(
                Nccl, self._store, self.rank, self.size, self.device, PATIENCE, self.host
            )
            if obstacle := self.channel.speed_up(nccl):
                log.warning(
                    "tensors travel through gloo, which is slower, as NCCL fails: %s", obstacle
                )
        if self.device.type == "cuda" and (obstacle := kernels.obstacle(self.device)):
            log.warning("the solver runs without Triton, and so more slowly: %s", obstacle)
            kernels.do_without()
        return self.budget

    def take_notices(self) -> list[str]:
        messages, self._notices.messages = self._notices.messages, []
        return messages

    def fastest_dtype(self, source: torch.dtype) -> torch.dtype:
        return fastest_dtype(self.device, source)

    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "cpu"

    def facts(self) -> Facts:
        return Facts.of(self.device, self.scratch)

    def open_outbox(self, inbox: Path) -> bool:
        """Results go to this folder of the driver's from now on. Says whether it is in reach."""
        self.outbox = Outbox(inbox, self.scratch, self._depot, self.copier)
        return self.outbox.is_direct

    def is_advancing(self, computing: bool) -> bool:
        """Asked on another thread. A wait for a GPU spins, so there only new phases count."""
        if any(supply.is_downloading for supply in list(self._supplies.values())):
            return True
        charged = sum(list(self.timeline.seconds.values()))
        if charged != self._last_phase[0]:
            self._last_phase = (charged, time.monotonic())
            return True
        stale = time.monotonic() - self._last_phase[1] > _LONGEST_CUDA_PHASE_S
        return computing and not (stale and self.device.type == "cuda")

    def load(self, spec: ModelSpec, share: int = 1, **options: Any) -> LocalModel:
        """A model that may use one `share`-th of the budgets."""
        budget = Budget(self.budget.device // share, self.budget.host // share)
        with self.timeline.phase("load"):
            options["copier"] = self.copier
            if spec.listing is not None:
                options["checkpoint"] = self._supply(spec.listing).checkpoint(spec.decoded)
            self._models.append(LocalModel(spec, self.device, budget, self.scratch, **options))
        return self._models[-1]

    def assign(self, role: Callable[..., Any], *args: Any) -> None:
        """Take up a role, made as `role(worker, *args)`, whose methods `act` then calls."""
        self.spill.clear()
        self._drop_models()
        self._role = role(self, *args)

    def act(self, method: str, *args: Any) -> Any:
        with torch.no_grad():
            return getattr(self._role, method)(*args)

    def copy_tensors(
        self, source: Listing, dtypes: dict[str, torch.dtype], stem: str
    ) -> list[Shard]:
        """Write these tensors of a checkpoint, each in the type given for it."""
        with self.timeline.phase("write"):
            checkpoint, writer = self._supply(source).checkpoint(), self.outbox.writer(stem)
            for key, dtype in dtypes.items():
                writer.add(key, checkpoint.read(key).to(dtype))
            return writer.finish()

    def checksum(self, path: Path) -> str:
        with self.timeline.phase("verify"):
            return checksum(path)

    def summary(self) -> dict[str, Any]:
        """This worker's part of the report."""
        cuda = self.device.type == "cuda"
        notices, (onloaded, waited_s, prefetched) = self.take_notices(), self._loading()
        if onloaded > self.budget.device:
            notices.append(
                f"{size(onloaded)} of weights had to be on the device at once, which is more than "
                f"its budget of {size(self.budget.device)}"
            )
        return {
            "rank": self.rank,
            "device": self.device_name(),
            "threads": self.threads,
            "seconds": {phase: round(s, 3) for phase, s in self.timeline.seconds.items()},
            "spans": self.timeline.spans(),
            "device_budget_bytes": self.budget.device,
            "host_budget_bytes": self.budget.host,
            "peak_rss_bytes": peak_rss_bytes(),
            "peak_cuda_bytes": torch.cuda.max_memory_allocated(self.device) if cuda else None,
            "peak_onloaded_bytes": onloaded,
            "peak_activation_bytes": self.spill.peak_bytes,
            "spilled_bytes": self.spill.spilled_bytes,
            "sent_bytes": self.channel.sent_bytes + self.side_channel.sent_bytes,
            "source_bytes": dict(sum((s.read_bytes for s in self._supplies.values()), Counter())),
            "pinned_bytes": self.copier and self.copier.pinner.pinned_bytes,
            "stalled_seconds": self.copier and self.copier.lanes.stalled_seconds(),
            "waited_for_weights_seconds": round(waited_s, 3),
            "transport": "nccl" if self.channel.is_direct else "gloo",
            "prefetched": prefetched,
            "notices": notices,
        }

    def close(self) -> None:
        """Leave the process as it was found: it may be the caller's own."""
        torch.set_num_threads(self._threads_before)
        log.removeHandler(self._notices)
        for model in self._models:
            model.dispatch.prefetcher.drop()
        self._role, self._models = None, []
        if self._started:
            self.spill.clear()
            self._scratch.remove()

    def _loading(self) -> "_Loading":
        peak, waited_s, hits = self._earlier
        for dispatch in (model.dispatch for model in self._models):
            peak = max(peak, dispatch.peak_bytes)
            waited_s += dispatch.prefetcher.waited_s
            hits += dispatch.prefetcher.hits
        return _Loading(peak, waited_s, hits)

    def _drop_models(self) -> None:
        """Each holds a block or two of pinned slabs, and its hooks and modules form cycles."""
        self._role = None
        if self._models:
            self._earlier = self._loading()
            while self._models:
                self._models.pop().dispatch.prefetcher.drop()
            gc.collect()

    def _supply(self, listing: Listing) -> Supply:
        known = self._supplies.get(listing.folder)
        if known is None or known.listing.stamps != listing.stamps:
            self._supplies[listing.folder] = Supply(listing, self._depot, self.scratch)
        return self._supplies[listing.folder]


class _Loading(NamedTuple):
    peak_bytes: int = 0
    waited_s: float = 0
    hits: int = 0


class _Notices(logging.Handler):
    """Keeps this package's warnings for the report, as an actor's own log reaches no one."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())
