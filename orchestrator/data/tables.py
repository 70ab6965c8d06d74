"""Reading CSV and TSV: `csv` splits the cells, and the columns' names locate the header."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from orchestrator.data.forms import content_names, normalize_name, unknown_columns
from orchestrator.data.records import Record, Request
from orchestrator.data.text import MAX_LINE, too_long
from workers.errors import InputError

HEADER_WITHIN = 100  # lines
_SAMPLE = 1 << 20  # characters
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a table of one column, whose commas are part of its text
_DECLARED = re.compile(r'"?sep=([^"\n])"?[,;\t]*\s*', re.IGNORECASE)
Lines = Iterator[tuple[int, str]]


class _Header(NamedTuple):
    """A line that may be the header, split by one delimiter."""

    rank: tuple[bool, int, bool, int]  # the highest wins
    at: int  # its index among the lines
    names: list[str]
    delimiter: str
    spaced: bool  # typed with a space after each delimiter
    plausible: bool  # the rows below have its width, and it is not one of them


def is_header(line: str, delimiter: str, column: str | None) -> bool:
    cells = {normalize_name(cell.strip('"\n')) for cell in line.split(delimiter, 1000)}
    return delimiter in line and not cells.isdisjoint(content_names(column))


def read_table(path: Path, lines: Lines, request: Request) -> Iterator[Record]:
    # The limit is the whole process's, and refuses cells of more than 128 KiB unless raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    head: list[tuple[int, str]] = []
    held = 0
    for number, line in lines:
        if head or line.strip():
            head.append((number, line))
            held += len(line)
        if len(head) >= 2 * HEADER_WITHIN or held > _SAMPLE:
            break
    if not head:
        return
    header = _find_header(path, head, request.column)
    width = len(header.names)
    repeated = [normalize_name(name) for name in header.names]
    fenced = head[0][1].startswith("```")
    warned = False
    for number, cells in _rows(path, itertools.chain(head[header.at + 1 :], lines), header):
        where = f"{path}, line {number}"
        if fenced and cells == ["```"]:  # pasted from Markdown
            continue
        if len(cells) < width and not warned and "".join(cells).strip():
            warned = True
            request.notice(
                f"line {number} of {path.name} has fewer cells than the header; those that it and "
                "any later line lack count as empty"
            )
        if any(cell.strip() for cell in cells[width:]):
            raise InputError(
                f"{where}: {len(cells)} cells, but the header has {width}; a cell that holds "
                f"{header.delimiter!r} must be in double quotes"
            )
        if len(cells[0]) < 100 and [normalize_name(cell[:100]) for cell in cells] == repeated:
            continue  # files joined end to end
        row = itertools.zip_longest(header.names, cells[:width])
        yield Record({name: cell or None for name, cell in row if name}, where, path.parent)


def _rows(path: Path, lines: Lines, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row that is not blank, with the line that it starts on."""
    taken: list[tuple[int, str]] = []  # the first two lines of the row being read
    held = 0

    def feed() -> Iterator[str]:
        nonlocal held
        for number, line in lines:
            held += len(line)
            if len(taken) < 2:
                taken.append((number, line))
            if held > MAX_LINE:
                raise too_long(f"{path}, line {taken[0][0]} (is a quote left open?)")
            yield line

    reader = csv.reader(
        feed(), delimiter=header.delimiter, strict=True, skipinitialspace=header.spaced
    )
    while True:
        taken.clear()
        held = 0
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            unclosed = "end of data" in str(error)
            if unclosed or len(taken) > 1 or header.delimiter not in ("\t", _NO_DELIMITER):
                cause = "is never closed" if unclosed else "is not closed where its cell ends"
                raise InputError(
                    f"{path}, line {taken[0][0]}: a quote {cause}; inside a quoted cell, write a "
                    'quote as ""'
                ) from None
            # Such files are often written with no quoting, and prose may start with a quote.
            cells = taken[0][1].rstrip("\n").split(header.delimiter)
        if taken[0][1].strip():
            yield taken[0][0], cells


def _find_header(path: Path, head: list[tuple[int, str]], column: str | None) -> _Header:
    """The line that names a usable column and fits the rows below it. Titles may lie above."""
    lines = [line[:_SAMPLE] for _, line in head]
    declared = _DECLARED.fullmatch(lines[0])
    start = 1 if declared else 0
    content = content_names(column)
    candidates = [
        (at, delimiter, [cell.strip() for cell in cells])
        for at in range(start, min(len(lines), HEADER_WITHIN))
        if lines[at].strip()
        for delimiter in (declared[1] if declared else _DELIMITERS)
        for cells in csv.reader([lines[at]], delimiter=delimiter, skipinitialspace=delimiter != " ")
    ]
    if not candidates:
        raise InputError(f"{path} has no header")
    # Below the first line, prose that happens to hold a column's name must not pass for a header.
    headers = [
        _judge(lines, at, delimiter, names, content)
        for at, delimiter, names in candidates
        if not content.isdisjoint(normalize_name(name[:100]) for name in names)
        if at == start or all(len(name) <= 64 and len(name.split()) <= 5 for name in names)
    ]
    headers = [each for each in headers if each.at == start or each.plausible]
    if not headers:
        guess = max(
            (_judge(lines, *each, content) for each in candidates[:40]), key=lambda h: h.rank
        )
        where = f"{path}, line {head[guess.at][0]}"
        raise unknown_columns(filter(None, guess.names), column, where)
    header = max(headers, key=lambda h: h.rank)
    for name in header.names:
        if normalize_name(name) in content and header.names.count(name) > 1:
            raise InputError(f"{path}, line {head[header.at][0]}: two columns are named {name!r}")
    return header


def _judge(
    lines: list[str], at: int, delimiter: str, names: list[str], content: set[str]
) -> _Header:
    if len(names) == 1:
        delimiter = _NO_DELIMITER
    spaced = lines[at].count(f"{delimiter} ") >= max(1, len(names) - 1)
    reader = csv.reader(lines[at + 1 :], delimiter=delimiter, skipinitialspace=spaced)
    below = list(itertools.islice((cells for cells in reader if "".join(cells).strip()), 20))
    fits = 2 * sum(len(cells) == len(names) for cells in below) >= max(len(below), 1)
    pairs = (pair for cells in below if cells != names for pair in zip(cells, names, strict=False))
    is_data = any(cell == name and normalize_name(name) in content for cell, name in pairs)
    # A spreadsheet pads a title to the table's width, but with empty cells.
    rank = (fits, len(names), sum(map(bool, names)) > 1, -at)
    return _Header(rank, at, names, delimiter, spaced, fits and not is_data)
