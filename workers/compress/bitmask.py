"""The sparse formats of compressed-tensors up to 0.14, whose compressors it has since dropped.

Both keep a bit for each weight, lowest bit first, and the marked weights in row order.
"""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

SparseFormat = Literal["sparse-bitmask", "sparse-24-bitmask"]
BITMASK_PARTS = ("compressed", "bitmask", "shape", "row_offsets")
_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # FP8 cannot be indexed


def to_bitmask(weight: Tensor, layout: SparseFormat) -> dict[str, Tensor]:
    """The tensors that stand for `weight`, by suffix. The 2:4 format needs a 2:4 matrix."""
    marked = weight.float() != 0
    shape = torch.tensor(weight.shape)
    if layout == "sparse-24-bitmask":  # exactly two of each four, even if they are zeros
        fours = marked.unflatten(1, (-1, 4))
        spare = 2 - fours.sum(-1, keepdim=True)
        marked = (fours | ((~fours).cumsum(-1) <= spare)).flatten(1)
    values = weight.view(_BY_SIZE[weight.dtype.itemsize])[marked].view(weight.dtype)
    bits = F.pad(marked, (0, -marked.shape[1] % 8)).unflatten(1, (-1, 8)).to(torch.uint8)
    bitmask = (bits << _places(bits)).sum(-1, dtype=torch.uint8)
    if layout == "sparse-24-bitmask":
        halved = values.view(len(weight), -1)
        return {"compressed": halved, "bitmask": bitmask, "shape": shape[:, None]}
    counts = marked.sum(1)
    offsets = counts.cumsum(0) - counts
    return {"compressed": values, "bitmask": bitmask, "shape": shape, "row_offsets": offsets}


def from_bitmask(stored: dict[str, Tensor]) -> Tensor:
    """The inverse of `to_bitmask`. Raises `ValueError` if the parts do not belong together."""
    values = stored["compressed"]
    bitmask = stored["bitmask"]
    rows, columns = stored["shape"].flatten().tolist()
    marked = ((bitmask[..., None] >> _places(bitmask)) & 1).flatten(1)[:, :columns].bool()
    if marked.shape != (rows, columns) or int(marked.sum()) != values.numel():
        raise ValueError("its bitmask does not fit its shape and its values")
    raw = _BY_SIZE[values.dtype.itemsize]
    weight = torch.zeros(rows, columns, dtype=raw, device=values.device)
    weight[marked] = values.view(raw).flatten()
    return weight.view(values.dtype)


def _places(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)
