"""Matching the rows of a tensor inside a block to tokens, so that some can be left out."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

# Among a micro-batch's inputs, so that it travels and is saved with them. No model is given it.
COUNTED = "counted_tokens"


class Masks(NamedTuple):
    """Each is `[batch, tokens]`, or None for all tokens."""

    real: Tensor | None  # not padding: these are run, as later tokens read them
    counted: Tensor | None  # those of them that statistics take


def is_by_token(x: Tensor, batch: int, length: int) -> bool:
    """Whether `x` is laid out as `[batch, length, ...]` or `[batch * length, width]`.

    Dimensions of size 1 change no row's place, so they may be anywhere: latent attention gives
    `[batch, 1, length, width]`.
    """
    leading = _without_units(x.shape[:-1])
    tokens = _without_units((batch, length))
    return leading[: len(tokens)] == tokens or leading == [batch * length]


def real_tokens(x: Tensor, mask: Tensor | None) -> Tensor:
    """The rows of `x`, as `[rows, width]`, at the tokens where the mask is true."""
    if mask is not None:
        if not is_by_token(x, *mask.shape):
            raise ValueError(f"{tuple(x.shape)} is not laid out by the tokens {tuple(mask.shape)}")
        x = x.reshape(mask.numel(), -1, x.shape[-1])[mask.reshape(-1)]
    return x.reshape(-1, x.shape[-1])


def _without_units(sizes: Iterable[int]) -> list[int]:
    return [size for size in sizes if size != 1]
