"""A run of experts that loads as one unit."""

import torch
from torch import Tensor, nn

from workers.model.expert_layout import ExpertLayout


class ExpertBatch(nn.Module):
    """A run of experts, each matrix as [out, in]. It is its own source in the weights map."""

    def __init__(self, layout: ExpertLayout, experts: range, dtype: torch.dtype) -> None:
        super().__init__()
        self.experts, self._layout = experts, layout
        shapes = [(len(experts), *layout.spec.shape(leaf)) for leaf in layout.spec.leaves]
        self.up, self.down = (
            nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), False) for shape in shapes
        )
        self.nbytes = self.up.nbytes + self.down.nbytes

    def exact(self, leaf: str) -> Tensor:
        """The onloaded matrices, read again if the compute type has rounded the source's."""
        stack = self.down if leaf == "down_proj" else self.up
        if stack.dtype in (torch.float32, self._layout.dtype):
            return stack
        source = torch.empty(stack.shape, dtype=self._layout.dtype)
        self._layout.read_into(leaf, self.experts, source)
        return source.to(stack.device)

    def fill(self, tensors: dict[str, Tensor]) -> None:
        for key, out in tensors.items():
            leaf = "down_proj" if key.endswith(".down") else self._layout.spec.up
            self._layout.read_into(leaf, self.experts, out)
