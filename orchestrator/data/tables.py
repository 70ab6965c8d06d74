"""Reading CSV and TSV: `csv` splits the cells, and the columns' names locate the header."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.data.forms import content_names, normalize_name, unknown_columns
from orchestrator.data.limits import MAX_LINE, too_long
from orchestrator.data.records import RawRow, ReadRequest
from orchestrator.data.text import read_lines
from workers.errors import InputError

_HEADER_WITHIN = 100  # lines
_SAMPLE = 1 << 14  # characters of a line that count in finding the header
_NO_DELIMITER = "\x1f"  # for a table of one column, whose commas are part of its text
_OPENS_WITH_SPEECH = re.compile(r'(?:^|\t)"[^"\t]+"[^"\t\n]')  # a quote that ends inside its cell


def read_table(path: Path, encoding: str, request: ReadRequest) -> Iterator[RawRow]:
    # The limit is the whole process's, and refuses cells of more than 128 KiB unless raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    head = itertools.islice(read_lines(path, encoding, request.budget), 2 * _HEADER_WITHIN)
    top, names, dialect = _find_header(path, [line[:_SAMPLE] for line in head], request.column)
    header = _plain(names)
    folder = path.parent
    number = top + 1  # the line that the row starts on

    def lines() -> Iterator[str]:
        start = length = 0
        for line in itertools.islice(read_lines(path, encoding, request.budget), top, None):
            length = len(line) + (length if start == number else 0)
            start = number
            if length > MAX_LINE:  # cells in quotes can spread one row over any number of lines
                raise too_long(f"{path}, line {number}")
            yield line

    reader = csv.reader(lines(), strict=True, **dialect)
    warned = False
    try:
        for cells in reader:
            where = f"{path}, line {number}"
            if len(cells) < len(names) and not warned and "".join(cells).strip():
                warned = True
                request.notice(
                    f"line {number} of {path.name} has fewer cells than the header; those that it "
                    "and any later line lack count as empty"
                )
            if "".join(cells[len(names) :]).strip():
                raise InputError(
                    f"{where}: {len(cells)} cells, but the header has {len(names)}; a cell that "
                    f"holds {dialect['delimiter']!r} must be in double quotes"
                )
            # Files that were joined end to end repeat the header.
            if not cells or (len(cells) == len(names) and _plain(cells) == header):
                request.budget.count_empty(where)
            else:
                row = itertools.zip_longest(names, cells[: len(names)])
                yield RawRow({name: cell or None for name, cell in row if name}, where, folder)
            number = top + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {number}: a quote is never closed, or not where its cell ends "
            f'({error}); put the cell in quotes, and write each quote inside it as ""'
        ) from None


def _plain(cells: list[str]) -> list[str]:
    return [normalize_name(cell[:100]) for cell in cells]


def _find_header(path: Path, head: list[str], column: str | None) -> tuple[int, list[str], Any]:
    """Find the line that names a usable column, and return its number, names and dialect."""
    declared = re.match(r'"?sep=(.)', head[0], re.IGNORECASE)
    starts = [at for at in range(bool(declared), len(head)) if head[at].strip()][:_HEADER_WITHIN]
    if not starts:
        raise InputError(f"{path} has no header")
    content = content_names(column)
    candidates = []
    for at, delimiter in itertools.product(starts, declared[1] if declared else ",;\t|"):
        cells = next(csv.reader([head[at]], delimiter=delimiter, skipinitialspace=True))
        names = [cell.strip() for cell in cells]
        usable = [name for name in names if normalize_name(name[:100]) in content]
        if not usable and at not in starts[:10]:
            continue
        dialect: dict[str, Any] = {
            "delimiter": delimiter if len(names) > 1 else _NO_DELIMITER,
            "skipinitialspace": head[at].count(f"{delimiter} ") >= max(1, len(names) - 1),
        }
        rows = (cells for cells in csv.reader(head[at + 1 :], **dialect) if "".join(cells).strip())
        below = list(itertools.islice(rows, 20))
        fits = 2 * sum(len(cells) == len(names) for cells in below) >= max(len(below), 1)
        # A row may hold a column's name as a value or as a word, and must not pass for the header.
        is_row = any(_plain(cells) != _plain(names) and {*cells} & {*usable} for cells in below)
        is_row = is_row or any(len(name.split()) > 5 for name in names)
        is_header = bool(usable) and (at == starts[0] or (fits and not is_row))
        # A spreadsheet pads a title to the table's width, but with empty cells.
        rank = (is_header, fits, len(names), sum(map(bool, names)) > 1, -at)
        candidates.append((rank, at + 1, names, usable, dialect))
    (is_header, *_), number, names, usable, dialect = max(candidates, key=lambda each: each[0])
    if not is_header:
        raise unknown_columns(filter(None, names), column, f"{path}, line {number}")
    if twice := [name for name in usable if usable.count(name) > 1]:
        raise InputError(f"{path}, line {number}: two columns are named {twice[0]!r}")
    if dialect["delimiter"] in ("\t", _NO_DELIMITER) and any(map(_OPENS_WITH_SPEECH.search, head)):
        dialect["quoting"] = csv.QUOTE_NONE  # as jq's @tsv writes
    return number, names, dialect
