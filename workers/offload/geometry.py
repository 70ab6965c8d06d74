"""Where a view lies in a weight's memory, so that it can be kept without the weight's values."""

from collections.abc import Sequence

import torch
from torch import Tensor

from workers.runtime.tensor_info import TensorInfo


def meta_view(like: Tensor, offset_bytes: int) -> Tensor:
    """A plain meta tensor of this shape, strides and type, that starts so far into its storage."""
    offset = offset_bytes // like.itemsize
    flat = torch.empty(offset + _span(like), dtype=like.dtype, device="meta")
    return flat.as_strided(like.shape, like.stride(), offset)


def start_of(view: Tensor) -> int:
    return int(view.storage_offset()) * view.itemsize


def laid_out(values: Tensor, strides: tuple[int, ...]) -> Tensor:
    """The values of a weight, or of some of its rows, in a memory format such as channels-last.

    The weights map is always contiguous, so this copies where the order of the elements differs.
    """
    if values.stride() == strides:
        return values
    if torch.empty_strided(values.shape, strides, device="meta").is_contiguous():
        return values.contiguous().as_strided(values.shape, strides)
    return values.new_empty_strided(values.shape, strides).copy_(values)


def has_whole_rows(weight: Tensor) -> bool:
    """Whether each index of the first dimension is one run of memory, unlike in a transpose."""
    return weight.stride(0) * weight.itemsize == TensorInfo.of(weight).row_bytes


def rows_under(views: Sequence[Tensor], weight: Tensor) -> range | None:
    """The run of the weight's first dimension that holds all these views. None for all of it."""
    info = TensorInfo.of(weight)
    row = info.row_bytes
    if not row or not has_whole_rows(weight) or not all(view.numel() for view in views):
        return None
    first = min(map(start_of, views))
    end = max(start_of(view) + _span(view) * view.itemsize for view in views)
    rows = range(first // row, -(-end // row))
    return None if len(rows) >= info.shape[0] else rows


def viewed(view: Tensor, values: Tensor, skipped_bytes: int = 0) -> Tensor:
    """The same view of `values`, which are the weight without its first `skipped_bytes`."""
    if view.dtype != values.dtype:
        values = values.as_strided((values.numel(),), (1,)).view(view.dtype)
    offset = values.storage_offset() + (start_of(view) - skipped_bytes) // view.itemsize
    return values.as_strided(view.shape, view.stride(), offset)


def shares_storage(a: Tensor, b: Tensor) -> bool:
    return a.layout == torch.strided and a.untyped_storage() is b.untyped_storage()


def has_other_views(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # the tensor's own, and `storage`


def _span(view: Tensor) -> int:
    """The elements from its first to its last."""
    if not view.numel():
        return 0
    return 1 + sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))
