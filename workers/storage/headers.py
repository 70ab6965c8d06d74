"""The tensors of a checkpoint folder as they are stored, found from headers alone."""

import json
import pickle
import struct
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workers.errors import InputError, RunError, some
from workers.runtime.tensor_info import TensorInfo
from workers.storage.store import DISK, ReadOnlyStore

INDEX = "model.safetensors.index.json"
_MAX_HEADER = 100 << 20
_REQUESTS = 16  # headers asked for at once, where they are not on this node
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "C64": torch.complex64,
}
DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


@dataclass(frozen=True)
class StoredTensor(TensorInfo):
    name: str
    file: Path
    offset: int | None  # None in a pickled file
    store: ReadOnlyStore = field(default=DISK, compare=False, repr=False)

    def info_of(self, rows: range | None) -> TensorInfo:
        return TensorInfo(self.shape if rows is None else (len(rows), *self.shape[1:]), self.dtype)

    def offset_of(self, rows: range | None) -> int | None:
        if self.offset is None or rows is None:
            return self.offset
        return self.offset + rows.start * (self.nbytes // self.shape[0])

    def read(self, rows: range | None = None) -> Tensor:
        """The tensor, or a run of its first dimension."""
        tensor = torch.empty(self.info_of(rows).shape, dtype=self.dtype)
        self.read_into(tensor, rows)
        return tensor

    def read_into(self, out: Tensor, rows: range | None = None) -> None:
        """The same, into a contiguous host tensor of this type and as many elements.

        Files are read rather than mapped, so that a process holds only what it asked for.
        """
        if (offset := self.offset_of(rows)) is None:
            whole = self._whole()
            part = whole if rows is None else whole[rows.start : rows.stop]
            out.view(part.shape).copy_(part.detach())
            return
        data = out.view(-1).view(torch.uint8).numpy().data
        if self.store.read_into(self.file, offset, data) != out.nbytes:
            raise RunError(f"{self.file} ends inside {self.name}: it changed during the run")

    def _whole(self) -> Tensor:
        """The value of a tensor that has no offset."""
        return _unpickle(self.store.local_copy(self.file))[self.name]


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object from a checkpoint folder."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} does not hold a JSON object")
    return value


def read_folder(folder: Path, store: ReadOnlyStore = DISK) -> dict[str, StoredTensor]:
    """Every tensor of a checkpoint, from the files that transformers would choose."""
    for single in ("model.safetensors", "pytorch_model.bin"):
        if store.stat(folder / single) is not None:
            return read_header(folder / single, store)
        if (index := folder / f"{single}.index.json").exists():
            return _read_shards(index, store)
    refuse_native_format(folder)
    raise InputError(f"{folder} holds no weights: no model.safetensors, pytorch_model.bin or index")


def refuse_native_format(folder: Path) -> None:
    """For a folder that lacks transformers' config or weights."""
    if (folder / "params.json").exists():
        raise InputError(
            f"{folder} is in Mistral's or Meta's own format (params.json and consolidated "
            "weights), not transformers'. Use the makers' transformers version of the model, or "
            "convert it with that family's convert_*_weights_to_hf.py from transformers' repository"
        )


def read_header(path: Path, store: ReadOnlyStore = DISK) -> dict[str, StoredTensor]:
    """The tensors of one file, which must be as long as its header says."""
    if (stamp := store.stat(path)) is None:
        raise InputError(f"the shard {path} is missing")
    length = stamp.size
    if path.suffix != ".safetensors":
        return {
            name: StoredTensor(tuple(tensor.shape), tensor.dtype, name, path, None)
            for name, tensor in _unpickle(path).items()
        }
    start = store.read(path, 0, min(8, length))
    if start == b"version ":
        raise InputError(f"{path} is a Git LFS pointer, not weights: run `git lfs pull`")
    header_bytes = struct.unpack("<Q", start)[0] if len(start) == 8 else length
    if header_bytes > min(length - 8, _MAX_HEADER):
        raise InputError(f"{path} is cut off or is not a safetensors file")
    text = store.read(path, 8, header_bytes)
    tensors = {}
    unreadable = []
    end = 8 + header_bytes
    try:
        for name, entry in json.loads(text).items():
            if name == "__metadata__":
                continue
            first, last = (8 + header_bytes + offset for offset in entry["data_offsets"])
            shape = tuple(entry["shape"])
            if entry["dtype"] not in _DTYPES:  # such as F6_E2M3 and F6_E3M2
                unreadable.append(f"{name} ({entry['dtype']})")
                continue
            if entry["dtype"] == "F4":  # the header counts values, and torch their pairs
                shape = (*shape[:-1], shape[-1] // 2)
            tensor = StoredTensor(shape, _DTYPES[entry["dtype"]], name, path, first, store)
            if last - first != tensor.nbytes:
                raise ValueError(f"the size of {name} does not match its shape")
            tensors[name] = tensor
            end = max(end, last)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} has a header that cannot be read: {error!r}") from None
    if unreadable:
        raise InputError(
            f"{path} holds tensors of a type that torch cannot read: {some(unreadable, 2)}. "
            "Start from the unquantized model"
        )
    if length < end:
        raise InputError(f"{path} is cut off: it has {length:,} of {end:,} bytes")
    return tensors


def read_headers(paths: list[Path], store: ReadOnlyStore) -> list[dict[str, StoredTensor]]:
    with ThreadPoolExecutor(1 if store is DISK else _REQUESTS) as pool:
        return list(pool.map(lambda path: read_header(path, store), paths))


def _read_shards(index: Path, store: ReadOnlyStore) -> dict[str, StoredTensor]:
    listed = read_json(index).get("weight_map")
    if not isinstance(listed, dict) or not all(isinstance(v, str) for v in listed.values()):
        raise InputError(f"{index} has no weight_map from tensor names to files")
    tensors: dict[str, StoredTensor] = {}
    names = sorted(set(listed.values()))
    headers = read_headers([index.parent / name for name in names], store)
    for file, found in zip(names, headers, strict=True):
        tensors |= {name: each for name, each in found.items() if listed.get(name, file) == file}
    if absent := [name for name in listed if name not in tensors]:
        raise InputError(f"{index} lists tensors that their shards do not hold: {some(absent)}")
    return tensors


def _unpickle(path: Path) -> dict[str, Tensor]:
    status = path.stat()
    return _unpickle_version(path, status.st_ctime_ns, status.st_size)


@lru_cache(maxsize=2)
def _unpickle_version(path: Path, changed: int, length: int) -> dict[str, Tensor]:
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} holds more than tensors, or is damaged; pickles are read with weights_only"
        ) from None
    except (RuntimeError, EOFError, OSError, ValueError, IndexError) as error:
        raise InputError(f"{path} is cut off or damaged: {error}") from None
    if not isinstance(state, dict) or not all(isinstance(v, Tensor) for v in state.values()):
        raise InputError(f"{path} is not a flat dictionary of tensors")
    return state
