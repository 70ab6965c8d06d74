"""Matrix products that add to a float32 total, each on the fastest path that its device has.

torch sends float32 products to MKL, which uses AVX-512 only on Intel's processors. oneDNN uses it
on AMD's too, and is about twice as fast there.
"""

import os
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_LEAST_PRODUCTS = 1 << 26  # oneDNN compiles a kernel for each shape, which less would not repay
_WITHOUT_BFLOAT16 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI")
_HALF = (torch.bfloat16, torch.float16)
# Tensor cores truncate as they accumulate, so a product spans no more tokens than this.
TOKENS_AT_ONCE = 8192


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Do as `F.linear` does, through oneDNN where that is faster."""
    if not by_onednn(x, weight):
        return F.linear(x, weight, bias)
    if torch.is_grad_enabled():
        product = _Product.apply(x, weight)
        return product if bias is None else product + bias
    if not weight.T.is_contiguous():  # with gaps between its rows, it takes a very slow kernel
        weight = weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def speed_up_linears(model: nn.Module) -> None:
    """Make the model's `nn.Linear` modules call `linear`, on a CPU where that is faster."""

    def forward_of(module: nn.Linear) -> object:
        return lambda input: linear(input, module.weight, module.bias)

    for module in model.modules() if prefers_onednn() else ():
        if type(module) is nn.Linear:
            vars(module)["forward"] = forward_of(module)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Do `total += aᵀb`, with a row of each for every token."""
    if not stays_half(b):
        add_matmul(total[None], a.float().T[None], b.float()[None])
        return
    if a.dtype != b.dtype:
        a = a.bfloat16()
        b = b.bfloat16()
    for left, right in zip(a.split(TOKENS_AT_ONCE), b.split(TOKENS_AT_ONCE), strict=True):
        add_half_product(total, left.T, right)


def add_half_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Do `total += ab` for 16-bit factors. On a GPU it needs no temporary of the total's size."""
    if total.is_cpu:
        total += a @ b
    elif 1 in total.shape:  # torch sends a vector down its path for biases, which expects 16 bits
        total += torch.mm(a, b, out_dtype=torch.float32)
    else:
        torch.addmm(total, a, b, out_dtype=torch.float32, out=total)


def add_matmul(total_Bpm: Tensor, a_Bpk: Tensor, b_Bkm: Tensor, alpha: float = 1) -> Tensor:
    """Do `total += alpha ab` for a batch of float32 matrices."""
    if not by_onednn(a_Bpk[0], b_Bkm[0].T):
        return total_Bpm.baddbmm_(a_Bpk, b_Bkm, alpha=alpha)
    for total, a, b in zip(total_Bpm, a_Bpk, b_Bkm, strict=True):
        total.add_(linear(a, b.T), alpha=alpha)
    return total_Bpm


def weighted(x: Tensor, weights: Tensor) -> Tensor:
    """Return `x * weights`. If it stays in 16 bits it is bfloat16, since float16 could overflow."""
    if not stays_half(x):
        return x * weights
    return torch.mul(x, weights, out=torch.empty_like(x, dtype=torch.bfloat16))


def as_factor(x: Tensor) -> Tensor:
    """Convert tokens to the type in which their device multiplies them."""
    return x if stays_half(x) else x.float()


def stays_half(x: Tensor) -> bool:
    """Whether its device multiplies these 16-bit tokens as they are, and not as float32."""
    return (x.is_cuda and x.dtype in _HALF) or rounds_products(x)


def rounds_products(x: Tensor) -> bool:
    """Whether these tokens go to a CPU's bfloat16 units, whose sums torch rounds to bfloat16."""
    return x.is_cpu and x.dtype == torch.bfloat16 and has_bfloat16_units()


def by_onednn(x: Tensor, weight: Tensor) -> bool:
    """Whether `linear` sends this product to oneDNN."""
    plain = x.is_cpu and x.dtype == weight.dtype == torch.float32
    return plain and x.numel() * len(weight) >= _LEAST_PRODUCTS and prefers_onednn()


@cache
def prefers_onednn() -> bool:
    """Whether this CPU multiplies float32 matrices faster through oneDNN than through MKL."""
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    usable = wide and torch.backends.mkldnn.is_available()
    return usable and "AMD" in torch.cpu.get_capabilities()["cpu_name"]


@cache
def has_bfloat16_units() -> bool:
    """Whether bfloat16 products are faster here than float32's. Elsewhere they are far slower."""
    units = torch.cpu.get_capabilities()
    has_units = any(units.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    is_capped = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in _WITHOUT_BFLOAT16
    usable = has_units and not is_capped and torch.backends.mkldnn.is_available()
    return usable and torch.ops.mkldnn._is_mkldnn_bf16_supported()


class _Product(torch.autograd.Function):
    """oneDNN's product with a backward, of which it has none of its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return linear(x, weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        g = gradients[0].contiguous()
        for_x = linear(g, weight.T) if ctx.needs_input_grad[0] else None
        if x is None:
            return for_x, None
        return for_x, linear(g.reshape(-1, g.shape[-1]).T, x.reshape(-1, x.shape[-1]).T)
