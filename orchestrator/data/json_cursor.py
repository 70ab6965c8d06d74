"""A walk through a JSON document of any size, a value at a time.

The standard decoder does the parsing. Streaming parsers cannot name the line of a fault.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from orchestrator.data.text import MAX_LINE, first_surrogate, not_utf8, too_long
from workers.errors import InputError

_CHUNK = 1 << 18
_MARGIN = 32  # a number, a word or an escape this near the buffer's end may go on
_SPACE = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder()


class Cursor:
    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._path = file, path
        self._buffer, self._at, self._line, self._ended = "", 0, 1, False

    @property
    def where(self) -> str:
        """Of the next value."""
        self.peek()
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        self._move(self._past_space(0))
        return self._buffer[self._at : self._at + 1]

    def value(self) -> Any:
        self.peek()
        value, length = self._decode(0)
        self._move(length)
        return value

    def first_item(self) -> Any:
        """Of the array that comes next, without moving on. None if it has none."""
        self.peek()
        offset = self._past_space(1)
        return None if self._buffer.startswith("]", self._at + offset) else self._decode(offset)[0]

    def entries(self) -> Iterator[Any]:
        """Stops before each value of the next array or object, with its number or its key."""
        closing = "]" if self.peek() == "[" else "}"
        self._move(1)
        number = 0
        while self.peek() != closing:
            if number:
                self._expect(",", f"',' or '{closing}'")
                if self.peek() == closing:  # a comma left behind after the last row
                    break
            number += 1
            if closing == "]":
                yield number
                continue
            if self.peek() != '"':
                raise self._broken("Expecting a name in double quotes", self._at)
            key = self.value()
            self._expect(":", "':'")
            yield key
        self._move(1)

    def skip(self) -> None:
        """Pass over a value whose items may together be too large to hold."""
        if self.peek() not in ("[", "{"):
            self.value()
            return
        for _ in self.entries():
            self.value()

    def _expect(self, mark: str, expected: str) -> None:
        if self.peek() != mark:
            raise self._broken(f"Expecting {expected}", self._at)
        self._move(1)

    def _decode(self, offset: int) -> tuple[Any, int]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at + offset)
                if self._ended or end < len(self._buffer) - _MARGIN:
                    return value, end - self._at
            except json.JSONDecodeError as error:
                open_ended = error.msg.startswith("Unterminated")
                if self._ended or not (open_ended or error.pos >= len(self._buffer) - _MARGIN):
                    raise self._broken(error.msg, error.pos) from None
            except RecursionError:
                raise self._broken("nested too deeply", self._at) from None
            except ValueError:
                raise self._broken("a number is too long", self._at) from None
            self._read_more(offset)

    def _past_space(self, offset: int) -> int:
        while True:
            end = _SPACE.match(self._buffer, self._at + offset).end()  # type: ignore[union-attr]
            if end < len(self._buffer) or self._ended:
                return end - self._at
            self._read_more(offset)

    def _move(self, length: int) -> None:
        self._line += self._buffer.count("\n", self._at, self._at + length)
        self._at += length

    def _read_more(self, offset: int) -> None:
        held = len(self._buffer) - self._at
        if held > MAX_LINE + _MARGIN:
            raise too_long(f"{self._path}, line {self._line_of(self._at + offset)}")
        chunk = self._file.read(max(_CHUNK, min(held, MAX_LINE - held)))
        self._buffer, self._at, self._ended = self._buffer[self._at :] + chunk, 0, not chunk
        if not chunk.isascii() and (bad := first_surrogate(chunk)) is not None:
            raise not_utf8(f"{self._path}, line {self._line_of(held + bad)}")

    def _line_of(self, position: int) -> int:
        return self._line + self._buffer.count("\n", self._at, position)

    def _broken(self, cause: str, position: int) -> InputError:
        line = self._line_of(position)
        if self._ended and position >= len(self._buffer):
            cause = "the file ends too soon"
        within = f", in the value that starts on line {self._line}" if line != self._line else ""
        cause = cause.removesuffix(" at").removesuffix(" starting")
        return InputError(f"{self._path}, line {line}: not valid JSON ({cause}){within}")
