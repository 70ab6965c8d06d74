"""Telling a file's format, and handing it to that format's reader."""

import functools
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from orchestrator.data import columnar, json_rows, tables, text
from orchestrator.data.records import MAX_PIECES, SPREAD, Piece, Reader, Record, Request
from workers.errors import InputError

WHOLE_BYTES = 512 << 20  # up to this, a draw reads everything
FORMATS = {  # by suffix
    **dict.fromkeys(("jsonl", "ndjson", "jsonlines", "json"), "json"),
    **dict.fromkeys(("csv", "tsv", "tab"), "table"),
    **dict.fromkeys(("txt", "text", "raw", "tokens", "md"), "text"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "feather"), "arrow"),
}
_COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
_EXPANSION = 4  # what compressed text is taken to grow by
_SMALLEST_WINDOW = 16 << 10  # bytes, in a piece of a large file
_SNIFFED = 4 << 20  # characters of a line that are read to tell the format
_MAGIC = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}
_UNSUPPORTED = {
    b"PK\x03\x04": "a zip archive or a workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document; save it as CSV or plain text",
    b"%PDF-": "a PDF; save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer, not the data; run `git lfs pull`",
}


def suffix_of(path: Path) -> str:
    """`jsonl` for `a.JSONL.gz`."""
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in _COMPRESSED else name).suffix[1:]


def read_files(paths: list[Path], request: Request) -> Reader:
    def records() -> Iterator[Record]:
        return itertools.chain.from_iterable(_records(path, request) for path in paths)

    total = sum(map(_text_bytes, paths))
    if total <= WHOLE_BYTES:
        return Reader(records)
    window = max(_SMALLEST_WINDOW, total // MAX_PIECES)
    return Reader(
        records, SPREAD, lambda: [p for path in paths for p in _pieces(path, request, window)]
    )


def _text_bytes(path: Path) -> int:
    compressed = text.is_compressed(path) or FORMATS.get(suffix_of(path)) == "parquet"
    return path.stat().st_size * (_EXPANSION if compressed else 1)


def _records(path: Path, request: Request) -> Iterator[Record]:
    kind = _format(path, request)
    if kind == "parquet":
        return columnar.read_parquet(path, request)
    if kind == "arrow":
        return columnar.read_arrow(path, request)
    if kind == "json":
        return json_rows.read_document(path, request)
    # JSON is Unicode by its standard; what Excel and Notepad save need not be.
    windows = functools.partial(request.notice, "not UTF-8, so it was read as Windows-1252")
    lines = text.read_lines(path, None if kind == "jsonl" else windows)
    if kind == "table":
        return tables.read_table(path, lines, request)
    return _by_line(path, kind, ((f"{path}, line {number}", line) for number, line in lines))


def _by_line(path: Path, kind: str, lines: Iterable[tuple[text.Where, str]]) -> Iterator[Record]:
    folder = path.parent
    for where, line in lines:
        if line.strip():
            value = json_rows.parse_line(line, where) if kind == "jsonl" else line.rstrip("\n")
            yield Record(value, where, folder)


def _pieces(path: Path, request: Request, window: int) -> list[Piece]:
    size = path.stat().st_size
    kind = _format(path, request) if size > window else None
    if kind == "parquet" and not text.is_compressed(path):
        return columnar.parquet_pieces(path, request)
    if kind not in ("jsonl", "text") or not text.can_seek_lines(path):
        return [functools.partial(_records, path, request)]
    text.refuse_giant_lines(path)

    def read(start: int) -> Iterator[Record]:
        return _by_line(path, kind, text.lines_between(path, start, start + window))

    return [functools.partial(read, start) for start in range(0, size, window)]


def _format(path: Path, request: Request) -> str:
    """By the first bytes where they leave no doubt, and else by the name."""
    with text.open_bytes(path) as file:
        start = file.read(512)
    suffix = request.format or suffix_of(path)
    named = FORMATS.get(suffix)
    request.applied.add("format")
    for mark, what in _UNSUPPORTED.items():
        if start.startswith(mark):
            raise InputError(f"{path} is {what}")
    if start[257:262] == b"ustar" and b"\0" in start:
        raise InputError(f"{path} is a tar archive; unpack it")
    for mark, kind in _MAGIC.items():
        if start.startswith(mark) and b"\0" in start:
            return kind
    if named in ("parquet", "arrow"):
        return named
    with text.open_text(path) as file:
        lines = filter(str.strip, iter(lambda: file.readline(_SNIFFED), ""))
        first = next(lines, "")
        second = next(lines, "")
    if first.count("\0", 0, 512) > 2:
        raise InputError(f"{path}, line 1: not text, nor any format that can be read")
    if named in ("table", "text") and (request.format or not _is_json_row(first)):
        # Excel saves "Unicode Text", which is a table, as .txt.
        tabbed = not request.format and tables.is_header(first, "\t", request.column)
        return "table" if tabbed else named
    if named is None and first and not first.lstrip().startswith(("{", "[", '"', "null")):
        raise InputError(
            f"{path}, line 1: not valid JSON, and the name gives no other format; end the name "
            "in .txt, .csv or .tsv, or add ,format=txt to it"
        )
    if len(first) == _SNIFFED:
        return "jsonl" if suffix != "json" and first.lstrip().startswith("{") else "json"
    by_line = not first or json_rows.is_json_lines(first, second, suffix == "json", request.column)
    return "jsonl" if by_line else "json"


def _is_json_row(line: str) -> bool:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return line.startswith('{"') and not line.endswith("\n")  # too long to have been read
    is_ids = isinstance(value, list) and len(value) > 1 and set(map(type, value)) == {int}
    return is_ids or isinstance(value, dict)
