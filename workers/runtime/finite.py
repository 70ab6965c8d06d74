"""Finding NaN and infinity in a tensor."""

import re

import torch
from torch import Tensor

# Some checkpoints store an additive attention mask, or the open bounds of a clamp.
_MAY_BE_INFINITE = re.compile(
    r"(mask|\.masked_bias|\.(attn|attention)\.bias|(input|output)_(min|max))$"
)
_CONVERTED_AT_ONCE = 1 << 24


def is_finite(tensor: Tensor) -> bool:
    # One pass and no mask: the extremes are NaN if any element is.
    return not tensor.numel() or bool(torch.stack(tensor.aminmax()).isfinite().all())


def is_finite_or_exempt(name: str, tensor: Tensor) -> bool:
    """Whether a checkpoint's tensor, of any type, is finite where it has to be."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    if tensor.dtype == torch.float8_e4m3fn:  # it has no infinity, and NaN is all ones but the sign
        return bool(tensor.view(torch.uint8).max() < 255 and tensor.view(torch.int8).max() < 127)
    if tensor.dtype.itemsize == 1:  # torch has no reductions for these
        return all(is_finite(each.float()) for each in tensor.flatten().split(_CONVERTED_AT_ONCE))
    if _MAY_BE_INFINITE.search(name):
        return not tensor.isnan().any()
    return is_finite(tensor)
