"""Streaming datasets from the Hugging Face Hub, or local copies of them, with `datasets`."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestrator.base.redaction import harmless, redact
from orchestrator.data.cells import without_nulls
from orchestrator.data.columnar import parquet_rows
from orchestrator.data.forms import useful_columns
from orchestrator.data.records import REMOTE, Reader, Record, Request
from workers.errors import InputError

PREFIX = "hf://datasets/"
Numbered = Iterator[tuple[int, Any]]
DataFile = Callable[[], Numbered]


def read_hosted(name: str | Path, request: Request) -> Reader:
    """`name` is a folder, or `owner/name[@revision][/files]`."""
    options: dict[str, Any] = {}
    if isinstance(name, str):
        parts = name.removeprefix(PREFIX).split("/", 2)
        name, _, revision = "/".join(parts[:2]).partition("@")
        options = {"revision": revision or None, "data_files": "".join(parts[2:]) or None}
    request.applied.add("config")
    with _explained(name):
        import datasets

        builder = datasets.load_dataset_builder(str(name), request.config, **options)
        files = {str(split): each for split, each in builder.config.data_files.items()}
        split = request.choose_split(files)
        if builder.name == "parquet":
            shards: list[DataFile] = [
                functools.partial(_parquet, each, request.column) for each in files[split]
            ]
        else:
            shards = _streams(builder.as_streaming_dataset(split), request.column)
    folder = name if isinstance(name, Path) else Path()

    def records(at: int) -> Iterator[Record]:
        with _explained(name):
            for number, row in shards[at]():
                yield Record(row, f"{name}, split {split}, file {at + 1}, row {number}", folder)

    pieces = [functools.partial(records, at) for at in range(len(shards))]
    return Reader(lambda: (each for piece in pieces for each in piece()), REMOTE, lambda: pieces)


def _parquet(address: str, column: str | None) -> Numbered:
    """`datasets` would read ahead on threads, which abort a process that ends before they do."""
    import fsspec

    with fsspec.open(address, expand=False) as file:
        yield from parquet_rows(file, column)


def _streams(stream: Any, column: str | None) -> list[DataFile]:
    if stream.column_names:  # others may need a decoder, for audio say
        stream = stream.select_columns(useful_columns(stream.column_names, column))

    def rows(at: int) -> Numbered:
        return enumerate(map(without_nulls, stream.shard(stream.num_shards, at)), 1)

    return [functools.partial(rows, at) for at in range(stream.num_shards)]


@contextmanager
def _explained(name: str | Path) -> Iterator[None]:
    """Errors from `datasets` are of any class and may quote a token, so they are rewritten."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(harmless(_explain(name, error))) from None


def _explain(name: str | Path, error: Exception) -> str:
    message = redact(str(error)).partition("Example of usage")[0]
    cause = " ".join(message.split()) or type(error).__name__
    if "Config name is missing" in cause:
        return f"{name} has the configs {cause.partition(': ')[2][:600]}; choose with --data-config"
    if "BuilderConfig" in cause:
        return f"{name}: {cause.replace('BuilderConfig', 'config')[:600]}"
    if isinstance(name, Path):
        return f"cannot read the dataset in {name}: {cause[:600]}"
    if "gated" in cause:
        return f"{name} is gated: accept its terms on the Hub, and log in"
    if type(error).__name__ == "DatasetNotFoundError" and "Revision" not in cause:
        return f"no such file: {name}; nor is it a dataset on the Hub, unless you must log in"
    return f"no such file: {name}; and it cannot be read from the Hub: {cause[:600]}"
