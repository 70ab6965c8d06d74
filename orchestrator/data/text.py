"""Text files as people save them: with or without a byte-order mark, UTF-8 or UTF-16."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from workers.errors import InputError

MAX_LINE = 64 << 20  # characters
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def require_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(
            f"{path} is a folder, not a file" if path.is_dir() else f"no such file: {path}"
        )


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Numbered lines, one in memory at a time."""
    require_file(path)
    try:
        with path.open("rb") as raw:
            encoding = _encoding(raw.read(4))
        # Bad bytes are let through as surrogates, so that the message can name their line.
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE:
                    raise InputError(f"{path}, line {number}: longer than {MAX_LINE:,} characters")
                if not line.isascii() and not _is_unicode(line):
                    raise InputError(
                        f"{path}, line {number}: not UTF-8 text; save the file as UTF-8"
                    )
                yield number, line.removeprefix("\ufeff")
    except UnicodeError as error:
        raise InputError(f"{path} is not valid text: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    return "".join(line for _, line in read_lines(path))


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    if start[1::2] == b"\0\0":  # UTF-16 with no mark, starting with ASCII
        return "utf-16-le"
    return "utf-16-be" if start[::2] == b"\0\0" else "utf-8"


def _is_unicode(line: str) -> bool:
    try:
        line.encode()
    except UnicodeEncodeError:
        return False
    return True
