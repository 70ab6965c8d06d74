"""Opening text files as people save them: compressed or not, in Unicode or Windows-1252."""

import io
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xopen import xopen

from workers.errors import InputError

MAX_LINE = 64 << 20  # characters, in a line or in a row of any format
_UNDECODED = re.compile("[\ud800-\udfff]")  # what `open_text` makes of a bad byte
# Bytes that Windows-1252 would misread: runs of another script, unassigned ones, and UTF-8.
_NOT_WESTERN = re.compile(
    rb"[\x80-\xff]{6}|[\xc0-\xff]{4}|[\x81\x8d\x8f\x90\x9d]|[\xc2\xc3][\x80-\xbf]|\xe2\x80"
)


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


def not_utf8(where: Where) -> InputError:
    return InputError(f"{where}: not UTF-8 text; save the file as UTF-8")


@contextmanager
def open_bytes(path: Path, decompress: bool = True) -> Iterator[Any]:
    if not path.is_file():
        raise InputError(
            f"{path} is a folder, not a file" if path.is_dir() else f"no such file: {path}"
        )
    compressed = False
    try:
        # Given no name, xopen goes by the content: browsers unpack a file and keep its `.gz`.
        with open(os.open(path, os.O_RDONLY), "rb") as file:
            stream = xopen(file, "rb", threads=0) if decompress else file  # 0: no subprocess
            compressed = stream is not file
            yield stream
    except Exception as error:  # each decompressor has its own error class
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        if compressed and not isinstance(error, InputError):
            raise InputError(f"{path} is damaged or cut short: {error}") from None
        raise


def is_compressed(path: Path) -> bool:
    with open_bytes(path) as file:
        return not isinstance(getattr(file, "raw", None), io.FileIO)


@contextmanager
def open_text(path: Path, decompress: bool = True) -> Iterator[io.TextIOWrapper]:
    """Bad bytes are let through as surrogates, so that a message can name their line."""
    with open_bytes(path, decompress) as raw:
        encoding = json.detect_encoding(raw.peek(4)[:4])  # UTF-8, -16 or -32, in any kind of text
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        try:
            with io.TextIOWrapper(raw, encoding=encoding, errors=errors) as file:
                yield file
        except UnicodeError as error:
            raise InputError(f"{path} is not valid text: {error}") from None


def read_lines(
    path: Path, on_cp1252: Callable[[], None] | None = None, decompress: bool = True
) -> Iterator[tuple[int, str]]:
    """Numbered lines. Windows-1252 is accepted only with `on_cp1252`, which is then called."""
    with open_text(path, decompress) as file:
        may_be_cp1252 = file.encoding == "utf-8"
        first_bad = 0
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise too_long(f"{path}, line {number}")
            if not line.isascii() and (first_bad or _UNDECODED.search(line)):
                first_bad = first_bad or number
                raw = line.encode(errors="surrogateescape") if may_be_cp1252 else None
                if raw is None or on_cp1252 is None or _NOT_WESTERN.search(raw):
                    raise not_utf8(f"{path}, line {first_bad}")
                on_cp1252()
                line = raw.decode("cp1252")
            elif not line.isascii():
                may_be_cp1252 = False
            yield number, line.removeprefix("\ufeff")


def read_text(path: Path) -> str:
    return "".join(line for _, line in read_lines(path, decompress=False))


def can_seek_lines(path: Path) -> bool:
    """Whether `lines_between` can read it: uncompressed UTF-8, with line feeds."""
    with open_bytes(path, decompress=False) as file:
        head = file.read(1 << 20)
    if is_compressed(path) or not json.detect_encoding(head).startswith("utf-8"):
        return False
    whole_lines = head.rpartition(b"\n")[0].decode(errors="surrogateescape")
    return (b"\n" in head or b"\r" not in head) and not _UNDECODED.search(whole_lines)


def refuse_giant_lines(path: Path) -> None:
    """Probe eight places, as a draw could pass through gigabytes before it met such a line."""
    size = path.stat().st_size
    with open_bytes(path, decompress=False) as file:
        for offset in range(0, size - MAX_LINE, max(MAX_LINE, size // 8)):
            file.seek(offset)
            if len(file.readline(MAX_LINE + 1)) > MAX_LINE:
                raise too_long(LineAt(path, offset))


def lines_between(path: Path, start: int, stop: int) -> Iterator[tuple[LineAt, str]]:
    """The lines that begin in a range of bytes, so that a long line is no likelier than a short."""
    with open_bytes(path, decompress=False) as file:
        if start:  # skip the rest of a line that began earlier
            file.seek(start - 1)
            file.readline(stop - start + 1)
        while (offset := file.tell()) < stop and (raw := file.readline(MAX_LINE + 1)):
            where = LineAt(path, offset)
            if len(raw) > MAX_LINE:
                raise too_long(where)
            try:
                yield where, raw.decode("utf-8-sig").rstrip("\r\n")
            except UnicodeDecodeError:
                raise not_utf8(where) from None
