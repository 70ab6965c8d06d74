"""Text files as people save them: UTF-8 or UTF-16, any line ends, compressed or not."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from workers.errors import InputError

MAX_LINE = 64 << 20  # characters, in a line or in a row of any format
_PROBES = 8
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
# Runs of accented letters are another script's bytes, and the pairs are UTF-8's.
_NOT_WESTERN = re.compile(
    rb"[\x80-\xff]{6}|[\xc0-\xff]{4}|[\x81\x8d\x8f\x90\x9d]|[\xc2\xc3][\x80-\xbf]|\xe2\x80"
)


def _open_zstd(path: Path) -> IO[bytes]:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(str(path), compression="zstd"))


_COMPRESSIONS: dict[bytes, Callable[[Path], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd": _open_zstd,
}


@dataclass(frozen=True)
class LineAt:
    """A line reached by seeking. Its number is counted only if a message needs it."""

    path: Path
    offset: int

    def __str__(self) -> str:
        number, left = 1, self.offset
        with self.path.open("rb") as file:
            while left and (chunk := file.read(min(left, 1 << 20))):
                number, left = number + chunk.count(b"\n"), left - len(chunk)
        return f"{self.path}, line {number}"


Where = str | LineAt


def require_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(
            f"{path} is a folder, not a file" if path.is_dir() else f"no such file: {path}"
        )


def too_long(where: Where) -> InputError:
    return InputError(f"{where}: longer than {MAX_LINE:,} characters, the limit for a row")


def not_utf8(where: Where) -> InputError:
    return InputError(f"{where}: not UTF-8 text; save the file as UTF-8")


def is_compressed(path: Path) -> bool:
    with open_bytes(path, decompress=False) as file:
        return _decompressor(file.read(10)) is not None


@contextmanager
def open_bytes(path: Path, decompress: bool = True) -> Iterator[IO[bytes]]:
    """Compression is known by the first bytes, since browsers unpack files and keep the name."""
    require_file(path)
    try:
        with path.open("rb") as file:
            opener = _decompressor(file.peek(10)) if decompress else None
            with opener(path) if opener else file as stream:
                yield stream
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is damaged or cut short: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


@contextmanager
def open_text(path: Path, decompress: bool = True) -> Iterator[io.TextIOWrapper]:
    """Bad bytes are let through as surrogates, so that a message can name their line."""
    with open_bytes(path, decompress) as raw:
        encoding = _encoding(raw.peek(4)[:4])  # type: ignore[attr-defined]
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        try:
            with io.TextIOWrapper(raw, encoding=encoding, errors=errors) as file:
                yield file
        except UnicodeError as error:
            raise InputError(f"{path} is not valid text: {error}") from None


def read_lines(
    path: Path, on_windows_text: Callable[[], None] | None = None, decompress: bool = True
) -> Iterator[tuple[int, str]]:
    """Numbered lines, one in memory at a time.

    With `on_windows_text`, which is then called, a file may be in Windows-1252 throughout.
    """
    with open_text(path, decompress) as file:
        may_be_windows = on_windows_text is not None and file.encoding == "utf-8"
        first_bad = 0
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise too_long(f"{path}, line {number}")
            if line.isascii():
                pass
            elif not first_bad and first_surrogate(line) is None:
                may_be_windows = False
            else:
                first_bad = first_bad or number
                raw = line.encode(errors="surrogateescape") if may_be_windows else None
                if raw is None or on_windows_text is None or _NOT_WESTERN.search(raw):
                    raise not_utf8(f"{path}, line {first_bad}")
                on_windows_text()
                line = raw.decode("cp1252")
            yield number, line.removeprefix("\ufeff")


def read_text(path: Path) -> str:
    return "".join(line for _, line in read_lines(path, decompress=False))


def can_seek_lines(path: Path) -> bool:
    """Whether `lines_between` can read this file."""
    with open_bytes(path, decompress=False) as file:
        head = file.read(1 << 20)
    if _decompressor(head) or not _encoding(head[:4]).startswith("utf-8"):
        return False
    whole_lines = head.rpartition(b"\n")[0].decode(errors="surrogateescape")
    return (b"\n" in head or b"\r" not in head) and first_surrogate(whole_lines) is None


def refuse_giant_lines(path: Path) -> None:
    """Look in a few places, as a draw would pass through gigabytes before it met their start."""
    size = path.stat().st_size
    with open_bytes(path, decompress=False) as file:
        for offset in range(0, size - MAX_LINE, max(MAX_LINE, size // _PROBES)):
            file.seek(offset)
            if len(file.readline(MAX_LINE + 1)) > MAX_LINE:
                raise too_long(LineAt(path, offset))


def lines_between(path: Path, start: int, stop: int) -> Iterator[tuple[LineAt, str]]:
    """The lines that begin in a range of bytes, so that a long line is no likelier than a short."""
    with open_bytes(path, decompress=False) as file:
        if start:
            file.seek(start - 1)
            while file.tell() < stop:
                if (rest := file.readline(1 << 16)).endswith(b"\n") or not rest:
                    break
        while (offset := file.tell()) < stop and (raw := file.readline(MAX_LINE + 1)):
            where = LineAt(path, offset)
            if len(raw) > MAX_LINE:
                raise too_long(where)
            try:
                yield where, raw.decode("utf-8-sig").rstrip("\r\n")
            except UnicodeDecodeError:
                raise not_utf8(where) from None


def first_surrogate(text: str) -> int | None:
    """Where the first byte that could not be decoded is."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def _decompressor(start: bytes) -> Callable[[Path], Any] | None:
    return next((each for mark, each in _COMPRESSIONS.items() if re.match(mark, start)), None)


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    if start[1::2] == b"\0\0":  # UTF-16 with no mark, starting with ASCII
        return "utf-16-le"
    return "utf-16-be" if start[::2] == b"\0\0" else "utf-8"
