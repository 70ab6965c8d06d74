"""Undoing what storage does to a value: lists written as text, and nulls for absent fields."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

from orchestrator.data.limits import MAX_DEPTH, excess_of

_SPACED_NUMBERS = re.compile(r"\[?(?:\d{1,18}\b|[\s,])*+\]?")
_LONGEST_LITERAL = 4 << 20  # Python's parser needs a hundred times a text's size in memory


def parse_cell(value: Any) -> Any:
    """Parse a list or object stored as JSON or as pandas prints it. Other values pass through."""
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    text = value.strip()
    if not text.startswith(("[", "{")):
        return value if text else None
    try:
        parsed = json.loads(text, strict=False)
        may_be_deep = text.count("[") + text.count("{") > MAX_DEPTH
        return value if may_be_deep and excess_of(parsed) else parsed
    except (ValueError, RecursionError):
        if len(text) > _LONGEST_LITERAL:
            return value
    try:
        with warnings.catch_warnings(action="ignore"):
            # NumPy separates the items of an array by a line break alone.
            return ast.literal_eval(text.replace("}\n {", "}, {"))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return value


def parse_ids(value: Any) -> Any:
    """Parse a cell of token ids, which may also be written as `1 2 3` or `[1 2 3]`."""
    if isinstance(value, str) and value.strip() and _SPACED_NUMBERS.fullmatch(value.strip()):
        return [int(each) for each in re.findall(r"\d+", value)]
    return parse_cell(value)


def as_text(value: Any) -> str:
    """Return a string unchanged and anything else as JSON, so the model never sees a repr."""
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, default=str)


def is_missing(value: Any) -> bool:
    """Whether a value is None, or the NaN or NA that pandas uses for an empty cell."""
    is_nan = isinstance(value, float) and value != value
    return is_nan or value is None or type(value).__name__ == "NAType"


def without_nulls(value: Any, is_row: bool = True) -> Any:
    """Drop the null fields that Arrow adds to give a column's objects one schema."""
    if isinstance(value, Mapping if is_row else dict):
        return {k: without_nulls(v, False) for k, v in value.items() if is_row or v is not None}
    if not is_row and isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [without_nulls(each, False) for each in value]
    return value
