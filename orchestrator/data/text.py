"""Turning files into lines: xopen decompresses them, and charset-normalizer names the encoding."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes
from xopen import xopen

from workers.errors import InputError

MAX_LINE = 64 << 20  # characters, in a line or in a row of any format
_SAMPLE = 4 << 20  # bytes from which the encoding is told
_MOST_MESS = 1.1  # the library's default refuses Finnish, and 2 takes Cyrillic for Western text
_INSIDE_CHARACTER = re.compile(rb"[\x80-\xbf]|.?[\xdc-\xdf]", re.DOTALL)  # of UTF-8 or UTF-16
_UNDECODED = re.compile("[\udc80-\udcff]")  # what `surrogateescape` makes of a bad byte


@dataclass(frozen=True)
class LineAt:
    """A line reached by seeking. Its number is counted only if a message needs it."""

    path: Path
    offset: int

    def __str__(self) -> str:
        with self.path.open("rb") as file:
            chunks = iter(lambda: file.read(min(self.offset - file.tell(), 1 << 20)), b"")
            before = sum(chunk.count(b"\n") for chunk in chunks)
        return f"{self.path}, line {before + 1}"


Where = str | LineAt  # a row's place, for messages


def too_long(where: Where) -> InputError:
    return InputError(f"{where}: longer than {MAX_LINE:,} characters, the limit for a row")


def checked(line: str, where: Where) -> str:
    if len(line) > MAX_LINE:
        raise too_long(where)
    if not line.isascii() and _UNDECODED.search(line):
        raise InputError(f"{where}: not UTF-8 text; save the file as UTF-8")
    return line.removeprefix("\ufeff")  # files joined end to end have a mark on later lines too


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise InputError(f"{path} is not a file" if path.exists() else f"no such file: {path}")
    try:
        # Given no name, xopen goes by the content: browsers unpack a file and keep its `.gz`.
        with open(os.open(path, os.O_RDONLY), "rb") as file:
            yield xopen(file, "rb", threads=0)  # 0: no subprocess
    except InputError:
        raise
    except Exception as error:  # each decompressor has its own error class
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise InputError(f"cannot read {path}: {cause}") from None


def is_compressed(path: Path) -> bool:
    with open_bytes(path) as file:
        return not isinstance(getattr(file, "raw", None), io.FileIO)


def encoding_of(path: Path, cp1252: bool = False) -> str:
    """UTF-8 if no candidate fits, so that reading names the line of the first bad byte."""
    with open_bytes(path) as file:
        head = file.read(_SAMPLE + 2)
    end = next((at for at in range(_SAMPLE, 0, -4) if not _INSIDE_CHARACTER.match(head, at)), 0)
    # Nearly any bytes are valid UTF-16, but only real UTF-16 and UTF-32 text has zero bytes.
    wide = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"] if b"\0" in head else []
    candidates = ["utf_8", *wide, *(["cp1252"] if cp1252 else [])]
    best = from_bytes(
        head[:end], threshold=_MOST_MESS, cp_isolation=candidates, preemptive_behaviour=False
    ).best()
    return best.encoding if best else "utf_8"


def read_lines(path: Path, encoding: str, most: int | None = None) -> Iterator[str]:
    """With `most`, a longer line comes in pieces of so many characters."""
    number = 1
    with open_bytes(path) as raw, io.TextIOWrapper(raw, encoding, "surrogateescape") as file:
        while line := file.readline(most or MAX_LINE + 1):
            yield checked(line, f"{path}, line {number}")
            number += line.endswith("\n")


def read_text(path: Path) -> str:
    return "".join(read_lines(path, encoding_of(path)))


def refuse_giant_lines(path: Path) -> None:
    """Probe eight places, as a draw could pass through gigabytes before it met such a line."""
    size = path.stat().st_size
    with open_bytes(path) as file:
        for offset in range(0, size - MAX_LINE, max(MAX_LINE, size // 8)):
            file.seek(offset)
            if len(file.readline(MAX_LINE + 1)) > MAX_LINE:
                raise too_long(LineAt(path, offset))


def lines_between(path: Path, start: int, stop: int) -> Iterator[tuple[LineAt, str]]:
    """The lines that begin in a range of bytes, so that a long line is no likelier than a short."""
    with open_bytes(path) as file:
        if start:  # skip the rest of a line that began earlier
            file.seek(start - 1)
            file.readline(stop - start + 1)
        while (offset := file.tell()) < stop and (raw := file.readline(MAX_LINE + 1)):
            where = LineAt(path, offset)
            if len(raw) > MAX_LINE:
                raise too_long(where)
            yield where, checked(raw.decode(errors="surrogateescape"), where).rstrip("\r\n")
