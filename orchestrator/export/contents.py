"""The report's record of what an export holds, and checking a folder's files against it."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel

from orchestrator.export.ownership import LOG, PAGE, REPORT
from orchestrator.source.loader_files import CARD, HIDDEN_FILES, LOADED, SOURCE_CARDS, is_kind
from workers.errors import InputError, some
from workers.formats.headers import read_json
from workers.io.store import Checksums, checksum
from workers.runtime.tensors import TensorInfo

# People edit the card, and the Hub's client keeps hidden files of its own.
_EXEMPT = (CARD, SOURCE_CARDS, REPORT, PAGE, LOG, *HIDDEN_FILES)


class ConfigChanged(InputError):
    """All other files are as they were written, so the tensors can show what is wrong with it."""


def file_entry(folder: Path, name: str) -> dict[str, Any]:
    path = folder / name
    return {"file": name, "bytes": path.stat().st_size, "sha256": checksum(path)}


def count_types(tensors: Mapping[str, TensorInfo]) -> dict[str, int]:
    return dict(Counter(str(each.dtype).removeprefix("torch.") for each in tensors.values()))


def _inside(name: str) -> str:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(f"{name} is outside the export")
    return name


class _Entry(BaseModel):
    file: Annotated[str, AfterValidator(_inside)]
    sha256: str


class _Module(BaseModel):
    name: str


class ReportedContents(BaseModel):
    """What `verify` reads of a report. None stands for what the first release did not record."""

    shards: list[_Entry] = []
    files: list[_Entry] | None = None
    tensor_types: dict[str, int] | None = None
    unmatched_tensors: list[str] | None = None
    modules: list[_Module] = []
    versions: dict[str, str] = {}
    trust_remote_code: bool | None = None
    model_type: str | None = None
    saved_by: str | None = None

    @staticmethod
    def of(folder: Path) -> "ReportedContents":
        """Empty if the report is gone or cannot be read: no loader needs it."""
        try:
            return ReportedContents.model_validate(read_json(folder / REPORT))
        except ValueError:
            return ReportedContents()


def check_files(
    folder: Path, files: set[str], record: ReportedContents, shards: set[str], checksums: Checksums
) -> list[str]:
    """`shards` are those of its `files` that the index lists. Returns what could not be checked."""
    recorded = {entry.file: entry.sha256 for entry in record.shards}
    if recorded and recorded.keys() != shards:
        differing = sorted(recorded.keys() ^ shards)
        raise InputError(f"the report and the index disagree on {some(differing)}")
    recorded |= {e.file: e.sha256 for e in record.files or () if not is_kind(e.file, _EXEMPT)}
    if missing := [name for name in recorded if name not in files]:
        raise InputError(f"{some(missing)} is missing")
    others = sorted(n for n in files if n not in recorded and not is_kind(n, _EXEMPT))
    loaded = [name for name in others if is_kind(name, LOADED)]
    if record.files is not None and loaded:
        raise InputError(f"{some(loaded)} was added, and loaders would read it")
    for name in loaded:
        if name.endswith(".json"):
            _require_json(folder / name)
    found = zip(recorded, checksums([folder / name for name in recorded]), strict=True)
    if changed := [name for name, digest in found if digest != recorded[name]]:
        kind = ConfigChanged if changed == ["config.json"] else InputError
        raise kind(f"the checksum of {some(changed)} is not the one that was written")
    if not recorded:
        return [f"with no readable {REPORT}, no file could be checked against a checksum"]
    if record.files is None:
        return [f"this report has checksums only for the shards, so none for {some(others, 8)}"]
    return [f"not part of the export, and not checked: {some(others)}"] if others else []


def files_in(folder: Path) -> Iterator[str]:
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths = filter(Path.is_file, (Path(parent, name) for name in files))
        yield from (path.relative_to(folder).as_posix() for path in paths)


def _require_json(path: Path) -> None:
    try:
        json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
