"""Sums by index in a random order, as CUDA's atomic additions give. `PRETEND_GPU_ATOMICS=1`."""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_chance = random.Random()  # seeding torch does not fix a GPU's order either


def install() -> None:
    for name in ("index_add", "scatter_add", "scatter_reduce"):
        for owner, key in ((torch, name), (Tensor, name), (Tensor, f"{name}_")):
            setattr(owner, key, _shuffled(getattr(owner, key)))


def _shuffled(add: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(input: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        source, *rest = args or [kwargs.pop("src" if "src" in kwargs else "source")]
        if input.is_cuda and index.ndim and source.ndim:
            along = dim if index.ndim > 1 else 0
            count = index.shape[along]
            order = torch.tensor(_chance.sample(range(count), count), dtype=torch.long)
            index = index.index_select(along, order.to(index.device))
            source = source.index_select(dim, order.to(source.device))
        return add(input, dim, index, source, *rest, **kwargs)

    return call
