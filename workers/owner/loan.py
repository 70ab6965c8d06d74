"""Lending a user's function the whole stacks of streamed experts, if it asks for them."""

import copy
import logging
from collections import UserDict
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from workers.owner.model import OwnedModel
from workers.owner.stacks import StreamedExperts
from workers.runtime.tensor_info import TensorInfo

log = logging.getLogger("shardline.worker")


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


class ExpertLoan(AbstractContextManager["ExpertLoan"]):
    """Inside, the module seems to have its stacks. Afterwards, nothing is kept until `commit`."""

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
        """What runs at the experts' place in the model, and at their parent's."""
        name = self._stacks.spec.name
        block = self._model.blocks[self._index]
        modules = dict(block.named_modules(prefix=self._model.names[self._index]))
        found = (modules.get(each) for each in (name, name.rpartition(".")[0]))
        return [(each, type(each), vars(each).get("forward")) for each in found if each is not None]
