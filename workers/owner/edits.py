"""Calling a user's function on a block: recording what it changes, and undoing that if it fails."""

import copy
import logging
from collections import UserDict, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from workers.errors import InputError
from workers.offload.contexts import without_hooks
from workers.owner.model import OwnedModel, StreamedExperts
from workers.owner.writing import Manifest, as_stored, manifest_of
from workers.runtime.tensors import TensorInfo, as_bytes

log = logging.getLogger("shardline.worker")


class Edits:
    """Applies a user's functions to an owner's blocks, and records what they have changed."""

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
        with _Transaction(block, prefix) as before:
            with ExitStack() as stack:
                lent = (_LentStacks(model, index, experts) for experts in model.streamed(index))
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
        """Return a copy of a block's tensor as it is now, by the checkpoint's name."""
        manifest = self.manifests[index]
        model = self._model
        if key not in manifest.held:
            return model.checkpoint.read(key)
        values = {name: model.value(name) for name in manifest.names[key]}
        stored = as_stored(model.layout, {**values})[key]
        return stored.to("cpu", copy=True, memory_format=torch.contiguous_format)


class _Transaction(AbstractContextManager["_Transaction"]):
    """Copies a plain module's attributes, hooks, children and values; an error restores them."""

    def __init__(self, module: nn.Module, prefix: str) -> None:
        self._module = module
        self._code = _code_of(module)
        self._attributes = [(each, dict(vars(each))) for each in module.modules()]
        self._containers = [
            (value, copy.copy(value))
            for _, attributes in self._attributes
            for value in attributes.values()
            if isinstance(value, dict | set)
        ]
        self._values = {
            tensor: (tensor.data, tensor.detach().to("cpu", copy=True))
            for tensor in (*module.parameters(), *module.buffers())
        }
        state = module.state_dict(prefix=prefix, keep_vars=True)
        self._state = {
            name: self._values[tensor][1] if tensor in self._values else tensor
            for name, tensor in state.items()
        }

    def differences(self, state: dict[str, Tensor]) -> set[str]:
        """Return the names that were added, deleted or given another value."""
        kept = state.keys() & self._state.keys()
        changed = {name for name in kept if not _same(state[name], self._state[name])}
        return changed | (state.keys() ^ self._state.keys())

    def adds_code(self) -> bool:
        """Whether the module now runs other code: hooks, forwards or children of the user's."""
        return _code_of(self._module) != self._code

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            return
        for module, attributes in self._attributes:
            vars(module).clear()
            vars(module).update(attributes)
        for container, contents in self._containers:
            container.clear()
            container.update(contents)
        for tensor, (data, value) in self._values.items():
            tensor.data = data.copy_(value)


class _LentStacks(AbstractContextManager["_LentStacks"]):
    """Lets a user's function find streamed experts' stacks among their module's parameters.

    They load when it first touches one. What it changes is kept only by `commit`.
    """

    def __init__(self, model: OwnedModel, index: int, experts: StreamedExperts) -> None:
        self._model = model
        self._index = index
        self._experts = experts
        self._stacks = experts.stacks
        self._own = vars(experts.module)["_parameters"]
        self._lent = _OnDemand(self._own, experts.spec.leaves, self._load)
        self._changed: dict[str, Tensor] = {}  # by leaf
        self._ends_streaming = False
        self._callers = self._code_around()
        vars(experts.module)["_parameters"] = self._lent

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                self._take_back()
        finally:
            self._experts.is_whole = False
            vars(self._experts.module)["_parameters"] = self._own

    @property
    def touched(self) -> set[str]:
        leaves = self._stacks.infos if self._ends_streaming else self._changed
        return set(map(self._stacks.name, leaves))

    @property
    def state(self) -> dict[str, Tensor]:
        """The stacks that differ from the source's, and are not among the block's parameters."""
        if self._ends_streaming:
            return {}
        changed = {self._stacks.name(leaf): stack for leaf, stack in self._changed.items()}
        return self._stacks.kept() | changed

    def commit(self) -> None:
        for leaf, stack in self._changed.items():
            self._stacks.keep(leaf, stack)
        if self._ends_streaming:
            self._stacks.drop()
            self._experts.is_whole = True
            self._model.banks[self._index].remove(self._experts)
            log.warning(
                "%s has other code or another shape or type, so its block now loads whole, "
                "whatever the device's budget",
                self._stacks.spec.name,
            )

    def _load(self) -> None:
        if self._experts.is_whole:
            return
        device, folder = self._model.place_for_stacks(self._index)
        for leaf in self._stacks.infos:
            stack = self._stacks.read(leaf, folder).to(device)
            self._lent.data[leaf] = nn.Parameter(stack, requires_grad=False)
        self._experts.is_whole = True

    def _take_back(self) -> None:
        is_replaced = self._code_around() != self._callers
        if is_replaced:  # what has taken its place may call it, or read its stacks
            self._load()
        parameters = dict(self._lent.data)
        stacks = {leaf: parameters.get(leaf) for leaf in self._stacks.infos}
        infos = {leaf: TensorInfo.of(each) for leaf, each in stacks.items() if each is not None}
        is_reshaped = self._experts.is_whole and infos != self._stacks.infos
        self._ends_streaming = is_reshaped or is_replaced
        for leaf in () if self._ends_streaming else stacks:
            stack = parameters.pop(leaf)
            if stack is not None and self._stacks.differs(leaf, stack):
                self._changed[leaf] = stack.detach()
        self._own.clear()
        self._own.update(parameters)

    def _code_around(self) -> list[object]:
        """Return what runs at the experts' place in the model, and at their parent's."""
        name = self._stacks.spec.name
        block = self._model.blocks[self._index]
        modules = dict(block.named_modules(prefix=self._model.names[self._index]))
        found = (modules.get(each) for each in (name, name.rpartition(".")[0]))
        return [(each, type(each), vars(each).get("forward")) for each in found if each is not None]


class _OnDemand(UserDict[str, Any]):
    """A module's parameters. The first use of one of `leaves` calls `load`, which fills them."""

    def __init__(self, present: dict[str, Any], leaves: Collection[str], load: Callable[[], None]):
        self.data = dict.fromkeys(leaves) | present
        self._leaves = leaves
        self._load = load

    def __getitem__(self, name: str) -> Any:
        self._touch(name)
        return self.data[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._touch(name)
        self.data[name] = value

    def __delitem__(self, name: str) -> None:
        self._touch(name)
        del self.data[name]

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(dict(self), memo)

    def _touch(self, name: str) -> None:
        if name in self._leaves:
            self._load()


def _for_the_driver(result: Any, block: nn.Module) -> Any:
    """Return a function's result with its tensors copied to the host."""
    if not isinstance(result, nn.Module):
        return tree_map_only(Tensor, lambda each: each.detach().to("cpu", copy=True), result)
    if result not in set(block.modules()):
        raise InputError("a returned module is not used; change the block in place")
    return None  # as `block.half()` and its like return it


def _code_of(module: nn.Module) -> list[object]:
    return [
        (type(each), vars(each).get("forward"), *each._forward_pre_hooks, *each._forward_hooks)
        for each in module.modules()
    ]


def _same(a: Tensor, b: Tensor) -> bool:
    return TensorInfo.of(a) == TensorInfo.of(b) and torch.equal(as_bytes(a.cpu()), as_bytes(b))
