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

import numpy as np
import torch
from torch import Tensor

from workers.errors import InputError, RunError, size, some
from workers.runtime.tensor_info import TensorInfo
from workers.storage.store import DISK, ReadOnlyStore

INDEX = "model.safetensors.index.json"
REQUESTS = 16  # files asked for at once, where they are not on this node
# The most bytes and values in a JSON text. The first is safetensors' own limit for a header.
_JSON_LIMITS = (100_000_000, 10_000_000)
_CONFIG_LIMITS = (32 << 20, 1_000_000)  # transformers copies a config many times
_MAX_NESTING = 64
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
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
    """Read a JSON object from a checkpoint folder."""
    text = bounded_json(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} does not hold a JSON object")
    return value


def bounded_json(path: Path) -> bytes:
    """Read a JSON file without parsing it, and refuse one that is too large or too deep."""
    most_bytes, most_values = _CONFIG_LIMITS if path.name == "config.json" else _JSON_LIMITS
    try:
        if (nbytes := path.stat().st_size) > most_bytes:
            raise InputError(f"{path} has {size(nbytes)}, and the limit is {size(most_bytes)}")
        with path.open("rb") as file:
            text = file.read(most_bytes)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    _refuse_costly_json(text, str(path), most_values)
    return text


def _refuse_costly_json(text: bytes, name: str, most_values: int) -> None:
    """Count values and levels from the punctuation, since parsing is what would cost too much."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]  # those outside strings
    opens = (marks == ord("[")) | (marks == ord("{"))
    if opens.sum() + (marks == ord(",")).sum() > most_values:
        raise InputError(f"{name} holds more than the limit of {most_values:,} JSON values")
    closes = (marks == ord("]")) | (marks == ord("}"))
    levels = (opens.view(np.int8) - closes.view(np.int8))[opens | closes].cumsum(dtype=np.int32)
    if levels.max(initial=0) > _MAX_NESTING:
        raise InputError(f"{name} is nested deeper than the limit of {_MAX_NESTING} levels")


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
    """List the tensors of one file. As in safetensors, they must cover its data exactly."""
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
    most_bytes, most_values = _JSON_LIMITS
    if header_bytes > length - 8:
        raise InputError(f"{path} is cut off or is not a safetensors file")
    if header_bytes > most_bytes:
        raise InputError(f"the header of {path} is larger than the limit of {size(most_bytes)}")
    text = store.read(path, 8, header_bytes)
    _refuse_costly_json(text, f"the header of {path}", most_values)
    end = 8 + header_bytes
    try:
        entries = json.loads(text.decode())
        entries.pop("__metadata__", None)
        if unreadable := [
            f"{name} ({entry['dtype']})"  # such as F6_E2M3 and F6_E3M2
            for name, entry in entries.items()
            if entry["dtype"] not in _DTYPES
        ]:
            raise InputError(
                f"{path} holds tensors of a type that torch cannot read: {some(unreadable, 2)}. "
                "Start from the unquantized model"
            )
        tensors = {name: _stored(name, entry, path, end, store) for name, entry in entries.items()}
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = error if isinstance(error, ValueError) else repr(error)
        raise InputError(f"{path} has a header that cannot be read: {cause}") from None
    for first, nbytes, name in sorted((t.offset or 0, t.nbytes, t.name) for t in tensors.values()):
        if first != end:
            fault = "overlaps the tensor before it" if first < end else "has a gap before it"
            raise InputError(f"{path} is damaged: {name} {fault}")
        end += nbytes
    if length < end:
        raise InputError(f"{path} is cut off: it has {length:,} of {end:,} bytes")
    if length > end:
        raise InputError(
            f"{path} is damaged: it has {length:,} bytes, and its header accounts for {end:,}. A "
            "download that resumed badly leaves such a file; download it again"
        )
    return tensors


def _stored(
    name: str, entry: dict[str, Any], path: Path, data_start: int, store: ReadOnlyStore
) -> StoredTensor:
    """Make a tensor from its entry in a header. Raises `ValueError` if that contradicts itself."""
    shape = tuple(entry["shape"])
    first, last = entry["data_offsets"]
    if len(shape) > _MAX_NESTING:
        raise ValueError(f"{name} has more than {_MAX_NESTING} dimensions")
    if not all(type(each) is int and 0 <= each < 1 << 63 for each in (*shape, first, last)):
        raise ValueError(f"the shape or the offsets of {name} are negative or no 64-bit integers")
    if entry["dtype"] == "F4":  # the header counts values, and torch their pairs
        shape = (*shape[:-1], shape[-1] // 2)
    tensor = StoredTensor(shape, _DTYPES[entry["dtype"]], name, path, data_start + first, store)
    if last - first != tensor.nbytes:
        raise ValueError(f"the size of {name} does not match its shape")
    return tensor


def read_headers(paths: list[Path], store: ReadOnlyStore) -> list[dict[str, StoredTensor]]:
    with ThreadPoolExecutor(1 if store is DISK else REQUESTS) as pool:
        return list(pool.map(lambda path: read_header(path, store), paths))


def read_weight_map(index: Path) -> dict[str, str]:
    """Read from an index which shard holds each tensor."""
    listed = read_json(index).get("weight_map")
    if not isinstance(listed, dict) or not all(isinstance(v, str) for v in listed.values()):
        raise InputError(f"{index} has no weight_map from tensor names to files")
    return listed


def _read_shards(index: Path, store: ReadOnlyStore) -> dict[str, StoredTensor]:
    listed = read_weight_map(index)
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
