"""All that a worker knows of earlier releases' files: each is converted to today's format."""

import io
import pickle
import pickletools
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import torch

from workers.comm.group import Group
from workers.compress.grid import Grid
from workers.compress.grids import WEIGHT_PARTS
from workers.context import WorkerContext
from workers.formats.encodings import interleaved_key
from workers.formats.headers import read_header
from workers.formats.shards import Shard

# The classes as the first release named them. These strings stay as they are when code moves.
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


class UpgradePass:
    """Stores the codes of an earlier release's block in today's form, without solving it again."""

    def __init__(self, context: WorkerContext, _: Group, folder: Path) -> None:
        self._uploader = context.uploader
        self._folder = folder

    def rewrite(
        self, shards: list[Shard], stem: str, unpacked: Mapping[str, Grid], apart: Collection[str]
    ) -> list[Shard]:
        """Pack the `unpacked` matrices, and interleave those `apart`. Both are given by stem."""
        headers = (read_header(self._folder / each.file, self._uploader.store) for each in shards)
        stored = {name: tensor for header in headers for name, tensor in header.items()}
        writer = self._uploader.writer(stem)
        for matrix, grid in unpacked.items():
            keys = {part: f"{matrix}.{part}" for part in WEIGHT_PARTS}
            parts = {part: stored.pop(key).read() for part, key in keys.items() if key in stored}
            for part, tensor in grid.pack(grid.unpack(parts)).items():
                writer.add(keys[part], tensor)
        joined: dict[str, list[str]] = {}  # the gate's name sorts before the up's
        for matrix in sorted(apart):
            del stored[f"{matrix}.weight_shape"]
            for part in (*WEIGHT_PARTS, "bias"):
                if key := interleaved_key(matrix, part):
                    joined.setdefault(key, []).append(f"{matrix}.{part}")
        for key, names in joined.items():
            writer.add(key, torch.stack([stored.pop(n).read() for n in names], 1).flatten(0, 1))
        for name, rest in stored.items():
            writer.add(name, rest.read())
        return writer.finish()


def pickled_snapshot_header(data: bytearray) -> tuple[dict[str, Any], int]:
    """Return today's header for a snapshot of the first release, and where its tensors begin.

    Such a file is a pickled string of bytes, followed by the tensors' bytes. That string is a
    pickle of the tensors' shapes and of a third pickle, the value, in which each tensor is a
    number. Nothing that they name is run.
    """
    header, end = _unpickle(data)
    (structure, infos), _ = _unpickle(header)
    tensors = [[each.state["dtype"].name, each.state["shape"]] for each in infos]
    return {"tensors": tensors, "value": _to_json(_unpickle(structure)[0])}, end


def _unpickle(data: bytes | bytearray) -> tuple[Any, int]:
    """Return the pickle at the start of `data`, and its length."""
    file = io.BytesIO(data)
    # The unpickler allocates whatever a length or a memo's index asks for. This scan checks the
    # lengths, and the release wrote no such index.
    for opcode, _, _ in pickletools.genops(file):
        if opcode.name.endswith("PUT"):
            raise ValueError(f"the opcode {opcode.name} is not allowed in a snapshot")
    end = file.tell()
    return _Unpickler(io.BytesIO(data[:end])).load(), end


class _Record(dict[Any, Any]):
    """Notes what a pickle does to an object. A pickle gets hold of no real class and no tensor."""

    kind: ClassVar[str] = "tensor"
    module: ClassVar[str]
    name: ClassVar[str]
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
        kind = _KINDS.get((module, name), "dtype" if module == "torch" else "model_output")
        if kind == "model_output" and not module.startswith("transformers"):
            raise ValueError(f"{module}.{name} is not allowed in a snapshot")
        record = type("Record", (_Record,), {"kind": kind, "module": module, "name": name})
        return record() if kind == "dtype" else record

    def persistent_load(self, number: int) -> _Record:
        return _Record(number)


def _to_json(value: Any) -> Any:
    """Return the value as today's snapshots tag it. Their reader checks all names in it."""
    match value:
        case _Record(kind="tensor" | "keep"):
            return [value.kind, value.arguments[0]]
        case _Record(kind="size"):
            return ["size", list(value.arguments[0])]
        case _Record(kind="dtype"):
            return ["dtype", value.name]
        case _Record(kind="hollow"):
            return ["hollow", [list(value.state["shape"]), value.state["dtype"].name]]
        case _Record(kind="carry"):
            return ["carry", _to_json(value.state)]
        case _Record(kind="work"):  # between two blocks it holds nothing else
            return _to_json(value.state["carries"])
        case _Record(kind="model_output"):
            contents = _to_json((list(value.items()), value.state or {}))
            return ["model_output", [value.module, value.name, contents]]
        case _Record(kind="ordered_dict" | "user_dict"):
            _, pairs = _to_json(value.state["data"] if value.kind == "user_dict" else dict(value))
            return [value.kind, pairs]
        case dict():
            return ["dict", [[_to_json(key), _to_json(each)] for key, each in value.items()]]
        case list() | tuple():
            return [type(value).__name__, list(map(_to_json, value))]
    return value
