"""A checkpoint seen with only some of its experts. What is dropped is never read."""

import copy
import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from workers.compress.grid import Grid, Quantized
from workers.storage.checkpoint import CheckpointView, Tensors
from workers.storage.decode import Codes, DecodedTensor, encoded
from workers.storage.encoded import Encoded
from workers.storage.headers import StoredTensor

OF_ONE_EXPERT = re.compile(r"(.*)\.(\d+)\.([^.]+\.[^.]+)")


@dataclass(frozen=True)
class ExpertKeys:
    """Where a checkpoint has one layer's experts and their router."""

    parents: frozenset[str]  # of tensors that have an expert's number in their names
    axes: dict[str, int]  # the dimension of a stack or a router's tensor that has one entry each


@dataclass(frozen=True, kw_only=True)
class KeptExperts(CheckpointView):
    drops_because = "of a pruned expert, or of multi-token prediction beside those"
    count: int  # in each layer of the source
    keys: dict[str, ExpertKeys]  # by module of experts
    chosen: dict[str, list[int]]  # the same; in rising order, which keeps routing groups together
    left_out: frozenset[str]  # further tensors
    settings: dict[tuple[str, ...], Any]  # new values in the config, by their paths

    @property
    def identity(self) -> Any:
        return self.chosen

    def config(self, source: dict[str, Any]) -> dict[str, Any]:
        config = copy.deepcopy(source)
        for (*parents, name), value in self.settings.items():
            inner = config
            for parent in parents:
                inner = inner[parent]
            inner[name] = value
        return config

    def tensors(self, source: Tensors) -> Tensors:
        tensors = {new: each for key, each in source.items() if (new := self.name_of(key))}
        for layer, keys in self.keys.items():
            for key, axis in keys.axes.items():
                # A router may go on with entries for experts that have no weights, or are shared.
                order = [*self.chosen[layer], *range(self.count, source[key].shape[axis])]
                tensors[key] = _selected(source[key], axis, order)
        return tensors

    def name_of(self, key: str) -> str | None:
        if key in self.left_out:
            return None
        if found := OF_ONE_EXPERT.fullmatch(key):
            parent, expert, rest = found.groups()
            for layer, keys in self.keys.items():
                if parent in keys.parents:
                    order = self.chosen[layer]
                    if int(expert) >= self.count:
                        return f"{parent}.{int(expert) - self.count + len(order)}.{rest}"
                    is_kept = int(expert) in order
                    return f"{parent}.{order.index(int(expert))}.{rest}" if is_kept else None
        return key


@dataclass(frozen=True)
class _KeptCodes:
    """Those of a quantized stack, which an export may keep."""

    source: Codes
    order: list[int]

    @property
    def scale_dtype(self) -> torch.dtype:
        return self.source.scale_dtype

    def is_on(self, grid: Grid, flipped: bool = False) -> bool:
        return self.source.is_on(grid, flipped)

    def read(self, device: torch.device, expert: int | None, flipped: bool) -> Quantized:
        assert expert is not None
        return self.source.read(device, self.order[expert], flipped)


def _selected(tensor: StoredTensor | DecodedTensor, axis: int, order: list[int]) -> DecodedTensor:
    shape = (*tensor.shape[:axis], len(order), *tensor.shape[axis + 1 :])
    encode = partial(_encode, tensor, axis, order)
    if isinstance(tensor, StoredTensor):
        return DecodedTensor(shape, tensor.dtype, (tensor,), encode)
    codes = _KeptCodes(tensor.codes, order) if tensor.codes and len(shape) == 3 else None
    return DecodedTensor(shape, tensor.dtype, tensor.parts, encode, codes)


def _encode(
    tensor: StoredTensor | DecodedTensor, axis: int, order: list[int], rows: range | None
) -> Encoded:
    wanted = slice(None) if rows is None else slice(rows.start, rows.stop)
    if axis == 0 and (rows is not None or len(tensor.shape) == 3):
        entries = [encoded(tensor, range(at, at + 1)) for at in order[wanted]]
        return entries[0] if len(entries) == 1 else Encoded.joined(entries, torch.cat)
    return encoded(tensor).then(lambda all_: all_.movedim(axis, 0)[order].movedim(0, axis)[wanted])
