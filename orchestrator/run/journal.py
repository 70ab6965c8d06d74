"""The record of committed blocks, from which a run resumes.

It is JSON Lines: a header with the format version and the job's fingerprint, then one line for
each block, appended after its shards are on disk, and lines of notes, of which the last counts.

A line that is not JSON was torn by a crash, and its block is done again. Keys that this version
does not know are kept. Anything else that cannot be read is refused, and the file left as it is.
"""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, StrictInt, ValidationError

from orchestrator.run.fingerprint import Fingerprint, Fix
from workers.errors import InputError, RunError
from workers.protocol import BlockResult, ModuleRecord
from workers.storage.durable import checksum, publish
from workers.storage.shards import Shard

FORMAT = 1
Line = dict[str, Any]
Shape = TypeVar("Shape", bound=BaseModel)


class _Header(BaseModel):
    fingerprint: dict[str, Any]
    fixes: list[str] = []


class _Block(BaseModel):
    index: int
    shards: list[Shard]
    modules: list[ModuleRecord]


class _Notes(BaseModel):
    contents: str = ""
    conditions: dict[str, Any] = {}
    precisions: dict[str, dict[str, Any]] = {}
    cuts: list[StrictInt] = [0]


class _Line(BaseModel):
    notes: _Notes = _Notes()


class _CannotResume(Exception):
    """Its text follows the words "an unfinished run"."""


class Journal:
    def __init__(self, path: Path, folder: Path, fingerprint: Fingerprint, overwrite: bool) -> None:
        """Read what an earlier run of this job committed. `overwrite` discards another job's."""
        self.notes: dict[str, Any] = {}
        self.blocks: dict[int, BlockResult] = {}
        self.damaged: list[int] = []
        self.outdated_by: list[Fix] = []  # if any, the earlier run's blocks are all done again
        self._lock = threading.Lock()
        self._path = path
        self._folder = folder
        self._header: Line = {
            "format": FORMAT,
            "fingerprint": fingerprint.record,
            "fixes": [fix.name for fix in fingerprint.fixes],
        }
        self._is_written = False  # an outdated run's file stays until the first commit
        if not path.exists():
            return
        try:
            self._resume(fingerprint)
        except _CannotResume as problem:
            if not overwrite:
                raise InputError(
                    f"{folder} holds an unfinished run {problem}; run that job again to finish "
                    "it, or pass --overwrite to discard it"
                ) from None
            path.unlink()

    @property
    def files(self) -> set[str]:
        return {shard.file for result in self.blocks.values() for shard in result.shards}

    def commit(self, result: BlockResult) -> None:
        with self._lock:
            try:
                if not self._is_written:
                    self._rewrite([])
                self._append(asdict(result))
            except OSError as error:
                raise RunError(f"cannot write {self._path}: {error.strerror}") from error
            self.blocks[result.index] = result

    def note(self, **notes: Any) -> None:
        """Keep these with the run. There is no journal until a block is committed."""
        with self._lock:
            self.notes |= notes
            if self._is_written:
                self._append({"notes": notes})

    def _resume(self, fingerprint: Fingerprint) -> None:
        lines = _read_lines(self._path)
        header = _header(lines)
        notes: dict[str, Any] = {}
        for number, line in lines.items():
            _checked(_Line, line, number)
            notes |= line.get("notes", {})
        results = {
            number: _result(line, number)
            for number, line in lines.items()
            if number > 1 and line.keys() & _Block.model_fields.keys()
        }
        contents = notes.get("contents", "")
        if problem := fingerprint.mismatch(header.fingerprint, header.fixes, contents):
            raise _CannotResume(problem)
        self.outdated_by = fingerprint.fixes_since(header.fixes, header.fingerprint)
        if self.outdated_by:
            return
        cuts = notes.get("cuts", [0])
        if cuts[:1] != [0] or cuts != sorted({*cuts} & {*range(len(fingerprint.plan.blocks))}):
            raise _CannotResume(f"whose journal is damaged (the cuts {cuts} do not fit the model)")
        self.notes = notes
        self._header = lines.pop(1) | self._header
        with ThreadPoolExecutor(4) as pool:
            intact = list(pool.map(self._is_intact, results.values()))
        for (number, result), is_intact in zip(results.items(), intact, strict=True):
            if is_intact:
                self.blocks[result.index] = result
            else:
                self.damaged.append(result.index)
                del lines[number]
        # Nothing may be appended to a torn line. The notes move into the header.
        kept = ({k: v for k, v in line.items() if k != "notes"} for line in lines.values())
        self._rewrite([line for line in kept if line])

    def _is_intact(self, result: BlockResult) -> bool:
        return all(
            (path := self._folder / shard.file).is_file()
            and path.stat().st_size == shard.nbytes
            and checksum(path) == shard.sha256
            for shard in result.shards
        )

    def _append(self, line: Line) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def _rewrite(self, entries: list[Line]) -> None:
        lines = [self._header | {"notes": self.notes}, *entries]
        draft = self._path.with_suffix(".tmp")
        draft.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")
        publish(draft, self._path)
        self._is_written = True


def _read_lines(path: Path) -> dict[int, Any]:
    """By their numbers, from 1, without the torn ones."""
    try:
        texts = path.read_bytes().splitlines()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    lines = {}
    for number, text in enumerate(texts, 1):
        with suppress(ValueError):
            lines[number] = json.loads(text)
    return lines


def _header(lines: dict[int, Any]) -> _Header:
    first = lines.get(1)
    if not isinstance(first, dict) or "format" not in first:
        raise _damage(1, "it is not a header")
    if first["format"] != FORMAT:
        raise _CannotResume(
            f"whose journal has format {first['format']}, from another version of Shardline "
            f"(this one reads format {FORMAT})"
        )
    return _checked(_Header, first, 1)


def _result(line: Line, number: int) -> BlockResult:
    block = _checked(_Block, line, number)
    for shard in block.shards:
        if Path(shard.file).name != shard.file:
            raise _damage(number, f"the shard {shard.file} is not in the run's folder")
    return BlockResult(block.index, block.shards, block.modules)


def _checked(kind: type[Shape], line: Any, number: int) -> Shape:
    if not isinstance(line, dict):
        raise _damage(number, "it is not a JSON object")
    try:
        return kind.model_validate(line)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise _damage(number, f"{key}: {first['msg'].lower()}") from None


def _damage(number: int, cause: str) -> _CannotResume:
    return _CannotResume(f"whose journal is damaged in line {number} ({cause})")
