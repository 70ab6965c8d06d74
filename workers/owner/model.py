"""A model on the owner of some of its blocks, which are just what transformers would load."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from workers.errors import InputError
from workers.model.expert_bank import ExpertBank
from workers.model.experts import ExpertsSpec, find_experts
from workers.model.local import LocalModel, ModelSpec
from workers.owner.stacks import ExpertStacks, StreamedExperts, stack_infos
from workers.runtime.budget import Budget
from workers.runtime.tensor_info import TensorInfo

PREFETCHED = 4  # blocks or experts at most
log = logging.getLogger("shardline.worker")


class OwnedModel(LocalModel):
    """A block loads whole if the budget for weights holds it, and else its experts are streamed."""

    def __init__(
        self,
        spec: ModelSpec,
        device: torch.device,
        budget: Budget,
        scratch: Path,
        *more: Any,
        rank: int,
        owners: int,
        **options: Any,
    ) -> None:
        count = len(spec.traits.blocks)
        self.owned = range(rank, count, owners)
        self.has_head = count % owners == rank
        self.working_on: int | None = None  # the block to name if a call fails
        # The experts that load with their block, by its index, and their stacks in the source.
        self.whole_experts: dict[int, dict[ExpertsSpec, dict[str, TensorInfo]]] = defaultdict(dict)
        self._scratch = scratch
        self._whole_bytes: dict[int, int] = {}  # of each block as it is in the source
        options |= {"experts_of": None, "prefetch_depth": PREFETCHED, "as_served": True}
        super().__init__(spec, device, budget, scratch, *more, **options)
        vars(self.module)["get_parameter"] = self._parameter

    def streamed(self, index: int) -> list[StreamedExperts]:
        return cast(list[StreamedExperts], list(self.banks[index]))

    def after(self, index: int, step: int = 1) -> int | None:
        """This owner's next block, or with a `step` of -1 the one before."""
        other = index + step * self.owned.step
        return other if other in self.owned else None

    def prefetch(self, index: int | None) -> None:
        """Without streamed experts: which of those are wanted is known only as the block runs."""
        if index is not None:
            self.lookahead.expect([self.blocks[index]])

    @contextmanager
    def onloaded(
        self, index: int, upcoming: int | None = None, with_experts: bool = True
    ) -> Iterator[nn.Module]:
        self.working_on = index
        with self.lookahead.holding(self.blocks[index]):
            self.prefetch(upcoming)
            yield self.blocks[index]

    def stream(self, module: nn.Module, stacks: ExpertStacks) -> StreamedExperts:
        """Take its stacks from a module, whose forward then loads an expert at a time."""
        experts = StreamedExperts(module, stacks, self.lookahead, self.spec.dtype)
        for batch in experts.batches:
            self.dispatch.attach(batch, f"{stacks.spec.name}[{batch.experts.start}]", source=batch)
        return experts

    def place_for_stacks(self, index: int) -> tuple[torch.device, Path | None]:
        """Where a block's experts can lie whole: on which device, and if on disk in what folder."""
        stacks = sum(bank.nbytes for bank in self.banks[index])
        if self._whole_bytes[index] <= self._budget.device:
            return self.device, None
        return torch.device("cpu"), None if stacks <= self._budget.host else self._scratch

    def value(self, name: str) -> Tensor:
        stacks = self._stacks_with(name)
        return super().value(name) if stacks is None else stacks.kept()[name]

    def _parameter(self, name: str) -> Tensor:
        """transformers' converters ask for a stack's shape, and a streamed one is no parameter."""
        if self._stacks_with(name) is None:
            return nn.Module.get_parameter(self.module, name)
        return torch.empty(self.layout.shapes[name], device="meta")

    def _stacks_with(self, name: str) -> ExpertStacks | None:
        every = (experts.stacks for index in self.owned for experts in self.streamed(index))
        return next((each for each in every if name in map(each.name, each.infos)), None)

    def _take_experts(
        self, block: nn.Module, name: str, experts_of: Callable[[int], range] | None
    ) -> list[ExpertBank]:
        index = self.names.index(name)
        self._whole_bytes[index] = nbytes_of([block])
        banks: list[ExpertBank] = []
        for spec in find_experts(block, name) if index in self.owned else ():
            module = self.module.get_submodule(spec.name)
            if self._whole_bytes[index] <= self._budget.device_weights:
                self.whole_experts[index][spec] = stack_infos(spec, module)
                continue
            try:
                stacks = ExpertStacks(spec, self.layout, module, self.dispatch.weights)
            except InputError as error:
                log.warning("%s loads whole, past the device's budget: %s", spec.name, error)
                continue
            banks.append(self.stream(module, stacks))
        return banks


def nbytes_of(modules: Iterable[nn.Module]) -> int:
    return sum(each.nbytes for each in {p for module in modules for p in module.parameters()})
