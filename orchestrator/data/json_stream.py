"""A JSON document of any size, parsed by ijson into events that know their line."""

import itertools
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

import ijson

from orchestrator.data.text import MAX_LINE, not_utf8, too_long
from workers.errors import InputError

Event = tuple[tuple[str, Any], int]  # ijson's name and value for it, and its line
_CHUNK = 1 << 18  # characters
# Python's `json.dump` writes two things outside the standard: NaN, which ijson refuses, and half
# a surrogate pair (of an emoji cut in two), which ijson would merge with the next character.
_NAN_FIELD = re.compile(r'":(?<=\w":) ?(?:NaN|-?Infinity)')
_HALF_PAIR = re.compile(r"\\(?i:(\\|ud[89ab]\w\w\\ud[c-f]\w\w)|ud[89a-f]\w\w)")
# A comma left after the last row. No string spans lines, so this cannot match inside one.
_TRAILING_COMMA = re.compile(r",(?=[^\S\n]*\n\s*[\]}]|\s*[\]}][\s\]}]*\n)")


class JsonStream:
    """Each method takes the event that starts a value, and reads on from there."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self._path = path
        self._held = 0  # characters parsed for the value that is being built
        self.events: Iterator[Event] = itertools.chain.from_iterable(self._parse(file))

    def where(self, start: Event) -> str:
        return f"{self._path}, line {start[1]}"

    def children(self, start: Event) -> Iterator[tuple[Any, Event]]:
        """The key (None in an array) and start of each child, which the caller must consume."""
        while (event := next(self.events))[0][0] not in ("end_map", "end_array"):
            yield (event[0][1], next(self.events)) if start[0][0] == "start_map" else (None, event)

    def value(self, start: Event) -> Any:
        self._held = 0
        try:
            return _build(*start[0], self.events)
        except RecursionError:
            raise InputError(f"{self.where(start)}: not valid JSON (nested too deeply)") from None

    def first_item(self, start: Event) -> Any:
        """Of an array, without consuming it. None for an empty array or any other value."""
        if start[0][0] != "start_array":
            return None
        self.events, saved = itertools.tee(self.events)
        first = self.value(next(self.events))
        self.events = saved
        return first

    def _parse(self, file: IO[str]) -> Iterator[Iterator[Event]]:
        """ijson counts no lines, so it is given one at a time."""
        events = ijson.sendable_list()
        parser = ijson.basic_parse_coro(events, multiple_values=True)
        line = 1
        text = ""
        try:
            for chunk in itertools.chain(iter(lambda: file.readline(_CHUNK), ""), [""]):
                self._held += len(chunk)
                if self._held > MAX_LINE + 2 * _CHUNK:
                    raise too_long(f"{self._path}, line {line}")
                text += chunk
                # Text from the last comma on waits for the next chunk, so no pattern is split.
                is_whole = not chunk or (chunk[-1] == "\n" and not text.rstrip().endswith(","))
                cut = len(text) if is_whole else max(text.rfind(","), 0)
                if ready := _standard(text[:cut], at_end=not chunk):
                    parser.send(ready.encode())
                yield zip(events, itertools.repeat(line))
                events.clear()
                text = text[cut:]
                line += chunk.endswith("\n")
            parser.close()
            yield zip(events, itertools.repeat(line))
        except UnicodeEncodeError:
            raise not_utf8(f"{self._path}, line {line}") from None
        except ijson.JSONError as error:
            cause = str(error).partition("\n")[0]  # the rest quotes the data
            raise InputError(f"{self._path}, line {line}: not valid JSON ({cause})") from None
        except (ArithmeticError, SystemError):  # from Decimal, and from int past 4,300 digits
            raise InputError(f"{self._path}, line {line}: a number is too long") from None


def _standard(text: str, at_end: bool) -> str:
    """Rewrite the three patterns above as standard JSON."""
    text = _TRAILING_COMMA.sub("", text.removeprefix("\ufeff") + ("\n" if at_end else ""))
    text = text.removesuffix("\n") if at_end else text
    text = _NAN_FIELD.sub('":null', text)
    return _HALF_PAIR.sub(lambda found: found[0] if found[1] else "?", text)


def _build(name: str, value: Any, events: Iterator[Event]) -> Any:
    if name == "start_array":
        items = []
        while (event := next(events)[0])[0] != "end_array":
            items.append(event[1] if type(event[1]) is int else _build(*event, events))
        return items
    if name == "start_map":
        fields = {}
        while (key := next(events)[0][1]) is not None:
            fields[key] = _build(*next(events)[0], events)
        return fields
    return float(value) if isinstance(value, Decimal) else value
