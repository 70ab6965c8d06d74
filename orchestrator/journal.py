"""The record of committed blocks, from which a run resumes.

It is JSON Lines: a header with the format version and the job's fingerprint, then one line for
each block, appended after its shards are on disk.
"""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from workers.checkpoint.shards import Shard, checksum, publish
from workers.errors import InputError, RunError
from workers.passes.results import BlockResult, ModuleRecord

FORMAT = 1


class Journal:
    def __init__(
        self, path: Path, folder: Path, fingerprint: dict[str, Any], overwrite: bool
    ) -> None:
        """Read what an earlier run of this job committed. `overwrite` discards another job's."""
        self._path, self._folder = path, folder
        self._header = json.loads(json.dumps({"format": FORMAT, "fingerprint": fingerprint}))
        self.blocks: dict[int, BlockResult] = {}
        self.damaged: list[int] = []
        if not path.exists():
            return
        header, *entries = [_parse(line) for line in path.read_bytes().splitlines()] or [None]
        if problem := self._mismatch(header):
            if not overwrite:
                raise InputError(
                    f"{folder} holds an unfinished run {problem}; run that job again to finish "
                    "it, or pass --overwrite to discard it"
                )
            path.unlink()
            return
        for result in filter(None, map(_result, entries)):
            if all(self._is_intact(shard) for shard in result.shards):
                self.blocks[result.index] = result
            else:
                self.damaged.append(result.index)
        self._rewrite()  # so that nothing is appended to a torn line

    @property
    def files(self) -> set[str]:
        return {shard.file for result in self.blocks.values() for shard in result.shards}

    def commit(self, result: BlockResult) -> None:
        try:
            if not self._path.exists():
                self._rewrite()
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(asdict(result)) + "\n")
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise RunError(f"cannot write {self._path}: {error.strerror}") from error
        self.blocks[result.index] = result

    def _mismatch(self, header: Any) -> str | None:
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            return "whose journal is damaged or from another version of Shardline"
        before, now = header["fingerprint"], self._header["fingerprint"]
        differing = [
            name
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
        lines = [self._header, *(asdict(result) for result in self.blocks.values())]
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
