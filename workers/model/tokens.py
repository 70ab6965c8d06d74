"""Which rows of a tensor inside a block are which tokens."""

from torch import Tensor


def is_by_token(x: Tensor, batch: int, length: int) -> bool:
    """Whether `x` is laid out as `[batch, length, ...]` or `[batch * length, width]`."""
    return x.shape[:2] == (batch, length) if x.ndim > 2 else len(x) == batch * length


def real_tokens(x: Tensor, mask: Tensor | None) -> Tensor:
    """The rows of `x`, as `[rows, width]`, without those of padding."""
    if mask is not None:
        x = x[mask] if x.ndim > 2 else x[mask.reshape(-1)]
    return x.reshape(-1, x.shape[-1])
