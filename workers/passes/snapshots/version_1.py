"""Reading the first release's snapshots, which are pickles, without running anything they name.

Such a file is a pickled string of bytes, followed by the tensors' bytes. That string is a pickle of
the tensors' shapes and of a third pickle, the value, in which each tensor is a number.
"""

import io
import pickle
import pickletools
from collections import OrderedDict, UserDict
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from workers.model.replay import Keep, Placeholder
from workers.passes.snapshots.parts import (
    build_activations,
    build_model_output,
    dtype_named,
    model_output_class,
    read_tensors,
)

PREFIX = pickle.PROTO
# The classes as that release named them. These strings stay as they are when code moves.
_KINDS = {
    ("workers.checkpoint.files", "TensorInfo"): "info",
    ("workers.model.replay", "Carry"): "carry",
    ("workers.model.replay", "Hollow"): "hollow",
    ("workers.model.replay", "Keep"): "keep",
    ("workers.passes.streams", "Work"): "work",
    ("collections", "OrderedDict"): "ordered_dict",
    ("collections", "UserDict"): "user_dict",
    ("torch", "Size"): "size",
}


def decode_released(data: bytearray) -> Any:
    """Raises whatever a damaged pickle leads to; `snapshot_format.decode` explains it."""
    header, offset = _load(data)
    (structure, infos), _ = _load(header)
    tensors = read_tensors(data, offset, _rebuilt(infos, ()))
    value, _ = _load(structure)
    return _rebuilt(value, tensors)


def _load(data: bytes | bytearray) -> tuple[Any, int]:
    """The pickle at the start of `data`, and its length."""
    reader: Any = _Reader(data)
    # The unpickler allocates whatever a length or a memo's index asks for. This scan checks the
    # lengths, and the release wrote no such index.
    for opcode, _, _ in pickletools.genops(reader):
        if opcode.name.endswith("PUT"):
            raise ValueError(f"the opcode {opcode.name} is not allowed in a snapshot")
    return _Unpickler(io.BytesIO(data[: reader.offset])).load(), reader.offset


class _Reader:
    """`io.BytesIO` would copy the whole file."""

    def __init__(self, data: bytes | bytearray) -> None:
        self._data = data
        self.offset = 0

    def read(self, length: int) -> bytes:
        piece = bytes(self._data[self.offset : self.offset + length])
        self.offset += len(piece)
        return piece

    def readline(self) -> bytes:
        raise ValueError("it is not a binary pickle")


class _Record(dict[Any, Any]):
    """Notes what a pickle does to an object. A pickle gets hold of no real class and no tensor."""

    kind: ClassVar[str | type[Any]] = "tensor"
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> Self:
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __init__(self, *arguments: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        kind = _KINDS.get((module, name))
        if kind is None and module == "torch":
            return dtype_named(name)
        return type("Record", (_Record,), {"kind": kind or model_output_class(module, name)})

    def persistent_load(self, number: int) -> _Record:
        return _Record(number)


def _rebuilt(value: Any, tensors: Sequence[Tensor]) -> Any:
    if isinstance(value, _Record):
        return _from_record(value, tensors)
    if isinstance(value, dict):
        return {_rebuilt(key, tensors): _rebuilt(each, tensors) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_rebuilt(each, tensors) for each in value)
    if isinstance(value, None | int | float | str | torch.dtype):
        return value
    raise ValueError(f"a {type(value).__name__} is not allowed in a snapshot")


def _from_record(record: _Record, tensors: Sequence[Tensor]) -> Any:
    state = _rebuilt(record.state, tensors)
    items = _rebuilt(dict(record), tensors)
    match record.kind:
        case "tensor":
            return tensors[record.arguments[0]]
        case "info":
            return state["dtype"], state["shape"]
        case "carry":
            return build_activations(state)
        case "hollow":
            return Placeholder(state["shape"], state["dtype"])
        case "keep":
            return Keep(record.arguments[0])
        case "work":  # between two blocks it holds nothing else
            return state["carries"]
        case "ordered_dict":
            return OrderedDict(items)
        case "user_dict":
            return UserDict(state["data"])
        case "size":
            return torch.Size(record.arguments[0])
    assert isinstance(record.kind, type)
    return build_model_output(record.kind, items.items(), state or {})
