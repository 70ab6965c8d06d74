"""Which of a row's tokens count: as its own mask says, or as spans of its text do."""

import bisect
import difflib
import math
from collections.abc import Iterable, Sequence
from typing import Any

from orchestrator.data.records import parse_cell

MASKS = ("loss_mask", "assistant_masks", "completion_mask", "labels")  # the first that a row has
_IGNORED = -100  # as a label


def read_mask(given: dict[str, Any], ids: int | None) -> bytes | None:
    """Return the row's loss mask, a byte for each of its `ids` tokens, or None if it has none.

    A mask that is not a list of numbers comes back empty, and is refused only if it is used.
    """
    for name in (name for name in MASKS if name in given):
        values = _numbers(given[name])
        are_classes = name == "labels" and len(values) != ids and _IGNORED not in values
        if values and not are_classes:
            left_out = _IGNORED if name == "labels" else 0
            is_sound = all(map(math.isfinite, values))
            return bytes(each != left_out for each in values) if is_sound else b""
    return None


def _numbers(value: Any) -> list[float]:
    """Parse a list of numbers, with NaN for each item that is not one."""
    if isinstance(value, str):  # in JSON, or as Python or NumPy prints it
        words = value.lower().translate(str.maketrans("[],", "   ")).split()
        value = [{"true": 1, "false": 0}.get(word, word) for word in words]
    values = parse_cell(value)
    if isinstance(values, list) and len(values) == 1 and isinstance(values[0], list):
        values = values[0]  # a batch of one
    return list(map(_number, values if isinstance(values, list | tuple) else [values]))


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan


def mask_of_spans(
    tokenizer: Any, text: str, encoding: Any, spans: Iterable[tuple[int, int]], length: int
) -> list[bool]:
    """Mark the tokens that overlap the character `spans` of `text`, at least up to `length`."""
    ids = encoding["input_ids"]
    mask = [False] * len(ids)
    offsets = encoding.get("offset_mapping")
    for start, end in spans:
        if offsets is not None:
            first = bisect.bisect_right(offsets, start, key=lambda each: each[1])
            last = bisect.bisect_left(offsets, end, key=lambda each: each[0])
        else:  # a tokenizer in Python gives no offsets
            before = tokenizer(text[:start], add_special_tokens=False, verbose=False)["input_ids"]
            first = common_prefix_length(before, ids)
            last = len(tokenizer(text[:end], add_special_tokens=False, verbose=False)["input_ids"])
        if first >= min(length, len(ids)):
            break
        mask[first:last] = [True] * len(mask[first:last])
    return mask


def common_prefix_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return the length of the longest common prefix."""
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def align_mask(mask: list[bool], ids: list[int], expanded: list[int]) -> list[bool]:
    """Align a mask over `ids` with `expanded`, the same text with its image tokens inserted."""
    carried = [False] * len(expanded)
    matcher = difflib.SequenceMatcher(None, expanded, ids, autojunk=False)
    for there, here, size in matcher.get_matching_blocks():
        carried[there : there + size] = mask[here : here + size]
    return carried
