"""Reading Parquet and Arrow files, a few rows and only the useful columns at a time."""

import functools
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from orchestrator.data.cells import without_nulls
from orchestrator.data.forms import useful_columns
from orchestrator.data.records import Piece, Record, Request
from orchestrator.data.text import is_compressed, open_bytes
from workers.errors import InputError

_BATCH_ROWS = 256
_BATCH_BYTES = 8 << 20


def read_parquet(path: Path, request: Request, group: int | None = None) -> Iterator[Record]:
    with _opened(path, "Parquet") as file:
        for number, row in parquet_rows(file, request.column, group):
            yield Record(row, f"{path}, row {number}", path.parent)


def parquet_rows(
    file: Any, column: str | None, group: int | None = None
) -> Iterator[tuple[int, dict[str, Any]]]:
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


def parquet_pieces(path: Path, request: Request) -> list[Piece]:
    from pyarrow.parquet import read_metadata

    with _opened(path, "Parquet") as file:
        groups = range(read_metadata(file).num_row_groups)
    return [functools.partial(read_parquet, path, request, group) for group in groups]


def read_arrow(path: Path, request: Request) -> Iterator[Record]:
    import pyarrow

    with _opened(path, "Arrow") as file:
        has_footer = file.read(6) == b"ARROW1"
        file.seek(0)
        if has_footer:
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pyarrow.ipc.open_stream(file)
        columns = useful_columns(reader.schema.names, request.column)
        for number, row in enumerate(rows_of(batch.select(columns) for batch in batches), 1):
            yield Record(row, f"{path}, row {number}", path.parent)


def rows_of(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            yield from map(without_nulls, batch.slice(start, _BATCH_ROWS).to_pylist())


@contextmanager
def _opened(path: Path, kind: str) -> Iterator[Any]:
    import pyarrow

    with ExitStack() as stack:
        name = str(path)
        if is_compressed(path):  # these formats seek, so the file is decompressed to disk
            copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="shardline-"))
            with open_bytes(path) as stream:
                shutil.copyfileobj(stream, copy)
                copy.flush()
            name = copy.name
        try:
            yield stack.enter_context(pyarrow.OSFile(name))
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"{path} is not a whole {kind} file: {cause}") from None
