"""Streaming datasets from the Hugging Face Hub, or local copies of them, with `datasets`."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from orchestrator.base.redaction import escape_controls, redact
from orchestrator.data.cells import without_nulls
from orchestrator.data.columnar import Numbered, parquet_rows
from orchestrator.data.forms import useful_columns
from orchestrator.data.records import REMOTE, RawRow, Reader, ReadRequest
from workers.errors import InputError

PREFIX = "hf://datasets/"
_NAME = re.compile(r"([^/@]*(?:/[^/@]*)?)(?:@((?:refs/(?:convert|pr)/)?[^/]+)?)?/?(.*)", re.DOTALL)


def read_hosted(name: str | Path, request: ReadRequest) -> Reader:
    """Open a dataset for streaming. `name` is a folder, or `owner/name[@revision][/files]`."""
    options: dict[str, Any] = {}
    if isinstance(name, str):
        name, revision, files_asked = parse_name(name)
        options = {"revision": revision, "data_files": files_asked}
    request.applied.add("config")
    with _as_input_errors(name):
        import datasets

        builder = datasets.load_dataset_builder(str(name), request.config, **options)
        files = {str(split): each for split, each in builder.config.data_files.items()}
        split = request.choose_split(files)
        stream = None if builder.name == "parquet" else builder.as_streaming_dataset(split)
        if stream is not None and stream.column_names:  # others may need a decoder, for audio say
            stream = stream.select_columns(useful_columns(stream.column_names, request.column))
    folder = name if isinstance(name, Path) else Path()

    def records(at: int) -> Iterator[RawRow]:
        with _as_input_errors(name):
            if stream is None:
                rows = _parquet(files[split][at], request)
            else:
                rows = enumerate(map(without_nulls, stream.shard(stream.num_shards, at)), 1)
            for number, row in rows:
                yield RawRow(row, f"{name}, split {split}, file {at + 1}, row {number}", folder)

    shards = len(files[split]) if stream is None else stream.num_shards
    pieces = [functools.partial(records, at) for at in range(shards)]
    return Reader(lambda: (each for piece in pieces for each in piece()), REMOTE, pieces)


def parse_name(text: str) -> tuple[str, str | None, str | None]:
    """Split a name into dataset, revision and files. A revision may contain slashes."""
    found = _NAME.fullmatch(text.removeprefix(PREFIX))
    assert found is not None
    return found[1], found[2] and unquote(found[2]), found[3] or None


def _parquet(address: str, request: ReadRequest) -> Numbered:
    """Read Parquet directly, as the read-ahead threads of `datasets` can abort Python at exit."""
    import fsspec

    with fsspec.open(address, expand=False) as file:
        yield from parquet_rows(file, request.name, request)


@contextmanager
def _as_input_errors(name: str | Path) -> Iterator[None]:
    """Turn errors from `datasets` into `InputError`, removing any access token they quote."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        message = redact(str(error)).partition("Example of usage")[0]
        cause = " ".join(message.split())[:600] or type(error).__name__
        if "Config name is missing" in cause:
            said = f"{name} has the configs {cause.partition(': ')[2]}; choose with --data-config"
        elif "BuilderConfig" in cause or isinstance(name, Path):
            said = f"cannot read the dataset {name}: {cause.replace('BuilderConfig', 'config')}"
        elif "gated" in cause:
            said = f"{name} is gated: accept its terms on the Hub, and log in"
        elif type(error).__name__ == "DatasetNotFoundError" and "Revision" not in cause:
            said = f"no such file: {name}; nor is it a dataset on the Hub, unless you must log in"
        else:
            said = f"no such file: {name}; and it cannot be read from the Hub: {cause}"
        raise InputError(escape_controls(said)) from None
