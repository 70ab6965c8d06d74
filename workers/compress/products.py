"""Sums of products over tokens, in float32 whatever the tokens' type."""

import torch
from torch import Tensor

from workers.compress.cpu_products import by_onednn, linear

_HALF = (torch.bfloat16, torch.float16)
# Tensor cores truncate as they accumulate, so a product spans no more tokens than this.
TOKENS_AT_ONCE = 8192


def on_tensor_cores(x: Tensor) -> bool:
    return x.is_cuda and x.dtype in _HALF


def as_factor(x: Tensor) -> Tensor:
    return x if on_tensor_cores(x) else x.float()


def weighted(x: Tensor, weights: Tensor) -> Tensor:
    """`x * weights`. For tensor cores it is bfloat16, since float16 could overflow."""
    product = x * weights
    return product.bfloat16() if on_tensor_cores(x) else product


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """`total += aᵀb`, with a row of each for every token."""
    if not on_tensor_cores(b):
        left = a.float().T
        right = b.float()
        if by_onednn(left, right.T):
            total += linear(left, right.T)
        else:
            total.addmm_(left, right)
        return
    if a.dtype != b.dtype:
        a = a.bfloat16()
        b = b.bfloat16()
    for left, right in zip(a.split(TOKENS_AT_ONCE), b.split(TOKENS_AT_ONCE), strict=True):
        add_half_product(total, left.T, right)


def add_half_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """`total += ab` for 16-bit factors, with no temporary of the total's size."""
    if 1 in total.shape:  # torch sends a vector down its path for biases, which expects 16 bits
        total += torch.mm(a, b, out_dtype=torch.float32)
    else:
        torch.addmm(total, a, b, out_dtype=torch.float32, out=total)
