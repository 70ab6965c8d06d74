"""What both snapshot formats are rebuilt from. A name in a file is looked up, never imported."""

import math
import sys
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from workers.model.replay import Activations, Keep


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"torch has no type {name!r}")
    return dtype


def read_tensors(
    data: bytearray, offset: int, infos: Sequence[tuple[torch.dtype, Sequence[int]]]
) -> list[Tensor]:
    """The tensors that fill `data` from `offset` to its end.

    They are copies, since a view as small as the token ids would keep the whole file in memory.
    """
    if not all(type(length) is int and length >= 0 for _, shape in infos for length in shape):
        raise ValueError("a tensor's shape is not a list of lengths")
    sizes = [math.prod(shape) * dtype.itemsize for dtype, shape in infos]
    if offset + sum(sizes) != len(data):
        raise ValueError(f"it has {len(data):,} bytes, not {offset + sum(sizes):,}")
    tensors = []
    for (dtype, shape), nbytes in zip(infos, sizes, strict=True):
        tensor = torch.empty(shape, dtype=dtype)
        if nbytes:
            stored = torch.frombuffer(data, dtype=torch.uint8, count=nbytes, offset=offset)
            tensor.view(-1).view(torch.uint8).copy_(stored)
        tensors.append(tensor)
        offset += nbytes
    return tensors


def build_activations(fields: dict[str, Any]) -> Activations:
    kinds = {"inputs": dict, "keep": Keep, "outputs": tuple, "entry": dict, "shared": dict}
    if {name: type(value) for name, value in fields.items()} != kinds:
        raise ValueError("a micro-batch does not have the fields of one")
    return Activations(**fields)


def model_output_class(module: str, name: str) -> type[Any]:
    """The model is built before a snapshot is read, so the classes that it returns are loaded."""
    found = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if not isinstance(found, type) or not issubclass(found, ModelOutput):
        raise ValueError(f"{module}.{name} is not allowed in a snapshot")
    return found


def build_model_output(
    kind: type[Any], items: Iterable[tuple[str, Any]], attributes: dict[str, Any]
) -> Any:
    """It is filled directly, so that none of its class's code runs on what a file holds."""
    output = OrderedDict.__new__(kind)
    for key, value in items:
        OrderedDict.__setitem__(output, key, value)
    vars(output).update(attributes)
    return output
