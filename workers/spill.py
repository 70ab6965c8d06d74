"""Activations between their uses: in host memory up to a budget, and on disk beyond it."""

import itertools
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import torch

from workers.errors import RunError, WorkerLost
from workers.wire import Frozen, freeze


class SpillStore:
    """It never refuses a value, which is what keeps a ring of workers from deadlock."""

    def __init__(self, budget: int, folder: Path, device: torch.device) -> None:
        self._budget, self._folder, self._device = budget, folder, device
        self._values: dict[Hashable, Frozen | Path] = {}
        self._changed = threading.Condition()
        self._serial = itertools.count()
        self._failure: BaseException | None = None
        self._held_bytes = 0
        self.peak_bytes = 0
        self.spilled_bytes = 0

    def put(self, key: Hashable, value: Any) -> None:
        frozen = value if isinstance(value, Frozen) else freeze(value)
        self.discard(key)
        with self._changed:
            fits = self._held_bytes + frozen.nbytes <= self._budget
            if fits:
                self._held_bytes += frozen.nbytes
                self.peak_bytes = max(self.peak_bytes, self._held_bytes)
            else:
                self.spilled_bytes += frozen.nbytes
        place = frozen if fits else self._spill(frozen)
        with self._changed:
            self._values[key] = place
            self._changed.notify_all()

    def frozen(self, key: Hashable) -> Frozen:
        place = self._values[key]
        if isinstance(place, Frozen):
            return place
        with place.open("rb") as file:
            return Frozen.read(file)

    def get(self, key: Hashable) -> Any:
        """The value, on the device. On a CPU it shares the stored tensors: do not change them."""
        return self.frozen(key).thaw(self._device)

    def take(self, key: Hashable) -> Any:
        value = self.get(key)
        self.discard(key)
        return value

    def wait_for(self, key: Hashable) -> None:
        """Wait until another thread has put the value, or has failed."""
        with self._changed:
            self._changed.wait_for(lambda: key in self._values or self._failure is not None)
            if key not in self._values:
                kind = WorkerLost if isinstance(self._failure, WorkerLost) else RunError
                raise kind(f"activations stopped arriving: {self._failure}") from self._failure

    def fail(self, error: BaseException) -> None:
        with self._changed:
            self._failure = error
            self._changed.notify_all()

    def discard(self, key: Hashable) -> None:
        with self._changed:
            place = self._values.pop(key, None)
            if isinstance(place, Frozen):
                self._held_bytes -= place.nbytes
        if isinstance(place, Path):
            place.unlink(missing_ok=True)  # the folder goes first when an export is published

    def clear(self, which: Callable[[Any], bool] | None = None) -> None:
        for key in filter(which, list(self._values)):
            self.discard(key)

    def _spill(self, frozen: Frozen) -> Path:
        path = self._folder / f"spill-{next(self._serial)}"
        try:
            with path.open("wb") as file:
                frozen.write(file)
        except OSError as error:
            raise RunError(
                f"cannot spill activations to {self._folder}: {error.strerror}; "
                "choose another --scratch-dir or a larger --host-memory"
            ) from error
        return path
