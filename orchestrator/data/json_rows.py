"""Finding the rows in JSON Lines and in JSON documents."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from orchestrator.data.forms import (
    CONTENT,
    content_names,
    has_content,
    normalize_name,
    useful_columns,
)
from orchestrator.data.json_stream import Event, JsonStream
from orchestrator.data.records import HELD_OUT, Record, Request
from orchestrator.data.text import Where, open_text
from orchestrator.data.turns import is_turn
from workers.errors import InputError, some

_WRAPPERS = {"data", "rows", "records", "examples", "samples", "items", "texts", "train"}
_MAX_DEPTH = 4  # objects around the rows
_MAX_FIELDS = 1000  # beside the rows; an object with more is no row and no wrapper
Located = Iterator[tuple[Any, str]]  # values, each with its place


def parse_line(line: str, where: Where) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        other = "nested too deeply" if isinstance(error, RecursionError) else "a number is too long"
        raise InputError(
            f"{where}: not valid JSON ({getattr(error, 'msg', other)}); each line must be a row "
            'such as {"text": "..."}'
        ) from None


def is_json_lines(first: str, second: str, named_json: bool, column: str | None) -> bool:
    """By the first two lines that are not blank, as either format is saved under either name."""
    try:
        value = json.loads(first)
    except (ValueError, RecursionError):
        # Either a document spread over lines, or the first of many rows is broken.
        return second.startswith("{") and not first.rstrip().endswith(("[", ",", ":"))
    if isinstance(value, list) and value and not _is_item_of_row(value[0]):
        return False
    return bool(second) or (not named_json and has_content(value, column))


def read_document(path: Path, request: Request) -> Iterator[Record]:
    with open_text(path) as file:
        stream = JsonStream(file, path)
        while start := next(stream.events, None):
            if start[0][0] == "start_map":
                found = _object_rows(stream, start, request, 1)
            elif start[0][0] == "start_array" and not _is_item_of_row(stream.first_item(start)):
                found = _items(stream, start)
            else:
                found = iter([(stream.value(start), stream.where(start))])
            yield from (Record(value, where, path.parent) for value, where in found)


def _is_item_of_row(value: Any) -> bool:
    return type(value) in (int, float) or is_turn(value)


def _items(stream: JsonStream, start: Event, names: Any = None) -> Located:
    """pandas may write the columns' `names` once, and each row as a list."""
    named = isinstance(names, list) and all(isinstance(name, str) for name in names)
    for number, (_, item) in enumerate(stream.children(start), 1):
        value = stream.value(item)
        if named and isinstance(value, list) and len(value) == len(names):
            value = dict(zip(names, value, strict=True))
        yield value, f"{stream.where(item)}, row {number}"


def _object_rows(stream: JsonStream, start: Event, request: Request, depth: int) -> Located:
    """An object is a row, a table by columns, rows by their ids, or a wrapper around rows."""
    where = stream.where(start)
    content = content_names(request.column)
    fields: dict[str, Any] = {}
    other_splits = []
    found = False  # rows inside it
    is_row = False
    for key, child in stream.children(start):
        name = normalize_name(key)
        is_object = child[0][0] == "start_map"
        nested = (is_object or child[0][0] == "start_array") and not is_row
        first = stream.first_item(child) if nested else None
        asked = request.split is not None and name == normalize_name(request.split)
        lists_rows = has_content(first, request.column) and not is_turn(first)
        if nested and not asked and (name in HELD_OUT or (name == "train" and request.split)):
            other_splits.append(key)
            for _ in _items(stream, child):  # one at a time, as a split may be too large to hold
                pass
        elif nested and name not in content and (asked or lists_rows or name in _WRAPPERS):
            if asked:
                request.applied.add("split")
            found = True
            if is_object and depth < _MAX_DEPTH:
                yield from _object_rows(stream, child, request, depth + 1)
            else:
                yield from _items(stream, child, fields.get("columns"))
        elif nested and name == "text" and name in content and (is_object or type(first) is str):
            found = True  # this column needs no other, so it is streamed
            yield from (({key: value}, at) for value, at in _items(stream, child))
        else:
            value = stream.value(child)
            if not is_row and name not in content and has_content(value, request.column):
                found = True
                yield value, stream.where(child)
            elif len(fields) < _MAX_FIELDS:
                fields[key] = value
                is_row = is_row or (name in content and _column_values(name, value) is None)
    if other_splits and not found and not is_row:
        raise InputError(f"{where}: found the splits {some(other_splits)}; choose one with --split")
    if is_row or not (found or has_content(fields, request.column)):
        yield fields, where
    elif not found:
        yield from _by_columns(fields, request.column, where)


def _column_values(name: str, value: Any) -> list[Any] | None:
    """None if the value belongs to a single row."""
    if isinstance(value, Mapping):
        return list(value.values()) if all(key.isdigit() for key in value) else None
    if not isinstance(value, list) or (value and _is_item_of_row(value[0]) and name in CONTENT):
        return None
    return None if value and is_turn(value[0]) else value


def _by_columns(fields: dict[str, Any], column: str | None, where: str) -> Located:
    columns = {
        name: values
        for name in useful_columns(fields, column)
        if (values := _column_values(normalize_name(name), fields[name])) is not None
    }
    if len({len(values) for values in columns.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(values)}" for name, values in columns.items())
        raise InputError(f"{where}: the columns differ in length: {lengths}")
    for number, row in enumerate(zip(*columns.values(), strict=True), 1):
        yield dict(zip(columns, row, strict=True)), f"{where}, row {number}"
