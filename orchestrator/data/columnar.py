"""Reading Parquet and Arrow files, a few rows and only the useful columns at a time."""

import functools
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestrator.data.cells import without_nulls
from orchestrator.data.forms import useful_columns
from orchestrator.data.records import Piece, Record
from orchestrator.data.text import is_compressed, open_bytes
from workers.errors import InputError

_BATCH_ROWS = 256
_BATCH_BYTES = 8 << 20
Numbered = Iterator[tuple[int, Any]]


def read(path: Path, kind: str, column: str | None, group: int | None = None) -> Iterator[Record]:
    with _opened(path, kind) as file:
        rows = parquet_rows(file, column, group) if kind == "parquet" else _arrow_rows(file, column)
        yield from (Record(row, f"{path}, row {number}", path.parent) for number, row in rows)


def parquet_rows(file: Any, column: str | None, group: int | None = None) -> Numbered:
    """The numbered rows of an open file, or of one of its row groups."""
    from pyarrow.parquet import ParquetFile

    # Without a buffer, a row group's whole column is read at once.
    reader = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    columns = useful_columns(reader.schema_arrow.names, column)
    before = 0
    for at in range(reader.num_row_groups if group is None else group + 1):
        stored = reader.metadata.row_group(at)
        if group in (None, at) and stored.num_rows:
            fitting = _BATCH_BYTES * stored.num_rows // max(stored.total_byte_size, 1)
            rows = max(1, min(_BATCH_ROWS, fitting))
            batches = reader.iter_batches(rows, [at], columns, use_threads=False)
            yield from enumerate(rows_of(batches), before + 1)
        before += stored.num_rows


def parquet_pieces(path: Path, column: str | None) -> list[Piece]:
    from pyarrow.parquet import read_metadata

    with _opened(path, "parquet") as file:
        groups = range(read_metadata(file).num_row_groups)
    return [functools.partial(read, path, "parquet", column, group) for group in groups]


def _arrow_rows(file: Any, column: str | None) -> Numbered:
    from pyarrow import ipc

    if file.peek(6).startswith(b"ARROW1"):  # with a footer, as against a stream
        reader = ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = reader = ipc.open_stream(file)
    columns = useful_columns(reader.schema.names, column)
    return enumerate(rows_of(batch.select(columns) for batch in batches), 1)


def rows_of(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            yield from map(without_nulls, batch.slice(start, _BATCH_ROWS).to_pylist())


@contextmanager
def _opened(path: Path, kind: str) -> Iterator[Any]:
    import pyarrow

    with open_bytes(path) as file, tempfile.TemporaryFile() as copy:
        if is_compressed(path):  # these formats seek, so the file is decompressed to disk
            shutil.copyfileobj(file, copy)
            copy.seek(0)
        try:
            yield copy if is_compressed(path) else file
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"{path} is not a whole {kind.title()} file: {cause}") from None
