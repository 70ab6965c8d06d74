"""Calling a user's function on a block, and keeping a record of what it has changed."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from workers.errors import InputError
from workers.offload.contexts import without_hooks
from workers.owner.changes import Manifest, as_stored, manifest_of
from workers.owner.loan import ExpertLoan
from workers.owner.model import OwnedModel
from workers.owner.transaction import Transaction


class Edits:
    def __init__(self, model: OwnedModel) -> None:
        self._model = model
        self.touched: dict[int, set[str]] = defaultdict(set)
        self.manifests: dict[int, Manifest] = defaultdict(Manifest)
        self.with_users_code: set[int] = set()  # blocks with hooks, forwards or modules of theirs

    @contextmanager
    def opened(self, index: int) -> Iterator[None]:
        """Have a block plain and on the device, while the owner's next is prefetched."""
        model = self._model
        model.working_on = index
        hooks = model.dispatch.hooks_under(model.blocks[index])
        model.lookahead.forget(model.blocks[index])
        with without_hooks(model.dispatch, hooks, model.device):
            model.prefetch(model.after(index))
            yield

    def apply(self, index: int, fn: Callable[..., Any], *more: Any) -> Any:
        """Call `fn` on an `opened` block. If anything fails, the block is as before."""
        model = self._model
        block = model.blocks[index]
        prefix = f"{model.names[index]}."
        with Transaction(block, prefix) as before:
            with ExitStack() as stack:
                lent = (ExpertLoan(model, index, experts) for experts in model.streamed(index))
                loans = list(map(stack.enter_context, lent))
                result = _for_the_driver(fn(block, index, *more), block)
            state = block.state_dict(prefix=prefix)
            touched = self.touched[index] | before.differences(state)
            for loan in loans:
                state |= loan.state
                touched |= loan.touched
            manifest = manifest_of(model.layout, state, touched)
            for loan in loans:
                loan.commit()
            self.manifests[index] = manifest
            self.touched[index] = touched
            if before.adds_code():
                self.with_users_code.add(index)
        return result

    def read(self, index: int, key: str) -> Tensor:
        """A copy of a block's tensor as it is now, by the checkpoint's name."""
        manifest = self.manifests[index]
        model = self._model
        if key not in manifest.held:
            return model.checkpoint.read(key)
        values = {name: model.value(name) for name in manifest.names[key]}
        stored = as_stored(model.layout, {**values})[key]
        return stored.to("cpu", copy=True, memory_format=torch.contiguous_format)


def _for_the_driver(result: Any, block: nn.Module) -> Any:
    if not isinstance(result, nn.Module):
        return tree_map_only(Tensor, lambda each: each.detach().to("cpu", copy=True), result)
    if result not in set(block.modules()):
        raise InputError("a returned module is not used; change the block in place")
    return None  # as `block.half()` and its like return it
