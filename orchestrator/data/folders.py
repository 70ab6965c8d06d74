"""Listing the data files of a folder or a glob, in a fixed order."""

import glob
import json
import os
import re
from pathlib import Path
from typing import Any

from orchestrator.data.files import FORMATS, suffix_of
from orchestrator.data.records import HELD_OUT, ReadRequest
from orchestrator.data.text import read_text
from workers.errors import InputError, some

_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation|authors)([._-].*)?"
    r"|(dataset_infos?|dataset_dict|state|manifest|metadata|shardline-report)\.json"
    r"|requirements\.txt|thumbs\.db|desktop\.ini|_success|_metadata|_common_metadata",
    re.IGNORECASE,
)
_PICTURES = {"png", "jpg", "jpeg", "webp", "gif", "bmp"}  # rows name them; they are not rows


def matches(pattern: str) -> list[Path]:
    return sorted(map(Path, glob.glob(pattern, recursive=True)), key=_natural_order)


def has_hub_configs(folder: Path) -> bool:
    """Whether the folder's dataset card defines configs, as in a copy of a Hub dataset."""
    try:
        card = (folder / "README.md").read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return False
    front = card.split("\n---", 1)[0] if card.startswith("---") else ""
    return "\nconfigs:" in front and not _is_saved(folder)


def files_in(folder: Path, request: ReadRequest) -> list[Path]:
    if _is_saved(folder):
        return _saved_files(folder, request)
    files = _data_among(_walk(folder, request), request)
    if not files:
        raise InputError(f"{folder} holds no JSON Lines, JSON, Parquet, Arrow, CSV, TSV or text")
    return _of_split(files, folder, request)


def files_matching(pattern: str, request: ReadRequest) -> list[Path]:
    found = matches(pattern)
    if not found:
        raise InputError(f"no file matches {pattern}")
    kept = [path for path in found if not _is_ignored(path.name) or len(found) == 1]
    files = list(dict.fromkeys(file for path in kept for file in _walk(path, request)))
    return _data_among(files, request) or files


def _is_saved(folder: Path) -> bool:
    described = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return described or (folder / "dataset_dict.json").is_file()


def _saved_files(folder: Path, request: ReadRequest) -> list[Path]:
    """List the files that `save_to_disk` recorded, as the folder may also hold caches."""
    try:
        if (splits := folder / "dataset_dict.json").is_file():
            folder /= request.choose_split(json.loads(read_text(splits))["splits"])
        state = json.loads(read_text(folder / "state.json"))
        return [folder / each["filename"] for each in state["_data_files"]]
    except (json.JSONDecodeError, KeyError, TypeError):
        raise InputError(f"{folder} is damaged; save the dataset again") from None


def _walk(folder: Path, request: ReadRequest, above: frozenset[Path] = frozenset()) -> list[Path]:
    if not folder.is_dir():
        return [folder]
    if (real := folder.resolve()) in above:  # a link to a folder that holds it
        return []
    if _is_saved(folder):
        return _saved_files(folder, request)
    try:
        names = os.listdir(folder)
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from None
    if above and "shardline-report.json" in names:  # an export saved among the data
        return []
    paths = sorted((folder / name for name in names if not _is_ignored(name)), key=_natural_order)
    return [file for path in paths for file in _walk(path, request, above | {real})]


def _is_ignored(name: str) -> bool:
    """Whether a file is hidden, temporary, a backup, an unfinished export or documentation."""
    if name.startswith((".", "__", "~$")) or name.endswith(("~", ".partial")):
        return True
    is_rows = FORMATS.get(suffix_of(Path(name)), "text") != "text" and not name.endswith(".json")
    return not is_rows and _ABOUT_THE_DATA.fullmatch(name) is not None


def _data_among(files: list[Path], request: ReadRequest) -> list[Path]:
    if request.format:
        return files
    known = [file for file in files if suffix_of(file) in FORMATS]
    chosen = [file for file in known if suffix_of(file) != "md"] or known
    left = sorted(file.name for file in {*files} - {*chosen} if suffix_of(file) not in _PICTURES)
    if chosen and left:
        request.notice(f"not read, as not named like data: {some(left)}")
    return chosen


def _of_split(files: list[Path], folder: Path, request: ReadRequest) -> list[Path]:
    """Select a split's files by name, as the Hub does: `train.csv`, `valid/a.txt`."""

    def named(split: str) -> list[Path]:
        word = re.compile(rf"(?<![a-z]){re.escape(split.lower())}(?![a-z])")
        return [file for file in files if word.search(str(file.relative_to(folder)).lower())]

    if request.split is not None:
        request.applied.add("split")
        if not (chosen := named(request.split)):
            listed = some(str(file.relative_to(folder)) for file in files)
            raise InputError(f"{folder} has no file named for the split {request.split}: {listed}")
        return chosen
    training = set(named("train"))
    held_out = {file for split in HELD_OUT for file in named(split)} - training
    if not training or not held_out:
        return files
    listed = some(sorted(file.name for file in held_out))
    request.notice(f"not read, as held out from training (see --split): {listed}")
    return [file for file in files if file not in held_out]


def _natural_order(path: Path) -> list[Any]:
    """Return a sort key by which `part-2` comes before `part-10`."""
    parts = re.split(r"([0-9]+)", str(path))
    return [(int(part), part) if at % 2 else part for at, part in enumerate(parts)]
