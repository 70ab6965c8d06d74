"""Knowing a model again: quickly by its files' dates, and surely by their contents."""

import hashlib
import json
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from orchestrator.survey import Survey
from workers.durable import checksum, stamp_of

_AT_ONCE_BYTES = 1 << 26


class ModelPrint:
    def __init__(self, survey: Survey) -> None:
        self._checkpoint, self._repo = survey.checkpoint, survey.repo
        self._files = sorted({tensor.file for tensor in survey.checkpoint.stored.values()})

    @cached_property
    def quick(self) -> str:
        stamps = [(path.name, stamp_of(path)) for path in self._files]
        absent = self._repo and self._repo.revision
        return self._digest([(name, *s[:2]) if s else (name, absent) for name, s in stamps])

    @cached_property
    def contents(self) -> str:
        """This stays the same when the model is copied or downloaded again."""
        if self._repo is not None:
            return f"revision {self._repo.revision}"
        return self._digest([(path.name, checksum(path)) for path in self._files])

    def when_read(self, record: Callable[[str], None]) -> None:
        """A large model is read on the side, while the run goes on."""

        def read() -> None:
            with suppress(OSError):  # the workers report it
                record(self.contents)

        if self._repo or sum(path.stat().st_size for path in self._files) < _AT_ONCE_BYTES:
            read()
        else:
            threading.Thread(target=read, name="fingerprint", daemon=True).start()

    def _digest(self, files: object) -> str:
        return hashlib.sha256(json.dumps([self._checkpoint.config, files]).encode()).hexdigest()
