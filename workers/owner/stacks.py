"""An owner's experts that do not fit the device: their stacked matrices, and their forward."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator, MutableMapping
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from workers.model.expert_bank import ExpertBank
from workers.model.expert_batch import ExpertBatch
from workers.model.expert_layout import ExpertLayout
from workers.model.experts import ExpertsSpec, forward_by_expert
from workers.model.layout import Layout
from workers.model.lookahead import Lookahead
from workers.model.replay import first_tensor
from workers.runtime.slabs import DiskArena, as_bytes
from workers.runtime.tensor_info import TensorInfo
from workers.storage.encoded import Encoded, Fill


def stack_infos(spec: ExpertsSpec, module: nn.Module) -> dict[str, TensorInfo]:
    """The shape and type of those that the module has."""
    own = dict(module.named_parameters(recurse=False))
    return {leaf: TensorInfo.of(own[leaf]) for leaf in spec.leaves if leaf in own}


class ExpertStacks(ExpertLayout):
    """A changed stack is kept whole in `weights`, and experts are then read from there."""

    def __init__(
        self,
        spec: ExpertsSpec,
        layout: Layout,
        module: nn.Module,
        weights: MutableMapping[str, Tensor],
    ) -> None:
        super().__init__(spec, layout)
        self.infos = stack_infos(spec, module)
        self._weights = weights

    def name(self, leaf: str) -> str:
        return f"{self.spec.name}.{leaf}"

    def kept(self) -> dict[str, Tensor]:
        """The changed stacks, by their names in the model. Do not change them."""
        changed = (leaf for leaf in self.spec.leaves if self._key(leaf) in self._weights)
        return {self.name(leaf): self._weights[self._key(leaf)] for leaf in changed}

    def keep(self, leaf: str, stack: Tensor) -> None:
        self._weights[self._key(leaf)] = stack

    def drop(self) -> None:
        for leaf in self.spec.leaves:
            self._weights.pop(self._key(leaf), None)

    def fills(self, leaf: str, experts: range, out: Tensor) -> list[Fill]:
        if (stack := self.kept().get(self.name(leaf))) is None:
            return super().fills(leaf, experts, out)
        pick = partial(torch.select, self.as_matrices(stack), 0)
        return [
            (view, Encoded((), partial(pick, expert)))
            for view, expert in zip(out, experts, strict=True)
        ]

    def as_matrices(self, stack: Tensor) -> Tensor:
        """A view of one of the module's stacks as `[experts, out, in]`."""
        return stack.mT if self.spec.transposed else stack

    def read(self, leaf: str, folder: Path | None) -> Tensor:
        """A copy of a whole stack on the host: in memory, or mapped from a file in `folder`."""
        info = self.infos[leaf]
        if folder is None:
            stack = torch.empty(info.shape, dtype=info.dtype)
        elif shutil.disk_usage(folder).free < info.nbytes:  # a mapping would end the process
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))
        else:
            stack = DiskArena(folder).place(info).view
        self.read_into(leaf, range(len(stack)), self.as_matrices(stack))
        return stack

    def differs(self, leaf: str, stack: Tensor) -> bool:
        """It reads an expert at a time, and no further than the first difference."""
        before = torch.empty(1, *stack.shape[1:], dtype=stack.dtype)
        for expert in range(len(stack)):
            self.read_into(leaf, range(expert, expert + 1), self.as_matrices(before))
            if not torch.equal(as_bytes(before), as_bytes(stack[expert].cpu())):
                return True
        return False

    def _key(self, leaf: str) -> str:
        return f"{self.name(leaf)} as changed"


class StreamedExperts(ExpertBank):
    """Becomes an experts module's forward for good, so that it works in a block made plain too.

    Each expert loads by itself and only if it is routed to, as a step of generating needs few.
    """

    def __init__(
        self, module: nn.Module, stacks: ExpertStacks, lookahead: Lookahead, dtype: torch.dtype
    ) -> None:
        super().__init__(module, stacks, lookahead, range(stacks.spec.count), 1, dtype)
        self.stacks = stacks
        self.is_whole = False  # whether the module has its stacks as parameters for now
        for leaf in self.spec.leaves:
            del module._parameters[leaf]
        vars(module)["forward"] = partial(self._forward_of, module)

    def __deepcopy__(self, _: object) -> Self:
        """A copy of the module has stacks of its own, and needs only the spec from here."""
        return self

    def onloaded_for(self, routed: Iterable[int]) -> Iterator[ExpertBatch]:
        batches = [self.batches[expert] for expert in routed]
        self._lookahead.expect(batches, first=True)
        for batch in batches:
            with self._lookahead.holding(batch):
                yield batch

    def _forward_of(self, module: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        if not self.is_whole and module is self.module:
            return self.forward(*args, **kwargs)
        is_on_device = module.down_proj.device == first_tensor((args, kwargs)).device
        if is_on_device and not hasattr(module, "activation_roundings"):
            return type(module).forward(module, *args, **kwargs)
        return forward_by_expert(self.spec, module, *args, **kwargs)
