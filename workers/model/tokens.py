"""Matching the rows of a tensor inside a block to tokens, so that some can be left out."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

# Among a micro-batch's inputs, so that they travel and are saved with them. No model is given them.
COUNTED = "counted_tokens"
PLACES = "token_places"
MARKS = frozenset({COUNTED, PLACES})


class Masks(NamedTuple):
    """Each is `[batch, tokens]`, or None for all tokens."""

    real: Tensor | None  # not padding: these are run, as later tokens read them
    counted: Tensor | None  # those of them that statistics take
    places: Tensor | None = None  # each token's index among all rows', for gradients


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


def for_rows(values: Tensor, x: Tensor, mask: Tensor | None) -> Tensor:
    """From a value for each token, a column with one for each of `real_tokens(x, mask)`."""
    repeats = x.shape[:-1].numel() // values.numel()
    return real_tokens(values[..., None, None].expand(-1, -1, repeats, 1), mask)


def _without_units(sizes: Iterable[int]) -> list[int]:
    return [size for size in sizes if size != 1]
