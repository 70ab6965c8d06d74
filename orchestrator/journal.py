"""The record of committed blocks, from which a run resumes.

It is JSON Lines: a header with the format version and the job's fingerprint, then one line for
each block, appended after its shards are on disk, and lines of notes, of which the last counts.
"""

import json
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

from workers.checkpoint.shards import Shard
from workers.durable import checksum, publish
from workers.errors import InputError, RunError
from workers.passes.results import BlockResult, ModuleRecord

FORMAT = 1


class Journal:
    def __init__(
        self,
        path: Path,
        folder: Path,
        fingerprint: dict[str, Any],
        overwrite: bool,
        contents: Callable[[], str] | None = None,
    ) -> None:
        """Read what an earlier run of this job committed. `overwrite` discards another job's.

        `contents` gives the model's digest, which is asked for only if its files' dates differ.
        """
        self.notes: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._path, self._folder = path, folder
        self._header = json.loads(json.dumps({"format": FORMAT, "fingerprint": fingerprint}))
        self.blocks: dict[int, BlockResult] = {}
        self.damaged: list[int] = []
        if not path.exists():
            return
        header, *entries = [_parse(line) for line in path.read_bytes().splitlines()] or [None]
        for entry in (header, *entries):
            self.notes |= entry.get("notes", {}) if isinstance(entry, dict) else {}
        if problem := self._mismatch(header, contents):
            if not overwrite:
                raise InputError(
                    f"{folder} holds an unfinished run {problem}; run that job again to finish "
                    "it, or pass --overwrite to discard it"
                )
            path.unlink()
            self.notes = {}
            return
        results = list(filter(None, map(_result, entries)))
        with ThreadPoolExecutor(4) as pool:
            intact = list(pool.map(lambda each: all(map(self._is_intact, each.shards)), results))
        for result, is_intact in zip(results, intact, strict=True):
            if is_intact:
                self.blocks[result.index] = result
            else:
                self.damaged.append(result.index)
        self._rewrite()  # so that nothing is appended to a torn line

    @property
    def files(self) -> set[str]:
        return {shard.file for result in self.blocks.values() for shard in result.shards}

    def commit(self, result: BlockResult) -> None:
        with self._lock:
            try:
                if not self._path.exists():
                    self._rewrite()
                self._append(asdict(result))
            except OSError as error:
                raise RunError(f"cannot write {self._path}: {error.strerror}") from error
            self.blocks[result.index] = result

    def note(self, **notes: Any) -> None:
        """Keep these with the run. There is no journal until a block is committed."""
        with self._lock:
            self.notes |= notes
            if self._path.exists():
                self._append({"notes": notes})

    def _append(self, entry: dict[str, Any]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def _mismatch(self, header: Any, contents: Callable[[], str] | None) -> str | None:
        if not isinstance(header, dict) or not isinstance(header.get("fingerprint"), dict):
            return "whose journal is damaged"
        if header.get("format") != FORMAT:
            return (
                f"whose journal has format {header.get('format')}, from another version of "
                f"Shardline (this one reads format {FORMAT})"
            )
        before, now = header["fingerprint"], self._header["fingerprint"]
        known = self.notes.get("contents", "")
        if before.get("model") != now.get("model") and known and contents and contents() == known:
            before = before | {"model": now.get("model")}
        pinned = f" (it began with --{known})" if known.startswith("revision") else ""
        differing = [
            name + pinned * (name == "model")
            if name in ("model", "data")
            else f"{name} ({before.get(name)}, now {now.get(name)})"
            for name in now | before
            if before.get(name) != now.get(name)
        ]
        return f"with a different {' and '.join(differing)}" if differing else None

    def _is_intact(self, shard: Shard) -> bool:
        path = self._folder / shard.file
        return (
            path.is_file()
            and path.stat().st_size == shard.nbytes
            and checksum(path) == shard.sha256
        )

    def _rewrite(self) -> None:
        lines = [self._header | {"notes": self.notes}, *map(asdict, self.blocks.values())]
        draft = self._path.with_suffix(".tmp")
        draft.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")
        publish(draft, self._path)


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        return None


def _result(entry: Any) -> BlockResult | None:
    """None for a torn line, whose block is then simply done again."""
    try:
        shards = [Shard(**shard) for shard in entry["shards"]]
        modules = [
            ModuleRecord(**{**each, "shape": tuple(each["shape"])}) for each in entry["modules"]
        ]
        return BlockResult(entry["index"], shards, modules)
    except (TypeError, KeyError):
        return None
