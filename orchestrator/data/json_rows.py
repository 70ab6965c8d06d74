"""JSON Lines, and JSON documents that hold rows. The content decides which, not the name."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from orchestrator.data.forms import CONTENT, content_names, has_content, plain_name, useful_columns
from orchestrator.data.json_cursor import Cursor
from orchestrator.data.records import HELD_OUT, Record, Request
from orchestrator.data.text import Where, open_text
from orchestrator.data.turns import is_turn
from workers.errors import InputError, some

_WRAPPERS = {"data", "rows", "records", "examples", "samples", "items", "texts", "train"}
_SNIFFED = 4 << 20  # characters of a line
_DEEPEST = 4  # objects around the rows
_MOST_FIELDS = 1000  # beside the rows; an object with more is no row and no wrapper


def parse_line(line: str, where: Where) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        other = "nested too deeply" if isinstance(error, RecursionError) else "a number is too long"
        raise InputError(
            f"{where}: not valid JSON ({getattr(error, 'msg', other)}); each line must be a row "
            'such as {"text": "..."}'
        ) from None


def is_json_lines(path: Path, named_json: bool, column: str | None) -> bool:
    with open_text(path) as file:
        lines = filter(str.strip, iter(lambda: file.readline(_SNIFFED), ""))
        first, second = next(lines, ""), next(lines, "")
    if len(first) == _SNIFFED:
        return not named_json and first.lstrip().startswith("{")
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
        cursor = Cursor(file, path)
        while start := cursor.peek():
            if start == "{":
                found = _object(cursor, request, 1)
            elif start == "[" and not _is_item_of_row(cursor.first_item()):
                found = _items(cursor)
            else:
                found = _single(cursor)
            for value, where in found:
                yield Record(value, where, path.parent)


def _is_item_of_row(value: Any) -> bool:
    return type(value) in (int, float) or is_turn(value)


def _single(cursor: Cursor) -> Iterator[tuple[Any, str]]:
    where = cursor.where
    yield cursor.value(), where


def _items(cursor: Cursor) -> Iterator[tuple[Any, str]]:
    for number, _ in enumerate(cursor.entries(), 1):
        where = f"{cursor.where}, row {number}"
        yield cursor.value(), where


def _object(cursor: Cursor, request: Request, depth: int) -> Iterator[tuple[Any, str]]:
    """An object is a row, a table by columns, rows by their ids, or a wrapper around rows."""
    where, content = cursor.where, content_names(request.column)
    fields: dict[str, Any] = {}
    passed_over, found, is_row = [], False, False
    for key in cursor.entries():
        name, start = plain_name(key), cursor.peek()
        nested = start in ("[", "{") and not is_row
        first = cursor.first_item() if nested and start == "[" else None
        asked = request.split is not None and name == plain_name(request.split)
        listed = name not in content and has_content(first, request.column) and not is_turn(first)
        is_split = name in HELD_OUT or name == "train"
        if nested and not asked and is_split and (request.split or name != "train"):
            passed_over.append(key)
            cursor.skip()
        elif nested and name not in content and (asked or listed or name in _WRAPPERS):
            if asked:
                request.followed.add("split")
            found = True
            if start == "{" and depth < _DEEPEST:
                yield from _object(cursor, request, depth + 1)
            else:
                yield from _under(fields.get("columns"), _items(cursor))
        elif nested and content & {"text"} == {name} and (start == "{" or isinstance(first, str)):
            found = True  # a column that needs no other, so it need not be held
            yield from (({key: value}, at) for value, at in _items(cursor))
        else:
            at, value = cursor.where, cursor.value()
            if not is_row and name not in content and has_content(value, request.column):
                found = True
                yield value, at
            elif len(fields) < _MOST_FIELDS:
                fields[key] = value
                is_row = is_row or (name in content and _column_values(name, value) is None)
    if passed_over and not found and not is_row:
        raise InputError(f"{where}: found the splits {some(passed_over)}; choose one with --split")
    if is_row or not found:
        yield from [(fields, where)] if is_row else _by_columns(fields, request.column, where)


def _under(names: Any, items: Iterator[tuple[Any, str]]) -> Iterator[tuple[Any, str]]:
    """pandas may write the columns' names once, and each row as a list."""
    named = isinstance(names, list) and all(isinstance(name, str) for name in names)
    for value, where in items:
        fits = named and isinstance(value, list) and len(value) == len(names)
        yield dict(zip(names, value, strict=True)) if fits else value, where


def _column_values(name: str, value: Any) -> list[Any] | None:
    """None if the value belongs to a single row."""
    if isinstance(value, Mapping):
        return list(value.values()) if all(key.isdigit() for key in value) else None
    if not isinstance(value, list) or (value and _is_item_of_row(value[0]) and name in CONTENT):
        return None
    return None if value and is_turn(value[0]) else value


def _by_columns(
    fields: dict[str, Any], column: str | None, where: str
) -> Iterator[tuple[Any, str]]:
    if not has_content(fields, column):
        yield fields, where
        return
    columns = {
        name: values
        for name in useful_columns(fields, column)
        if (values := _column_values(plain_name(name), fields[name])) is not None
    }
    if len({len(values) for values in columns.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(values)}" for name, values in columns.items())
        raise InputError(f"{where}: the columns differ in length: {lengths}")
    for number, row in enumerate(zip(*columns.values(), strict=True), 1):
        yield dict(zip(columns, row, strict=True)), f"{where}, row {number}"
