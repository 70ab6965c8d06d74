"""Turning a record into a `Row` of one of three forms: text, a conversation or token ids."""

import difflib
import functools
import itertools
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.base.redaction import harmless
from orchestrator.data.cells import as_text, is_missing, parse_cell, parse_ids
from orchestrator.data.chat.turns import Message, is_nonempty, is_turn, read_turns
from orchestrator.data.images import bytes_held, find_images
from orchestrator.data.masks import MASKS, read_mask
from orchestrator.data.records import Record, Request
from orchestrator.data.text import MAX_LINE, Where, too_long
from workers.errors import InputError, some

_CHATS = ("messages", "conversations", "conversation")
CONTENT = ("input_ids", *_CHATS, "text", "instruction")  # of those that a row has, the first counts
_INPUTS = ("input", "context")
_OUTPUTS = ("output", "response")
_OF_CHATS = ("tools", "functions", "system", "history", "function_call", *_INPUTS, *_OUTPUTS)
_AUXILIARY = ("attention_mask", "image", "images", *MASKS, *_OF_CHATS)
_NAMES_IDS = re.compile(r"(?:^|_)(?:ids|tokens)$")


@dataclass(frozen=True)
class Row:
    """Exactly one of `text`, `messages` and `ids` is set."""

    where: Where
    text: str | None = None
    messages: list[Message] | None = None
    ids: list[int] | None = None
    tools: Any = None
    images: list[Any] = field(default_factory=list)
    source: int = 0  # its source's place in a mix
    mask: bytes | None = None  # the row's own, nonzero at the tokens that count
    revised: bool = False  # whether the first release read it otherwise

    @property
    def size(self) -> int:
        """In characters, roughly."""
        held = sum(map(bytes_held, self.images)) if self.images else 0
        if self.messages is not None:
            return held + sum(len(str(value)) for each in self.messages for value in each.values())
        return held + len(self.text or "") + 4 * len(self.ids or ())


@functools.lru_cache(maxsize=1024)
def normalize_name(name: Any) -> str:
    """`Input IDs` is `input_ids`."""
    return re.sub(r"[\s-]+", "_", str(name).strip("\ufeff\u200b").strip().lower())


def content_names(column: str | None) -> set[str]:
    """The normalized names of the columns that can hold a row's content."""
    if column is None:
        return set(CONTENT)
    parts = [column, *column.split("+")]
    return {normalize_name(name) for part in parts for name in (part, part.partition(".")[0])}


def has_content(value: Any, column: str | None) -> bool:
    return isinstance(value, Mapping) and not content_names(column).isdisjoint(
        map(normalize_name, value)
    )


def useful_columns(names: Collection[str], column: str | None) -> list[str]:
    """Those worth reading; all of them if none makes a row, so that the refusal lists them."""
    content = content_names(column)
    if content.isdisjoint(map(normalize_name, names)):
        return list(names)
    return [name for name in names if normalize_name(name) in {*content, *_AUXILIARY}]


def unknown_columns(names: Iterable[Any], column: str | None, where: Where) -> InputError:
    names = [harmless(str(name)[:40]) for name in names]
    found = f"{where}: found the columns {some(names, 30)}"
    if column is None:
        return InputError(
            f"{found}; a row needs text, messages, conversations, instruction or input_ids, or "
            "--column must name the one to use"
        )
    near = difflib.get_close_matches(column, names, n=1)
    hint = f" (did you mean {near[0]!r}?)" if near else ""
    return InputError(f"{found}, but not {column!r}{hint}")


def read_row(record: Record, request: Request) -> Row | None:
    """None for a row with nothing in it."""
    value, where, _ = record
    if isinstance(value, Mapping):
        columns = _columns(value, request.column, where)
    elif is_missing(value):
        return None
    else:
        columns = {_form_of(value): value}
    given = {name: each for name, each in columns.items() if not is_missing(each)}
    row = _token_ids(given, where) if "input_ids" in given else None
    if row is None:
        row = _text_or_chat(given, record, request)
        if row is not None and (mask := read_mask(given, None)) is not None:
            row = replace(row, mask=mask)
    if row is None and columns and columns.keys().isdisjoint(CONTENT):
        raise unknown_columns(value, None, where)
    if row is not None and row.size > MAX_LINE and not row.images:
        raise too_long(where)
    if row is not None and row.messages and _text(given, "text", where, strict=False).strip():
        request.notice("its rows have both turns and text; the turns are used (see --column)")
    return row


def _columns(value: Mapping[Any, Any], column: str | None, where: Where) -> dict[str, Any]:
    """The row under normalized names. With `column`, that is its only content."""
    columns: dict[str, Any] = {}
    for name, each in value.items():
        plain = normalize_name(name)
        if name == column or is_missing(columns.get(plain)):
            columns[plain] = each
        elif column not in value and plain in content_names(column) and not is_missing(each):
            twins = " and ".join(repr(n) for n in value if normalize_name(n) == plain)
            raise InputError(f"{where}: has the columns {twins}; choose one with --column")
    if column is None or not columns:
        return columns
    rest = {name: each for name, each in columns.items() if name not in CONTENT}
    name = normalize_name(column)
    try:
        if name in columns or "+" not in column:
            chosen = _look_up(columns, column)
            if name in CONTENT and (name != "text" or isinstance(chosen, str)):
                return rest | {name: chosen}
            return rest | _under_form_name(name, chosen)
        asked, answered = (_look_up(columns, each) for each in column.split("+", 1))
    except KeyError:
        raise unknown_columns(value, column, where) from None
    if isinstance(asked, list) and isinstance(answered, list):
        return rest | {"messages": asked + answered}
    return rest | dict.fromkeys(_INPUTS + _OUTPUTS) | {"instruction": asked, "output": answered}


def _look_up(columns: dict[str, Any], column: str) -> Any:
    if normalize_name(column) in columns:
        return columns[normalize_name(column)]
    found: Any = columns
    for step in column.split("."):
        if (found := parse_cell(found)) is None:
            return None
        if not isinstance(found, Mapping):
            raise KeyError(column)
        found = {normalize_name(name): each for name, each in found.items()}[normalize_name(step)]
    return found


def _under_form_name(name: str, value: Any) -> dict[str, Any]:
    """A column of another name, under the name of the form that it holds."""
    if isinstance(value, str):
        # Prose may look like a list of numbers, so ids in a string also need a fitting name.
        inside = parse_ids(value) if _NAMES_IDS.search(name) else parse_cell(value)
        first = inside[0] if isinstance(inside, list) and inside else None
        if is_turn(first) or (type(first) is int and _NAMES_IDS.search(name)):
            value = inside
    return {_form_of(value): value}


def _form_of(value: Any) -> str:
    if not isinstance(value, list | tuple) and not getattr(value, "ndim", 0):
        return "text"
    first = value[0] if len(value) else None
    return "messages" if isinstance(first, Mapping) else "input_ids"


def _text_or_chat(given: dict[str, Any], record: Record, request: Request) -> Row | None:
    _, where, folder = record
    images = find_images(given.get("images", given.get("image")), folder, where)
    turns = next(filter(None, (parse_cell(given[name]) for name in _CHATS if name in given)), None)
    text = "" if turns else _text(given, "text", where)
    revised = "functions" in given
    if not turns and not text.strip() and "instruction" in given:
        turns = _history(given, request) + _instruction(given)
        plain = all(isinstance(given.get(n, ""), str) for n in ("instruction", *_INPUTS, *_OUTPUTS))
        revised = revised or not plain or "history" in given or "function_call" in given
    if not turns:
        return Row(where, text=text, images=images) if text.strip() or images else None
    messages = read_turns(turns, images, folder, where)
    if not images and not any(map(is_nonempty, messages)):
        return None
    system = _text(given, "system", where, strict=False)
    if system.strip() and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    if not isinstance(tools := parse_cell(given.get("tools")), list | tuple | None):
        raise InputError(f"{where}: tools must be a list, or such a list in JSON")
    if not tools and isinstance(functions := parse_cell(given.get("functions")), list):
        tools = [{"type": "function", "function": parse_cell(each)} for each in functions]
    tools = tools and [parse_cell(each) for each in tools]
    return Row(where, messages=messages, tools=tools, images=images, revised=revised)


def _history(given: dict[str, Any], request: Request) -> list[Message]:
    """The turns before an instruction: pairs of a question and its answer, or turns."""
    history = parse_cell(given.get("history")) or []
    turns = []
    for each in map(parse_cell, history if isinstance(history, list | tuple) else [None]):
        if is_turn(each):
            turns.append(each)
        elif isinstance(each, list | tuple) and len(each) == 2:
            turns += [
                {"role": "user", "content": each[0]},
                {"role": "assistant", "content": each[1]},
            ]
        else:
            request.notice("a history that is neither turns nor pairs of them is left out")
    return turns


def _instruction(given: dict[str, Any]) -> list[Message]:
    def first(*names: str) -> str:
        values = (given.get(name, "") for name in names)
        texts = (as_text(each) if isinstance(each, dict | list) else str(each) for each in values)
        return next(filter(None, texts), "")

    prompt = "\n\n".join(filter(None, (first("instruction"), first(*_INPUTS))))
    pairs = (("user", prompt), ("assistant", first(*_OUTPUTS)))
    turns: list[Message] = [{"role": role, "content": text} for role, text in pairs if text]
    if isinstance(call := parse_cell(given.get("function_call")), dict | list) and call:
        answer = turns.pop() if first(*_OUTPUTS) else {"role": "assistant", "content": ""}
        turns.append(answer | {"function_call": call})
    return turns


def _text(given: dict[str, Any], name: str, where: Where, strict: bool = True) -> str:
    text = given.get(name, "")
    if isinstance(text, str):
        return text if text.isascii() else text.encode(errors="replace").decode()
    if strict:
        raise InputError(f"{where}: {name} must be a string, not {type(text).__name__}")
    return ""


def _token_ids(given: dict[str, Any], where: Where) -> Row | None:
    ids = parse_ids(given["input_ids"]) or []
    mask = parse_ids(given.get("attention_mask"))
    if isinstance(ids, list) and len(ids) == 1 and isinstance(ids[0], list):  # a batch of one
        ids = ids[0]
        mask = mask[0] if isinstance(mask, list) and len(mask) == 1 else mask
    if not isinstance(ids, list | tuple) or not set(map(type, ids)) <= {int}:
        raise InputError(f"{where}: input_ids must be a list of whole numbers")
    if ids and mask is not None and (not isinstance(mask, list | tuple) or len(mask) != len(ids)):
        raise InputError(f"{where}: attention_mask must be as long as input_ids")
    counted = read_mask(given, len(ids))
    if counted and mask:  # one of another length is left empty, and refused only if it is used
        counted = bytes(itertools.compress(counted, mask)) if len(counted) == len(ids) else b""
    ids = list(itertools.compress(ids, mask) if mask else ids)
    return Row(where, ids=ids, mask=counted) if ids else None
