"""Turning files into lines: xopen decompresses them, and chardet names the encoding."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import chardet
from xopen import xopen

from orchestrator.data import limits
from orchestrator.data.limits import MAX_LINE, ReadBudget, too_long
from workers.errors import InputError

WINDOWS_1252 = "cp1252"
_SAMPLE = 4 << 20  # bytes from which the encoding is detected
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


def read_lines(
    path: Path, encoding: str, budget: ReadBudget, most: int | None = None
) -> Iterator[str]:
    """Yield a file's lines with their ends. With `most`, longer lines come in pieces that long."""
    number = 1
    blank = expanded = allowed = 0
    with open_bytes(path) as raw, io.TextIOWrapper(raw, encoding, "surrogateescape") as file:
        while line := file.readline(most or MAX_LINE + 1):
            if len(line) > MAX_LINE or not line.isascii():
                line = _checked(line, encoding, f"{path}, line {number}")
            if (expanded := expanded + len(line) + 1) > allowed:
                stored = os.lseek(raw.fileno(), 0, os.SEEK_CUR)
                allowed = budget.check_expansion(expanded, stored, f"{path}, line {number}")
            if (blank := 0 if line and not line.isspace() else blank + 1) > limits.MAX_EMPTY:
                raise InputError(
                    f"{path}, line {number}: over {limits.MAX_EMPTY:,} blank lines in a row, "
                    "which is the limit"
                )
            yield line
            number += line.endswith("\n")


def read_text(path: Path, most: int = MAX_LINE) -> str:
    """Read a Unicode file of at most `most` characters, which may be compressed."""
    encoding = encoding_of(path).replace(WINDOWS_1252, "utf-8")
    text = io.StringIO()
    for line in read_lines(path, encoding, ReadBudget(), most + 1):
        text.write(line)
        if text.tell() > most:
            raise InputError(f"{path} is too large; the limit is {most >> 20} MiB of text")
    return text.getvalue()


def encoding_of(path: Path) -> str:
    """Detect a Unicode encoding or Windows-1252, which is what Excel and Notepad save.

    Other code pages cannot be told apart reliably. For those, and for damaged UTF-8, the answer
    is UTF-8, so that reading refuses the first line with a bad byte.
    """
    with open_bytes(path) as file:
        sample = file.read(_SAMPLE)
    if b"\0" not in sample:  # ASCII lines fit every code page, and would outweigh the others
        sample = b"\n".join(line for line in sample.splitlines() if not line.isascii())
    # DOS's Hebrew is excluded because chardet takes a lone euro sign for its aleph.
    guesses = chardet.detect_all(
        sample, ignore_threshold=True, prefer_superset=True, exclude_encodings=["cp862", "cp856"]
    )
    best = str(guesses[0]["encoding"] or "utf-8").lower()
    if best.startswith("utf"):
        return best
    # Code pages share many letters, so Windows-1252 need only read alike or be a close second.
    score = next((each["confidence"] for each in guesses if each["encoding"] == "Windows-1252"), 0)
    reads_alike = sample.decode(best, "replace") == sample.decode(WINDOWS_1252, "replace")
    fits = reads_alike or 2 * score >= guesses[0]["confidence"]
    return WINDOWS_1252 if fits and not sample.isascii() and not _has_utf8(sample) else "utf-8"


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """Open a file for reading, decompressed if need be. Any failure becomes an `InputError`."""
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


def refuse_giant_lines(path: Path) -> None:
    """Probe for overlong lines first, as a random draw could read gigabytes before meeting one."""
    size = path.stat().st_size
    with open_bytes(path) as file:
        for offset in range(0, size - MAX_LINE, max(MAX_LINE, size // 8)):
            file.seek(offset)
            if len(file.readline(MAX_LINE + 1)) > MAX_LINE:
                raise too_long(LineAt(path, offset))


def lines_between(path: Path, start: int, stop: int) -> Iterator[tuple[LineAt, str]]:
    """Yield the lines that begin in a byte range, so that long lines are not sampled more often."""
    with open_bytes(path) as file:
        if start:  # skip the rest of a line that began earlier
            file.seek(start - 1)
            file.readline(stop - start + 1)
        while (offset := file.tell()) < stop and (raw := file.readline(MAX_LINE + 1)):
            where = LineAt(path, offset)
            if len(raw) > MAX_LINE:
                raise too_long(where)
            line = _checked(raw.decode(errors="surrogateescape"), "utf-8", where)
            yield where, line.rstrip("\r\n")


def _checked(line: str, encoding: str, where: Where) -> str:
    """Refuse a line that is too long or has a bad byte, and strip its byte-order mark."""
    if len(line) > MAX_LINE:
        raise too_long(where)
    if not line.isascii() and _UNDECODED.search(line):
        raise InputError(
            f"{where}: not {encoding.upper().removesuffix('-SIG')} text; correct that line, save "
            "the file as UTF-8, or for data name its encoding, as in FILE,encoding=cp1250"
        )
    return line.removeprefix("\ufeff")  # files joined end to end have a mark on later lines too


def _has_utf8(sample: bytes) -> bool:
    """Whether more of its bytes above 127 form UTF-8 characters than chance would have it."""
    plain = len(sample.decode("ascii", "ignore"))
    return 20 * (len(sample.decode("utf-8", "ignore")) - plain) > len(sample) - plain
