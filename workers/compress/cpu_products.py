"""Float32 matrix products on a CPU, through the faster of torch's two libraries for it.

torch sends them to MKL, which uses AVX-512 only on Intel's processors. oneDNN uses it on AMD's
too, and is about twice as fast there.
"""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_LEAST_PRODUCTS = 1 << 26  # oneDNN compiles a kernel for each shape, which less would not repay


@cache
def prefers_onednn() -> bool:
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    usable = wide and torch.backends.mkldnn.is_available()
    return usable and "AMD" in torch.cpu.get_capabilities()["cpu_name"]


def by_onednn(x: Tensor, weight: Tensor) -> bool:
    plain = x.is_cpu and x.dtype == weight.dtype == torch.float32 and not torch.is_grad_enabled()
    return plain and x.numel() * len(weight) >= _LEAST_PRODUCTS and prefers_onednn()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not by_onednn(x, weight):
        return F.linear(x, weight, bias)
    if not weight.T.is_contiguous():  # with gaps between its rows, it takes a very slow kernel
        weight = weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def speed_up_linears(model: nn.Module) -> None:
    def forward_of(module: nn.Linear) -> object:
        return lambda input: linear(input, module.weight, module.bias)

    for module in model.modules() if prefers_onednn() else ():
        if type(module) is nn.Linear:
            vars(module)["forward"] = forward_of(module)
