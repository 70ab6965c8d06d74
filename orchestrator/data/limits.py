"""Limits on what is read, so that a small or damaged file cannot take hours or all the memory.

They count rows and bytes and never time, so the same data is accepted on every machine.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import yaml

from workers.errors import InputError, size

MAX_LINE = 64 << 20  # characters, in a line or in a row of any format
MAX_ROW_LINES = 4_000_000  # that one row of a table or a JSON document may be spread over
MAX_DEPTH = 100  # levels of lists and objects in a conversation
MAX_VALUES = 2_000_000  # in a conversation
MAX_EMPTY = 1_100_000  # rows; a spreadsheet may save all of its 1,048,576
MAX_EXPANDED = 256 << 20  # bytes that any file may decompress to, beyond `_MAX_RATIO`
_MAX_RATIO = 100  # real text compresses 3 to 10 times
_EMPTY_PER_ROW = 100
_MOST_PER_ROW = 2 << 20  # bytes


def too_long(where: object) -> InputError:
    return InputError(f"{where}: longer than {MAX_LINE:,} characters, the limit for a row")


def too_many_lines(where: object, lines: str = "lines") -> InputError:
    return InputError(f"{where}: more than {MAX_ROW_LINES:,} {lines}, the limit for a row")


@dataclass
class ReadBudget:
    """Bounds the reading that gives no rows. Each usable row raises both limits.

    Data that is repetitive but useful, such as rows that share a long prompt, is therefore read
    however well it compresses.
    """

    empty_rows: int = 0
    usable_rows: int = 0
    usable_bytes: int = 0

    def count_usable(self, characters: int) -> None:
        """Record a usable row of this size, which raises the limits."""
        self.usable_rows += 1
        # In the file, a row also has escapes, names and columns that are not used.
        self.usable_bytes += min(8 * characters + 1024, _MOST_PER_ROW)

    def count_empty(self, where: object) -> None:
        """Record a row that is empty or unused, and refuse the data if there are too many."""
        self.empty_rows += 1
        if self.empty_rows > MAX_EMPTY + _EMPTY_PER_ROW * self.usable_rows:
            raise InputError(
                f"{where}: {self.empty_rows:,} rows so far are empty or unused, and only "
                f"{self.usable_rows:,} are usable; the limit is {MAX_EMPTY:,}, and "
                f"{_EMPTY_PER_ROW} more for each usable row"
            )

    def check_expansion(
        self, expanded: int, stored: int, where: object, ratio: int = _MAX_RATIO
    ) -> int:
        """Refuse `stored` bytes that decompress to too many, and otherwise return the limit."""
        limit = MAX_EXPANDED + ratio * stored + self.usable_bytes
        if expanded > limit:
            raise InputError(
                f"{where}: {size(stored)} of the file expand to {size(expanded)}; the limit is "
                f"{size(MAX_EXPANDED)} more than {ratio} times its size"
            )
        return limit


def excess_of(value: Any, depth: int = MAX_DEPTH, values: int = MAX_VALUES) -> str | None:
    """Say how nested lists and mappings pass the limits, or return None if they do not.

    A value counts wherever it appears, as YAML's aliases let a few objects stand for billions.
    """
    level = [value]
    count = characters = 0
    for _ in range(depth + 1):
        below: list[Any] = []
        for each in level:
            if isinstance(each, str):
                characters += len(each)
            elif isinstance(each, list | tuple | Mapping):
                count += len(each)
                if count > values:
                    return f"holds more than {values:,} values"
                below += each.values() if isinstance(each, Mapping) else each
        if characters > MAX_LINE:
            return f"is longer than {MAX_LINE:,} characters"
        if not (level := below):
            return None
    return f"is nested more than {depth} levels deep"


def yaml_excess(text: str, loader: Any, depth: int, values: int) -> str | None:
    """Say which limit a YAML text passes, or return None if it is safe to load with `loader`.

    The parser's events are counted, as building the values recurses and aliases multiply them.
    """
    count = 0
    opened: list[tuple[str | None, int]] = []  # each collection's anchor, and the count before it
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(text, loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = count - before
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                return "may have no alias that stands inside what it stands for"
            count += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.NodeEvent):
            count += 1
        if len(opened) > depth:
            return f"may be nested {depth} levels deep"
        if count > values:
            return f"may have {values:,} values, aliases included"
    return None
