"""The choice of attention kernels. CUDA's own operators run on the meta device, without values."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from workers.cuda.device import without_cudnn_attention
from workers.model.backward import differentiating, gradients_of

aten = torch.ops.aten
KERNELS = {
    "flash": lambda x: aten._scaled_dot_product_flash_attention(x, x, x)[0],
    "efficient": lambda x: aten._scaled_dot_product_efficient_attention(x, x, x, None, True)[0],
}


class Modes(TorchDispatchMode):
    """Notes the operators that run in torch's strict deterministic mode, and can fail those."""

    def __init__(self, fails=False):
        super().__init__()
        self.fails = fails
        self.strict = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if torch.get_deterministic_debug_mode() == 2 and not operator.is_view:
            self.strict.append(operator.overloadpacket.__name__)
            if self.fails:
                raise torch.OutOfMemoryError
        return operator(*args, **kwargs or {})


def backward_through_two(kernel):
    x = torch.empty(1, 2, 16, 8, device="meta", dtype=torch.bfloat16, requires_grad=True)
    with differentiating():
        assert not torch.backends.cuda.cudnn_sdp_enabled()
        y = KERNELS[kernel](KERNELS[kernel](x.sin()).cumsum(2)).cos()
        return gradients_of([y], [torch.ones_like(y)], [x])


@pytest.mark.parametrize("kernel", KERNELS)
def test_only_the_backward_of_attention_runs_in_deterministic_mode(kernel):
    with Modes() as modes:
        backward_through_two(kernel)
    assert modes.strict == [f"_scaled_dot_product_{kernel}_attention_backward"] * 2
    assert not torch.are_deterministic_algorithms_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_the_mode_is_restored_when_the_backward_fails():
    with pytest.raises(torch.OutOfMemoryError), Modes(fails=True):
        backward_through_two("flash")
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_caller_who_allows_only_cudnn_keeps_it():
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), without_cudnn_attention():
        assert torch.backends.cuda.cudnn_sdp_enabled()
