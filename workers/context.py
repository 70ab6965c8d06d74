"""What one worker has to work with: its device, memory, files and clock."""

import gc
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch

from workers.formats.shards import ShardUploader
from workers.formats.source_reader import Listing, SourceReader
from workers.io.file_server import FileClient, FileService
from workers.model.local import LocalModel, ModelSpec
from workers.runtime.activations import ActivationStore, Tiers
from workers.runtime.copies import Copier, IdleMeter
from workers.runtime.device import Budget
from workers.runtime.timeline import Timeline

WAYS = ("to_device", "to_host", "to_disk", "from_disk", "sent")
Model = TypeVar("Model", bound=LocalModel)


class WorkerContext:
    uploader: ShardUploader  # set once the driver has named its folder
    on_report: Callable[[Any], None]  # set by a driver that is in this process, while it listens

    def __init__(
        self,
        device: torch.device,
        copier: Copier | None,
        budget: Budget,
        scratch: Path,
        timeline: Timeline,
        file_client: FileClient | None,
        moved: Counter[str],
    ) -> None:
        """`moved` counts the bytes of the worker's links and files, by `WAYS`."""
        self.device = device
        self.copier = copier
        self.budget = budget
        self.scratch = scratch
        self.timeline = timeline
        self.moved = moved
        self.idle = IdleMeter(copier.streams if copier and device.type == "cuda" else None)
        timeline.on_wait = self.idle.waiting
        tiers = Tiers(scratch, copier, self.idle)
        self.activations = ActivationStore(tiers, budget.host_activations)
        self.source_readers: dict[Path, SourceReader] = {}
        self.traffic: dict[int, Counter[str]] = defaultdict(Counter)  # by block
        self.busy_seconds = 0.0  # on those blocks
        self.peak_weight_bytes = 0
        self.weights_waited_s = 0.0
        self.prefetch_hits = 0
        self._file_client = file_client
        self._models: list[LocalModel] = []

    def load(self, spec: ModelSpec, share: int = 1, **options: Any) -> LocalModel:
        """A model that may use one `share`-th of the budgets."""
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
        known = self.source_readers.get(listing.folder)
        if known is None or known.listing.stamps != listing.stamps:
            self.source_readers[listing.folder] = SourceReader(
                listing, self._file_client, self.scratch
            )
        reader = self.source_readers[listing.folder]
        reader.listing = listing  # the same files may now be seen through other views
        return reader

    def report(self, message: Any) -> None:
        """Give the driver a message of plain data in the middle of a call, from any thread."""
        if self._file_client is None:
            self.on_report(message)
        else:
            self._file_client.call(FileService.report, message)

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
        self.busy_seconds += time.perf_counter() - started
        self.traffic[block] += self._totals() - before

    def tally_models(self) -> None:
        """Take over the models' figures on loading weights."""
        for dispatch in (model.dispatch for model in self._models):
            self.peak_weight_bytes = max(self.peak_weight_bytes, dispatch.peak_bytes)
            self.weights_waited_s += dispatch.prefetcher.waited_s
            self.prefetch_hits += dispatch.prefetcher.hits
            dispatch.prefetcher.waited_s = dispatch.prefetcher.hits = 0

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
        self.tally_models()
        for reader in self.source_readers.values():
            reader.release()
        while self._models:
            self._models.pop().dispatch.prefetcher.drop()

    def _totals(self) -> Counter[str]:
        totals = self.moved + self.activations.tiers.moved
        for source_reader in self.source_readers.values():
            totals["from_disk"] += source_reader.read_bytes.total()
        return totals if self.copier is None else totals + self.copier.moved
