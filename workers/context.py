"""What one worker has to work with: its device, memory, files and clock."""

import gc
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from workers.errors import size
from workers.formats.shards import ShardUploader
from workers.formats.source_reader import Listing, SourceReader
from workers.io.file_server import FileClient, FileService
from workers.model.local import LocalModel, ModelSpec
from workers.runtime.activations import ActivationStore, Tiers
from workers.runtime.copies import Copier, IdleMeter
from workers.runtime.device import Budget
from workers.runtime.machine import peak_rss_bytes
from workers.runtime.timeline import Timeline

WAYS = ("to_device", "to_host", "to_disk", "from_disk", "sent")
Model = TypeVar("Model", bound=LocalModel)


@dataclass(eq=False, repr=False)
class WorkerContext:
    """The device, memory and files that a worker's roles share, with figures on their use."""

    device: torch.device
    copier: Copier | None  # None if the device is the host
    budget: Budget
    scratch: Path
    timeline: Timeline
    file_client: FileClient | None  # None in the driver's own process
    moved: Counter[str]  # the bytes of the worker's links and files, by `WAYS`
    uploader: ShardUploader = field(init=False)  # set once the driver has named its folder
    on_report: Callable[[Any], None] = field(init=False)  # set by a driver in this process

    def __post_init__(self) -> None:
        copier = self.copier
        self.idle = IdleMeter(copier.streams if copier and self.device.type == "cuda" else None)
        self.timeline.on_wait = self.idle.waiting
        tiers = Tiers(self.scratch, copier, self.idle)
        self.activations = ActivationStore(tiers, self.budget.host_activations)
        self.source_readers: dict[Path, SourceReader] = {}
        self._models: list[LocalModel] = []
        self._traffic: dict[int, Counter[str]] = defaultdict(Counter)  # by block
        self._busy_seconds = 0.0  # on those blocks
        self._peak_weight_bytes = 0
        self._weights_waited_s = 0.0
        self._prefetch_hits = 0

    def load(self, spec: ModelSpec, share: int = 1, **options: Any) -> LocalModel:
        """Build a model that may use one `share`-th of the budgets."""
        return self.load_as(LocalModel, spec, share, **options)

    def load_as(self, kind: type[Model], spec: ModelSpec, share: int = 1, **options: Any) -> Model:
        budget = Budget(self.budget.device // share, self.budget.host // share)
        with self.timeline.phase("load"):
            options["checkpoint"] = self.source_reader(spec.listing).checkpoint(spec.decoded)
            model = kind(
                spec, self.device, budget, self.scratch, self.timeline, self.copier, **options
            )
        self._models.append(model)
        return model

    def source_reader(self, listing: Listing) -> SourceReader:
        reader = self.source_readers.get(listing.folder)
        if reader is None or reader.listing.stamps != listing.stamps:
            reader = SourceReader(listing, self.file_client, self.scratch)
            self.source_readers[listing.folder] = reader
        reader.listing = listing  # the same files may now be seen through other views
        return reader

    def report(self, message: Any) -> None:
        """Give the driver a message of plain data in the middle of a call, from any thread."""
        if self.file_client is None:
            self.on_report(message)
        else:
            self.file_client.call(FileService.report, message)

    def keep_on_device(self, nbytes: int) -> None:
        """Let so many bytes of activations stay on the device, where that is not the host."""
        self.activations.budgets["device"] = 0 if self.copier is None else nbytes

    @contextmanager
    def counting(self, block: int) -> Iterator[None]:
        """Charge the bytes that move meanwhile to this block, and time the device's waits."""
        before = self._totals()
        started = time.perf_counter()
        with self.idle.measuring():
            yield
        self._busy_seconds += time.perf_counter() - started
        self._traffic[block] += self._totals() - before

    def summary(self) -> dict[str, Any]:
        """Return the report's figures on this worker's time, memory and traffic."""
        self._tally_models()
        budget, store, copier = self.budget, self.activations, self.copier
        cuda = self.device.type == "cuda"
        notices = []
        if self._peak_weight_bytes > budget.device:
            notices.append(
                f"{size(self._peak_weight_bytes)} of weights had to be on the device at once, "
                f"which is more than its budget of {size(budget.device)}"
            )
        waited = self.idle.seconds / self._busy_seconds if self._busy_seconds else 0.0
        read = sum((reader.read_bytes for reader in self.source_readers.values()), Counter())
        return {
            "device": torch.cuda.get_device_name(self.device) if cuda else "cpu",
            "seconds": {phase: round(s, 3) for phase, s in self.timeline.seconds.items()},
            "spans": self.timeline.spans(),
            "device_budget_bytes": budget.device,
            "host_budget_bytes": budget.host,
            "peak_rss_bytes": peak_rss_bytes(),
            "peak_cuda_bytes": torch.cuda.max_memory_allocated(self.device) if cuda else None,
            "peak_onloaded_bytes": self._peak_weight_bytes,
            "peak_device_activation_bytes": store.peak_bytes["device"],
            "peak_activation_bytes": store.peak_bytes["host"],
            "spilled_bytes": store.tiers.moved["to_disk"],
            "recomputed_bytes": store.dropped_bytes,
            "sent_bytes": self.moved["sent"],
            "source_bytes": dict(read),
            "traffic": [
                {"block": block, **{way: moved[way] for way in WAYS}}
                for block, moved in sorted(self._traffic.items())
            ],
            "device_waited_share": round(min(waited, 1.0), 4),
            "pinned_bytes": copier and copier.pinner.peak_pinned_bytes,
            "pinned_live_bytes": copier and copier.pinner.peak_live_bytes,
            "pageable_bytes": copier and copier.pinner.pageable_bytes,
            "stalled_seconds": copier and copier.streams.stalled_seconds(),
            "waited_for_weights_seconds": round(self._weights_waited_s, 3),
            "prefetched": self._prefetch_hits,
            "notices": notices,
        }

    def reset(self) -> None:
        """Drop what the last role held."""
        had_models = bool(self._models)
        self._drop()
        if had_models:
            gc.collect()  # hooks and modules form cycles, which hold weights

    def close(self) -> None:
        self._drop()
        for reader in self.source_readers.values():
            reader.close()
        if hasattr(self, "uploader"):
            self.uploader.close()

    def _drop(self) -> None:
        self.activations.clear()
        self.keep_on_device(0)
        self._tally_models()
        for reader in self.source_readers.values():
            reader.release()
        while self._models:
            self._models.pop().dispatch.prefetcher.drop()

    def _tally_models(self) -> None:
        """Add the models' figures on loading weights to the worker's, which outlast them."""
        for dispatch in (model.dispatch for model in self._models):
            self._peak_weight_bytes = max(self._peak_weight_bytes, dispatch.peak_bytes)
            self._weights_waited_s += dispatch.prefetcher.waited_s
            self._prefetch_hits += dispatch.prefetcher.hits
            dispatch.prefetcher.waited_s = dispatch.prefetcher.hits = 0

    def _totals(self) -> Counter[str]:
        totals = self.moved + self.activations.tiers.moved
        for source_reader in self.source_readers.values():
            totals["from_disk"] += source_reader.read_bytes.total()
        return totals if self.copier is None else totals + self.copier.moved
