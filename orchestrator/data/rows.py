"""Rows of calibration data, and the choice among them. No tokenizer is needed yet."""

import heapq
import itertools
import json
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.data.text import read_lines
from orchestrator.settings import Sampling
from workers.errors import InputError

_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True)
class Row:
    """Exactly one of `text`, `messages` and `ids` is set."""

    where: str
    text: str | None = None
    messages: list[dict[str, Any]] | None = None
    ids: list[int] | None = None
    tools: Any = None
    images: list[Any] = field(default_factory=list)


@dataclass(frozen=True)
class Selection:
    rows: list[Row]
    skipped: int  # empty rows among those read


@dataclass(frozen=True)
class Mix:
    sources: tuple[Any, ...]


def local_paths(source: Any) -> list[Path]:
    """The files and folders on this machine that a source reads."""
    if isinstance(source, Mix):
        return [path for each in source.sources for path in local_paths(each)]
    paths = [Path(source).expanduser()] if isinstance(source, str | Path) else []
    return [path for path in paths if path.exists()]


def select_rows(source: Any, sampling: Sampling) -> Selection:
    """The first usable rows, or a seeded draw from all. Only the chosen stay in memory."""
    skipped = 0

    def usable() -> Iterator[Row]:
        nonlocal skipped
        for row in _rows(source):
            if row is None:
                skipped += 1
            else:
                yield row

    if sampling.shuffle:
        draw = random.Random(sampling.seed).random
        rows = heapq.nsmallest(sampling.samples, usable(), key=lambda _: draw())
    else:
        rows = list(itertools.islice(usable(), sampling.samples))
    if not rows:
        name = source if isinstance(source, str | Path) else "the data"
        raise InputError(f"{name} has no usable rows ({skipped} empty)")
    return Selection(rows, skipped)


def _rows(source: Any) -> Iterator[Row | None]:
    if isinstance(source, Mix):
        for each in source.sources:
            yield from _rows(each)
    elif isinstance(source, str | Path):
        path = Path(source).expanduser()
        for number, line in read_lines(path):
            if line.strip():
                where = f"{path}, line {number}"
                yield _row(_parse(line, where), where, path.parent)
    elif isinstance(source, Iterable) and not isinstance(source, Mapping):
        for number, value in enumerate(source, 1):
            for each in _unbatched(value):
                yield _row(each, f"row {number} of the data", Path())
    else:
        raise InputError(f"data must be a file or a list of rows, not {type(source).__name__}")


def _unbatched(value: Any) -> list[Any]:
    """The rows of a batch of token ids, as a tokenizer or a `DataLoader` gives them."""
    columns = value if isinstance(value, Mapping) else {"input_ids": value}
    ids, mask = columns.get("input_ids"), columns.get("attention_mask")
    if ids is None or getattr(ids, "ndim", None) != 2:
        return [value]
    masks = [None] * len(ids) if mask is None else mask
    return [{"input_ids": a, "attention_mask": b} for a, b in zip(ids, masks, strict=True)]


def _parse(line: str, where: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "nested too deeply")
        raise InputError(
            f'{where}: not valid JSON ({cause}); each line must be a row such as {{"text": "..."}}'
        ) from None


def _row(value: Any, where: str, folder: Path) -> Row | None:
    """None for a row with nothing in it."""
    if value is None:
        return None
    if not isinstance(value, Mapping):
        value = {"text" if isinstance(value, str) else "input_ids": value}
    columns = {str(name).strip().lower(): each for name, each in value.items()}
    given = {name: each for name, each in columns.items() if each is not None}
    if "input_ids" in given:
        ids = _token_ids(given["input_ids"], given.get("attention_mask"), where)
        return Row(where, ids=ids) if ids else None
    images = given.get("images", [given["image"]] if "image" in given else [])
    images = [
        _image(each, folder, where) for each in (images if isinstance(images, list) else [images])
    ]
    turns = given.get("messages") or given.get("conversations")
    if not turns and "instruction" in given and "text" not in given:
        prompt = "\n\n".join(str(given[k]) for k in ("instruction", "input") if given.get(k))
        answer = given.get("output", given.get("response"))
        pairs = (("user", prompt), ("assistant", answer))
        turns = [{"role": role, "content": text} for role, text in pairs if text]
    if turns:
        messages = _messages(turns, images, folder, where)
        return Row(where, messages=messages, tools=given.get("tools"), images=images)
    text = given.get("text", "")
    if not isinstance(text, str):
        raise InputError(f"{where}: text must be a string, not {type(text).__name__}")
    if text.strip() or images:
        return Row(where, text=text.encode(errors="replace").decode(), images=images)
    if columns and not {"text", "messages", "conversations", "instruction", "input_ids"} & set(
        columns
    ):
        raise InputError(
            f"{where}: found the columns {', '.join(map(str, value))}; a row needs text, "
            "messages, conversations, instruction or input_ids"
        )
    return None


def _token_ids(value: Any, mask: Any, where: str) -> list[int]:
    ids, mask = (each.tolist() if hasattr(each, "tolist") else each for each in (value, mask))
    if isinstance(ids, list) and len(ids) == 1 and isinstance(ids[0], list):
        ids, mask = ids[0], mask and mask[0]
    if not isinstance(ids, list | tuple) or not all(type(each) is int for each in ids):
        raise InputError(f"{where}: input_ids must be a list of whole numbers")
    if mask is None:
        return list(ids)
    if not isinstance(mask, list) or len(mask) != len(ids):
        raise InputError(f"{where}: attention_mask must be as long as input_ids")
    return list(itertools.compress(ids, mask))


def _messages(turns: Any, images: list[Any], folder: Path, where: str) -> list[dict[str, Any]]:
    """Chat turns in one form. Images named inside them are moved to `images`."""
    if not isinstance(turns, list) or not all(isinstance(turn, Mapping) for turn in turns):
        raise InputError(f"{where}: messages must be a list of turns with a role and content")
    messages = []
    for turn in turns:
        message = dict(turn)
        if "from" in message:
            speaker = message.pop("from")
            message |= {"role": _ROLES.get(speaker, speaker), "content": message.pop("value", "")}
        if "role" not in message:
            raise InputError(f"{where}: a turn has no role; it has {', '.join(message)}")
        if isinstance(message.get("content"), list):
            message["content"] = [_part(each, images, folder, where) for each in message["content"]]
        messages.append(message)
    return messages


def _part(part: Any, images: list[Any], folder: Path, where: str) -> Any:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind in ("video", "audio"):
        raise InputError(f"{where}: {kind} cannot be used for calibration; text and images can")
    if kind not in ("image", "image_url"):
        return part
    named = next((part[k] for k in ("image", "path", "url", "image_url") if part.get(k)), None)
    if named is not None:
        images.append(
            _image(named.get("url") if isinstance(named, Mapping) else named, folder, where)
        )
    return {"type": "image"}


def _image(value: Any, folder: Path, where: str) -> Any:
    if not isinstance(value, str | Path):
        return value
    path = folder / Path(str(value).removeprefix("file://")).expanduser()
    if "://" in str(value).removeprefix("file://") or len(str(value)) > 4096 or not path.is_file():
        raise InputError(f"{where}: the image {str(value)[:200]} is not a local file")
    return path
