"""Snapshots: the activations between two blocks, saved so that a resumed run starts there.

Each micro-batch has a file: a first line with the format's version, a line of JSON, and the
tensors' bytes in order. The JSON has each tensor's type and shape, and the value, in which all but
scalars are `[tag, content]`. The safetensors library would copy the whole file once to write it and
twice to read it.

A changed bit in a tensor is not seen here: the snapshots' index has each file's CRC.
"""

import json
import logging
import pickle
import sys
from collections import OrderedDict, UserDict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from workers.context import WorkerContext
from workers.errors import SnapshotLost, first_line, is_out_of_memory
from workers.formats.shards import StateFolder
from workers.io.saved_state import Draft, Saved, Stored, read_range, snapshot_name
from workers.model.replay import Activations, Keep, Omitted
from workers.passes.upgrade import pickled_snapshot_header
from workers.runtime.tensors import TensorInfo, buffer_of

VERSION = 2  # the first was a pickle
_MAGIC = b"shardline snapshot "
_SCALARS = (type(None), bool, int, float, str)
# These tags are in users' files, so they stay as they are when a class is renamed.
_SEQUENCES: dict[str, type[Any]] = {"list": list, "tuple": tuple, "size": torch.Size}
_MAPPINGS: dict[str, type[Any]] = {"dict": dict, "ordered_dict": OrderedDict, "user_dict": UserDict}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_ACTIVATIONS_FIELDS = {
    "inputs": dict,
    "keep": Keep,
    "outputs": tuple,
    "entry": dict,
    "shared": dict,
}
TIME_SHARE = 0.03
# Snapshots this cheap come within a minute of each other even at a third of that share.
_CHEAP_SECONDS = 0.5
log = logging.getLogger("shardline.worker")


@dataclass(frozen=True)
class Pace:
    """The run's time so far, and the cost that a worker assumes until it has timed a snapshot."""

    run_seconds: float
    cost_seconds: float


class Saver:
    """Writes snapshots. One is due when its cost would stay within a share of the run's time."""

    def __init__(self, context: WorkerContext, pace: Pace, folder: StateFolder = "activations"):
        self._context = context
        self._folder = folder
        self._began = monotonic() - pace.run_seconds
        self._cost = pace.cost_seconds
        self._spent = 0.0

    @property
    def is_due(self) -> bool:
        share = TIME_SHARE / 3 if self._cost < _CHEAP_SECONDS else TIME_SHARE
        return self._spent + self._cost <= share * (monotonic() - self._began)

    def save(self, block: int, values: Iterable[tuple[int, Any]]) -> dict[int, Saved] | None:
        """Write each value to a file. Returns None on failure, which only slows a resume."""
        started = monotonic()
        saved = {}
        try:
            with self._context.timeline.phase("snapshot"):
                for number, value in values:
                    saved[number] = self._write(snapshot_name(block, number), value)
        except (OSError, Unsavable) as error:
            cause = getattr(error, "strerror", None) or error
            log.warning("activations are no longer saved for resuming: %s", cause)
            self._spent = float("inf")
            return None
        self._cost = monotonic() - started
        self._spent += self._cost
        return saved

    def _write(self, name: str, value: Any) -> Saved:
        draft = Draft()
        crc = draft.add(*encode(value)).crc
        name = self._context.uploader.put(name, draft.pieces, self._folder)
        self._context.moved["to_disk"] += draft.nbytes
        return Saved(name, draft.nbytes, crc)


def load(context: WorkerContext, folder: Path, saved: Saved) -> Any:
    """Return the value in a snapshot's file."""
    with context.timeline.phase("load"):
        whole = Stored(0, saved.nbytes, saved.crc)
        return decode(read_range(context.uploader.store, folder / saved.file, whole, SnapshotLost))


class Unsavable(TypeError):
    """A model hands something from block to block that is neither a tensor nor plain data."""


def encode(value: Any) -> list[bytes | memoryview]:
    """Return a file's bytes, as views of the value's tensors if those are contiguous."""
    numbered: dict[int, tuple[int, Tensor]] = {}
    try:
        tree = _to_json(value, numbered)
    except RecursionError:
        raise Unsavable(f"a {type(value).__name__} that holds itself is not plain data") from None
    tensors = [tensor for _, tensor in numbered.values()]
    infos = [[_dtype_name(tensor.dtype), tensor.shape] for tensor in tensors]
    header = json.dumps({"tensors": infos, "value": tree}).encode()
    contents = [buffer_of(tensor) for tensor in tensors if tensor.numel()]
    return [b"%s%d\n%s\n" % (_MAGIC, VERSION, header), *contents]


def decode(data: bytearray) -> Any:
    """Return the value in a file of either format, on the host. It does not share `data`."""
    try:
        read_header = pickled_snapshot_header if data.startswith(pickle.PROTO) else _header
        header, end = read_header(data)
        return _from_json(header["value"], _read_tensors(data, end, header["tensors"]))
    except Exception as error:  # damage can lead a parser to any error at all
        if isinstance(error, RuntimeError) and is_out_of_memory(error):
            raise  # torch's, for sizes that the file's length bears out
        raise SnapshotLost(f"a snapshot cannot be read: {first_line(error)}") from None


def _header(data: bytearray) -> tuple[dict[str, Any], int]:
    """Return the line of JSON, and the offset at which the tensors begin."""
    if not data.startswith(_MAGIC):
        raise ValueError("it does not begin as one")
    start = data.find(b"\n") + 1
    end = data.find(b"\n", start) + 1
    if not end:
        raise ValueError("it is cut off")
    if (version := int(data[len(_MAGIC) : start])) != VERSION:
        raise ValueError(f"it has format {version}, and this version of Shardline reads {VERSION}")
    return json.loads(data[start:end]), end


def _read_tensors(data: bytearray, offset: int, listed: list[Any]) -> list[Tensor]:
    """Return the tensors that fill `data` from `offset` to its end.

    They are copies, since a view as small as the token ids would keep the whole file in memory.
    """
    infos = [TensorInfo(shape, _dtype_named(name)) for name, shape in listed]
    if not all(type(length) is int and length >= 0 for info in infos for length in info.shape):
        raise ValueError("a tensor's shape is not a list of lengths")
    if (end := offset + sum(info.nbytes for info in infos)) != len(data):
        raise ValueError(f"it has {len(data):,} bytes, not {end:,}")
    tensors = [torch.empty(info.shape, dtype=info.dtype) for info in infos]
    for tensor in filter(Tensor.numel, tensors):
        stored = torch.frombuffer(data, dtype=torch.uint8, count=tensor.nbytes, offset=offset)
        tensor.view(-1).view(torch.uint8).copy_(stored)
        offset += tensor.nbytes
    return tensors


def _to_json(value: Any, tensors: dict[int, tuple[int, Tensor]]) -> Any:
    """Return a value as tagged JSON. `tensors` collects each of its tensors once, by identity."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if isinstance(value, Tensor):
        if not value.is_cpu or value.layout != torch.strided or value.is_quantized:
            raise Unsavable(f"a {value.type()} on {value.device} is not a dense tensor on the host")
        number, _ = tensors.setdefault(id(value), (len(tensors), value))
        return ["tensor", number]
    if kind in _SEQUENCES.values():
        return [_TAGS[kind], [_to_json(each, tensors) for each in value]]
    if kind in _MAPPINGS.values():
        pairs = [[_to_json(key, tensors), _to_json(each, tensors)] for key, each in value.items()]
        return [_TAGS[kind], pairs]
    if kind is torch.dtype:
        return ["dtype", _dtype_name(value)]
    if kind is Keep:
        return ["keep", value.value]
    if kind is Omitted:
        return ["hollow", [value.shape, _dtype_name(value.dtype)]]
    if kind is Activations:
        return ["carry", _to_json(vars(value), tensors)]
    if isinstance(value, ModelOutput):
        contents = _to_json((list(value.items()), vars(value)), tensors)
        return ["model_output", [kind.__module__, kind.__qualname__, contents]]
    raise Unsavable(f"a {kind.__module__}.{kind.__qualname__} is neither a tensor nor plain data")


def _from_json(node: Any, tensors: list[Tensor]) -> Any:
    match node:
        case None | int() | float() | str():
            return node
        case ["tensor", int(number)] if number >= 0:
            return tensors[number]
        case [str(tag), list(items)] if tag in _SEQUENCES:
            return _SEQUENCES[tag]([_from_json(each, tensors) for each in items])
        case [str(tag), list(pairs)] if tag in _MAPPINGS:
            return _MAPPINGS[tag]([_from_json(each, tensors) for each in pair] for pair in pairs)
        case ["dtype", str(name)]:
            return _dtype_named(name)
        case ["keep", int(level)]:
            return Keep(level)
        case ["hollow", [list(shape), str(name)]]:
            return Omitted(tuple(shape), _dtype_named(name))
        case ["carry", contents]:
            fields = _from_json(contents, tensors)
            if {name: type(each) for name, each in fields.items()} == _ACTIVATIONS_FIELDS:
                return Activations(**fields)
        case ["model_output", [str(module), str(name), contents]]:
            return _model_output(module, name, *_from_json(contents, tensors))
    raise ValueError(f"{node!r:.60} is not allowed in a snapshot")


def _model_output(module: str, name: str, items: Any, attributes: dict[str, Any]) -> Any:
    """Rebuild a `ModelOutput` without importing its class or running any of its code.

    The model is built before a snapshot is read, so the classes that it returns are loaded.
    """
    kind = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if not isinstance(kind, type) or not issubclass(kind, ModelOutput):
        raise ValueError(f"{module}.{name} is not allowed in a snapshot")
    output: Any = OrderedDict.__new__(kind)
    for key, value in items:
        OrderedDict.__setitem__(output, key, value)
    vars(output).update(attributes)
    return output


def _dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"torch has no type {name!r}")
    return dtype


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
