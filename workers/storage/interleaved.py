"""gpt-oss's quantized experts, in the one form that vLLM loads.

An expert's gate and up are one matrix with their rows interleaved, `experts.N.w13_weight_packed`,
`w13_weight_scale` and `w13_bias`. Its down matrix is `w2_*`, and no shape is stored.
"""

import re
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from workers.compress.grid import Grid
from workers.errors import InputError
from workers.storage.headers import StoredTensor

_PARTS = ("weight_packed", "weight_scale", "bias")
_KEY = re.compile(rf"(.*\.experts\.\d+)\.(?:w13|w2)_(?:{'|'.join(_PARTS)})")


def can_interleave(grid: Grid | None, rounds_inputs: bool) -> bool:
    """vLLM has no names for this family's zero points or input scales, and no bias for floats."""
    is_plain = grid is not None and grid.format == "pack-quantized" and grid.symmetric
    return is_plain and not rounds_inputs


def interleaved_key(stem: str, suffix: str) -> str | None:
    """Where a tensor of the matrix `stem`, such as `experts.0.gate_proj`, is stored, if at all."""
    expert, _, leaf = stem.rpartition(".")
    return (
        f"{expert}.{'w2' if leaf == 'down_proj' else 'w13'}_{suffix}" if suffix in _PARTS else None
    )


@dataclass(frozen=True)
class _AlternateRows(StoredTensor):
    joined: StoredTensor | None = None
    first: int = 0

    def _whole(self) -> Tensor:
        assert self.joined is not None
        return self.joined.read()[self.first :: 2]


@dataclass(frozen=True)
class _Shape(StoredTensor):
    value: tuple[int, ...] = ()

    def _whole(self) -> Tensor:
        return torch.tensor(self.value)


def as_separate(stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The tensors, with such experts seen as `gate_proj`, `up_proj` and `down_proj`."""
    experts = dict.fromkeys(found[1] for found in map(_KEY.fullmatch, stored) if found)
    seen = dict(stored)
    for expert in experts:
        for suffix in _PARTS:
            joined = _take(seen, f"{expert}.w13_{suffix}")
            if not joined.shape or joined.shape[0] % 2:
                raise InputError(f"{joined.name} has shape {joined.shape}, not pairs of rows")
            half = (joined.shape[0] // 2, *joined.shape[1:])
            for first, leaf in enumerate(("gate_proj", "up_proj")):
                key = f"{expert}.{leaf}.{suffix}"
                seen[key] = _AlternateRows(
                    half, joined.dtype, key, joined.file, None, joined=joined, first=first
                )
            key = f"{expert}.down_proj.{suffix}"
            seen[key] = replace(_take(seen, f"{expert}.w2_{suffix}"), name=key)
        # Each matrix has as many columns as the other has rows.
        gate = seen[f"{expert}.gate_proj.weight_packed"]
        shape = (*gate.shape[:1], *seen[f"{expert}.down_proj.weight_packed"].shape[:1])
        for leaf, value in (("gate_proj", shape), ("up_proj", shape), ("down_proj", shape[::-1])):
            key = f"{expert}.{leaf}.weight_shape"
            seen[key] = _Shape((len(value),), torch.int64, key, gate.file, None, value=value)
    return seen


def _take(stored: dict[str, StoredTensor], key: str) -> StoredTensor:
    if key not in stored:
        raise InputError(f"{key} is missing")
    return stored.pop(key)


def is_interleaved(key: str) -> bool:
    return _KEY.fullmatch(key) is not None
