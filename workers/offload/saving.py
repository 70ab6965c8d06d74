"""Writing a sharded safetensors checkpoint a few megabytes at a time.

safetensors' own writer wants all of a shard in memory, and one stack of experts may not fit there.
"""

import json
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from workers.errors import RunError
from workers.offload.placeholder import value_of
from workers.runtime.slabs import buffer_of
from workers.runtime.tensor_info import TensorInfo
from workers.storage.durable import publish
from workers.storage.headers import DTYPE_NAMES, INDEX

_BAND_BYTES = 4 << 20
_SINGLE = "model.safetensors"


@dataclass(frozen=True)
class Entry:
    """A tensor to save, whose values come in runs of its first dimension."""

    name: str
    info: TensorInfo
    bands: Callable[[], Iterator[Tensor]]

    @staticmethod
    def of(name: str, tensor: Tensor) -> "Entry":
        return Entry(name, TensorInfo.of(tensor), lambda: bands_of(tensor))


def band_rows(info: TensorInfo) -> list[range | None]:
    return info.bands(_BAND_BYTES)


def bands_of(tensor: Tensor) -> Iterator[Tensor]:
    for rows in band_rows(TensorInfo.of(tensor)):
        band = tensor if rows is None else tensor[rows.start : rows.stop]
        yield value_of(band, torch.device("cpu")).cpu()


def write_checkpoint(entries: Sequence[Entry], folder: Path, shard_bytes: int) -> None:
    """An earlier checkpoint in the folder stays whole until all of this one is written."""
    shards: list[list[Entry]] = [[]]
    filled = 0
    for entry in entries:
        if shards[-1] and filled + entry.info.nbytes > shard_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(entry)
        filled += entry.info.nbytes
    count = len(shards)
    names = [f"model-{at + 1:05d}-of-{count:05d}.safetensors" for at in range(count)]
    files = dict(zip(names if count > 1 else [_SINGLE], shards, strict=True))
    drafts = {name: folder / f"{name}.tmp" for name in files}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, shard in files.items():
            _write(shard, drafts[name])
        for old in (folder / INDEX, folder / _SINGLE, *folder.glob("model-*-of-*.safetensors")):
            old.unlink(missing_ok=True)
        for name, draft in drafts.items():
            publish(draft, folder / name)
        if count > 1:
            index = {
                "metadata": {"total_size": sum(entry.info.nbytes for entry in entries)},
                "weight_map": {e.name: name for name, shard in files.items() for e in shard},
            }
            (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
    except OSError as error:
        raise RunError(f"cannot save the model in {folder}: {error.strerror}") from error
    finally:
        for draft in filter(Path.is_file, drafts.values()):
            draft.unlink()


def _write(entries: list[Entry], path: Path) -> None:
    entries = sorted(entries, key=lambda entry: -entry.info.dtype.itemsize)  # so all are aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for entry in entries:
        start = end
        end += entry.info.nbytes
        dtype = DTYPE_NAMES[entry.info.dtype]
        header[entry.name] = {
            "dtype": dtype,
            "shape": entry.info.shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for entry in entries:
            for band in entry.bands():
                file.write(buffer_of(band.to(entry.info.dtype)))
