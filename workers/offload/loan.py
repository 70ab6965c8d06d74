"""A weight's values for the length of one operation: only the rows that it can reach."""

from collections.abc import Sequence

import torch
from torch import Tensor

from workers.offload.geometry import laid_out, meta_view, rows_under, start_of, viewed
from workers.offload.gradients import tracked
from workers.offload.weight import Weight, expose
from workers.runtime.tensor_info import TensorInfo


class Loan:
    def __init__(
        self, weight: Weight, views: Sequence[Tensor], device: torch.device | None = None
    ) -> None:
        """`views` are meta tensors that lie in the weight as the operation's arguments do."""
        self.weight = weight
        self.is_live = weight.live is not None
        self.values: Tensor
        self._rows = None
        if weight.live is not None:
            expose(weight.live)
            self.values = weight.live
            return
        self._rows = rows_under(views, weight.placeholder)
        self.values = weight.stored.read(weight, self._rows, device)
        self._version = self.values._version

    def values_of(self, view: Tensor | None, with_grad: bool = False) -> Tensor:
        """The values under a meta view, or all of them. `with_grad` lets autograd track them."""
        if view is None and self.is_live:
            return self.values
        if self.is_live and self.values.stride() != (strides := self.weight.strides):
            self.values.data = laid_out(self.values.data, strides)  # it was assigned to
        values = self.values.data if self.is_live else self.values
        if with_grad:
            values = tracked(values, self.weight, self._rows)
        return values if view is None else viewed(view, values, self._skipped_bytes)

    def view_of(self, values: Tensor) -> Tensor:
        """The reverse of `values_of`."""
        return meta_view(values, start_of(values) - start_of(self.values) + self._skipped_bytes)

    def give_back(self, compare: bool) -> None:
        """Store the values if their version has moved, or with `compare` if they differ."""
        if self.is_live:
            return
        stored = self.weight.stored
        changed = self.values._version != self._version
        if changed or (compare and not stored.is_stored(self.weight, self.values, self._rows)):
            stored.write(self.weight, self.values, self._rows)

    @property
    def _skipped_bytes(self) -> int:
        return 0 if self._rows is None else self._rows.start * TensorInfo.of(self.values).row_bytes
