"""Experts, of which a forward loads only those that it routes to.

They stay placeholders while their block runs, so each operation loads what it reads: `stack[3]` is
a view of one expert. Two operations take a whole stack and pick from it, and are done here.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from workers.offload.geometry import has_whole_rows, start_of, viewed
from workers.offload.gradients import tracked
from workers.offload.operations import is_integer
from workers.offload.weight import Weight
from workers.runtime.tensor_info import TensorInfo

EXPERTS_AHEAD = 2  # that are loading while one runs


def find_routed(root: nn.Module, prefix: str = "") -> dict[str, dict[str, nn.Parameter]]:
    """The outermost modules of experts, each with its matrices. A wrong guess only costs speed."""
    found: dict[str, dict[str, nn.Parameter]] = {}
    for leaf, child in root.named_children():
        name = f"{prefix}.{leaf}".removeprefix(".")
        if leaf != "experts" and ("shared" in leaf or not type(child).__name__.endswith("Experts")):
            found |= find_routed(child, name)
            continue
        named = child.named_parameters(name)
        if matrices := {key: p for key, p in named if p.ndim > 1 and not key.endswith("bias")}:
            found[name] = matrices
    return found


def passing_bytes(matrices: Sequence[Tensor]) -> int:
    """The most of these that a forward has loaded at once."""
    return max(
        min(each.nbytes, (1 + EXPERTS_AHEAD) * TensorInfo.of(each).row_bytes)
        if each.ndim > 2
        else each.nbytes
        for each in matrices
    )


@dataclass(frozen=True)
class Stack:
    """A view of an offloaded stack of experts, such as its transpose."""

    shape: Tensor  # on the meta device
    weight: Weight
    with_grad: bool

    @property
    def keeps_its_rows(self) -> bool:
        """Whether each index of its first dimension is that same expert of the weight."""
        info = TensorInfo.of(self.weight.placeholder)
        view = self.shape
        if view.ndim < 3 or len(view) != info.shape[0] or start_of(view):
            return False
        is_aligned = view.stride(0) * view.itemsize == info.row_bytes == view[0].nbytes
        return is_aligned and has_whole_rows(self.weight.placeholder)

    def each(self, experts: Sequence[int]) -> Iterator[Tensor]:
        """These experts on the device, each as a stack of one."""
        loaded = self.weight.stored.each_row(self.weight, experts)
        for expert, values in zip(experts, loaded, strict=True):
            if self.with_grad:
                values = tracked(values, self.weight, range(expert, expert + 1))
            yield viewed(self.shape[:1], values)


def gather(stack: Stack, index: Any) -> Tensor | None:
    """`stack[index]`, for a tensor of experts' numbers."""
    if not isinstance(index, Tensor) or not is_integer(index) or not index.numel():
        return None
    index = index.to(stack.weight.stored.device)
    experts = index.unique().tolist()
    if experts[0] < 0 or experts[-1] >= len(stack.shape):
        return None
    result = index.new_empty(*index.shape, *stack.shape.shape[1:], dtype=stack.shape.dtype)
    for expert, matrix in zip(experts, stack.each(experts), strict=True):
        result[index == expert] = matrix[0]
    return result


def grouped(stack: Stack, func: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor | None:
    """`grouped_mm(x, stack, offs)`, an expert at a time."""
    x = args[0]
    options = dict(zip(("offs", "bias", "out_dtype"), args[2:], strict=False)) | kwargs
    ends = options.pop("offs", None)
    if x.ndim != 2 or ends is None or options.get("bias") is not None:
        return None
    bounds = [0, *ends.tolist()]
    spans = {at: span for at, span in enumerate(pairwise(bounds)) if span[1] > span[0]}
    if not spans or len(ends) != len(stack.shape):
        return None
    parts = [
        func(x[start:end], matrix, offs=ends[expert : expert + 1] - start, **options)
        for (expert, (start, end)), matrix in zip(spans.items(), stack.each([*spans]), strict=True)
    ]
    unrouted = parts[0].new_zeros(len(x) - bounds[-1], parts[0].shape[1])
    return torch.cat([*parts, unrouted])
