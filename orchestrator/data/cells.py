"""Lists and objects that a table or a dataset has stored as text."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

_SPACED_NUMBERS = re.compile(r"\[?[\d\s,]*+\]?")
_LONGEST_LITERAL = 4 << 20  # Python's parser needs a hundred times a text's size in memory


def unpacked(value: Any) -> Any:
    """What a string spells in JSON, or as pandas writes it; else the value as it is."""
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    text = value.strip()
    if not text.startswith(("[", "{")):
        return value if text else None
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        if len(text) > _LONGEST_LITERAL:
            return value
    try:
        with warnings.catch_warnings(action="ignore"):
            # NumPy parts the items of an array by a line break alone.
            return ast.literal_eval(text.replace("}\n {", "}, {"))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return value


def numbers(value: Any) -> Any:
    """As `unpacked`, and also `1 2 3` or `[1 2 3]`."""
    if isinstance(value, str) and value.strip() and _SPACED_NUMBERS.fullmatch(value.strip()):
        found = re.findall(r"\d+", value)
        return [int(each) for each in found] if all(len(each) < 19 for each in found) else value
    return unpacked(value)


def is_missing(value: Any) -> bool:
    """None, or what pandas puts in its place."""
    if isinstance(value, float):
        return value != value
    return value is None or type(value).__name__ == "NAType"


def without_nulls(row: Any) -> Any:
    """Arrow gives each object every field that any object in its column has. This undoes that."""
    if not isinstance(row, Mapping):
        return row
    return {name: _pruned(value) for name, value in row.items()}


def _pruned(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _pruned(each) for name, each in value.items() if each is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_pruned(each) for each in value]
    return value
