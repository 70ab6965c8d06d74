"""Consecutive experts that load as one unit."""

import torch
from torch import Tensor, nn

from workers.model.expert_layout import ExpertLayout
from workers.offload.hooks import hook_of
from workers.offload.sources import read_onto
from workers.runtime.tensor_info import TensorInfo
from workers.storage.encoded import Fill


class ExpertBatch(nn.Module):
    """`up` and `down` are `[experts, out, in]`. The batch is also their `WeightSource`."""

    def __init__(self, layout: ExpertLayout, experts: range, dtype: torch.dtype) -> None:
        super().__init__()
        self.experts = experts
        self._layout = layout
        shapes = [(len(experts), *layout.spec.shape(leaf)) for leaf in layout.spec.leaves]
        self.up, self.down = (
            nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), False) for shape in shapes
        )
        self.nbytes = self.up.nbytes + self.down.nbytes

    def exact(self, leaf: str) -> Tensor:
        """The onloaded matrices, read again if the compute type has rounded the source's."""
        name = "down" if leaf == "down_proj" else "up"
        stack = self.get_parameter(name)
        if stack.dtype in (torch.float32, self._layout.dtype):
            return stack
        hook = hook_of(self)
        assert hook is not None, "a batch is onloaded by its dispatch"
        info = TensorInfo(tuple(stack.shape), self._layout.dtype)
        return read_onto(hook.dispatch.weights.copier, self, name, info)

    def fills(self, key: str, out: Tensor) -> list[Fill]:
        leaf = "down_proj" if key.rpartition(".")[2] == "down" else self._layout.spec.up
        return self._layout.fills(leaf, self.experts, out)
