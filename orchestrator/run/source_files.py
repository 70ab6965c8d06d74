"""Knowing the source again: within a run by its files' stamps, and between runs by checksums."""

import hashlib
import json
import os
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from orchestrator.planning.model_info import ModelInfo
from workers.errors import InputError, some
from workers.storage.durable import Stamp, checksum, stamp_of

AT_ONCE_BYTES = 1 << 26  # so little is read by the driver before the run, and more beside it
# What a loader reads beside the weights. A card or a log in the model's folder may change.
_LOADED = (
    "config.json",
    "*_config.json",
    "*.index.json",
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "tekken.json",
    "*.model",
    "*.tiktoken",
)


class FileRecord(BaseModel):
    stamp: Stamp
    sha256: str | None = None  # None if the run ended before the file had been read whole


class SourceRecord(BaseModel):
    """What a journal's notes and a report keep of their source."""

    source_files: dict[str, FileRecord] | None = None
    # The `pin` of a Hub model or a bucket's. The first release kept one digest of all weights here.
    contents: str = ""


def stamps_in(folder: Path) -> dict[Path, Stamp]:
    return _stamps(folder.glob("*"))


class SourceFiles:
    """The one version of each file that the run may read."""

    def __init__(self, model_info: ModelInfo, before_reading: dict[Path, Stamp]) -> None:
        self.repo = model_info.repo
        self._folder = model_info.folder
        self._config = model_info.checkpoint.config
        self._weights = sorted({tensor.file for tensor in model_info.checkpoint.stored.values()})
        # The first release's digests cover only these.
        self._indexed = sorted(set(self._weights) - {t.file for t in model_info.unindexed.values()})
        self.stamps: dict[Path, Stamp] = {}
        self.checksums: dict[Path, str] = {}
        self.pin()
        self.was_touched = False  # since the model's config and headers were read
        if late := [p for p, now in self.stamps.items() if before_reading.get(p, now) != now]:
            raise InputError(f"{some(map(str, late))} changed while the model was being read")

    def pin(self) -> None:
        """Take the files as they are now."""
        for path in self.touched():
            self.checksums.pop(path, None)
        self.stamps = _stamps(self._paths())
        weights = self.unread.keys() & set(self._weights)
        is_small = sum(self.stamps[path].size for path in weights) < AT_ONCE_BYTES
        self.read(self.unread.keys() if is_small else self.unread.keys() - weights)

    def read(self, paths: Iterable[Path]) -> None:
        self.checksums |= {path: checksum(path) for path in paths}

    def touched(self) -> list[Path]:
        """The files that are no longer as they were pinned. More of a Hub model's may arrive."""
        now = _stamps(self.stamps if self.repo else self._paths())
        return [path for path in self.stamps | now if now.get(path) != self.stamps.get(path)]

    @property
    def unread(self) -> dict[Path, Stamp]:
        """Those that lack a checksum. A remote model needs none, as its version is pinned."""
        return {p: s for p, s in self.stamps.items() if p not in self.checksums and not self.repo}

    @property
    def version(self) -> str:
        """It is the same only for the very same files, untouched."""
        if self.repo is not None:  # on another node, the same revision has other stamps
            return self._digest(self.repo.pin)
        return self._digest(sorted((self._name(p), stamp) for p, stamp in self.stamps.items()))

    @property
    def quick(self) -> str:
        """By sizes and dates, as a journal's header has it."""
        stamps = [(path.name, stamp_of(path)) for path in self._indexed]
        absent = self.repo and self.repo.revision
        return self._digest([(name, *s[:2]) if s else (name, absent) for name, s in stamps])

    def record(self) -> dict[str, Any]:
        """A `SourceRecord`."""
        if self.repo is not None:
            return {"contents": self.repo.pin}
        files = {
            self._name(path): {"stamp": list(stamp), "sha256": self.checksums.get(path)}
            for path, stamp in sorted(self.stamps.items())
        }
        return {"source_files": files}

    def awaited(self, record: SourceRecord) -> list[Path]:
        """The unread files that `record` has a checksum for; first those with another stamp."""
        if (files := record.source_files) is None:
            return list(self.unread) if self._is_digest(record) else []
        known = {path: files[name] for path in self.unread if (name := self._name(path)) in files}
        paths = [path for path in known if known[path].sha256]
        return sorted(paths, key=lambda path: known[path].stamp == self.stamps[path])

    def trust_untouched(self, record: SourceRecord) -> None:
        """Take from `record` the checksums of the files that still have its stamps."""
        for name, known in (record.source_files or {}).items():
            if known.sha256 and self.unread.get(self._folder / name) == known.stamp:
                self.checksums[self._folder / name] = known.sha256

    def difference(self, record: SourceRecord, quick: str | None) -> str | None:
        """How this differs from the recorded source, as far as it has been read."""
        if self.repo is None and record.source_files is not None:
            return self._changed_files(record.source_files)
        if self._is_digest(record):
            if self.unread:
                return None
            if record.contents == self._digest(
                [(p.name, self.checksums[p]) for p in self._indexed]
            ):
                return None
            names = some(path.name for path in self._weights)
            return f"model (there is a change in config.json or in {names})"
        if record.contents == self.record().get("contents") or quick == self.quick:
            return None
        is_pinned = record.contents.startswith("revision")
        return f"model (it began with --{record.contents})" if is_pinned else "model"

    def _changed_files(self, before: dict[str, FileRecord]) -> str | None:
        now = {self._name(path): path for path in self.stamps}
        changes = [f"{name} is gone" for name in before if name not in now]
        for name, path in now.items():
            known = before.get(name)
            stamp = self.stamps[path]
            if known is None:
                changes.append(f"{name} is new")
            elif known.stamp.size != stamp.size:
                changes.append(f"{name} has changed")
            elif known.sha256 is None and known.stamp != stamp:
                changes.append(f"{name} was touched before its checksum had been taken")
            elif known.sha256 and self.checksums.get(path, known.sha256) != known.sha256:
                changes.append(f"{name} has changed")
        return f"model ({some(changes)})" if changes else None

    def _is_digest(self, record: SourceRecord) -> bool:
        return not self.repo and bool(record.contents) and " " not in record.contents

    def _paths(self) -> list[Path]:
        patterns = [*_LOADED, "*.py"] if "auto_map" in self._config else _LOADED
        loaded = [p for p in self._folder.glob("*") if any(fnmatch(p.name, e) for e in patterns)]
        return [*self._weights, *loaded]

    def _name(self, path: Path) -> str:
        return os.path.relpath(path, self._folder)

    def _digest(self, files: object) -> str:
        return hashlib.sha256(json.dumps([self._config, files]).encode()).hexdigest()


def _stamps(paths: Iterable[Path]) -> dict[Path, Stamp]:
    return {path: stamp for path in paths if (stamp := stamp_of(path))}
