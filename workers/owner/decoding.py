"""An owner's part in generating.

For each step every owner runs the model's own forward once, from the top, so masks and positions
are the model's. Its own blocks really run, on their part of the cache. The others' answer with what
their owners have sent.
"""

from collections.abc import Hashable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import Cache

from workers.model.replay import Activations, BlockCall, Stop, cloned
from workers.owner.model import OwnedModel
from workers.owner.outlines import CacheTensors, Outline
from workers.owner.residency import Residency
from workers.passes.runner import Key, Runner


class TheCache:
    """Stands for the cache in an output, since only its outline may travel."""


@dataclass(frozen=True)
class Decoded:
    output: Any
    cache: Outline | None


@dataclass(frozen=True, kw_only=True)
class CacheChange:
    """A call of one of the cache's methods, such as to reorder it for beams."""

    cache_number: int
    before: Outline
    method: str
    arguments: tuple[Any, Any]
    keys: list[Hashable]  # for the tensors that it has afterwards


class Decoder:
    """One generation. It may have several caches, as guidance by a negative prompt does."""

    def __init__(self, model: OwnedModel, residency: Residency, runner: Runner, tag: str) -> None:
        self.model = model
        self.runner = runner
        self.tag = tag
        self.tensors = CacheTensors(model.owned.start, model.device)
        self._caches: dict[int, object] = {}  # they keep this owner's tensors between steps
        self._resident = ExitStack()
        self._offloaded = self._resident.enter_context(residency.held())

    def close(self) -> None:
        self._caches.clear()
        self._resident.close()

    def step(self, number: int, cache_number: int) -> Decoded | None:
        """On the head's owner, the result of the forward."""
        step = _Step(self, number)
        self._caches.pop(cache_number, None)  # or it would keep alive what the blocks replace
        decoded = step.run()
        self._caches[cache_number] = step.cache
        return decoded

    def change(self, change: CacheChange) -> None:
        cache = self._caches[change.cache_number] = self.tensors.fill(change.before)
        args, kwargs = tree_map_only(Tensor, lambda x: x.to(self.model.device), change.arguments)
        getattr(cache, change.method)(*args, **kwargs)
        self.tensors.name_all(cache, change.keys)

    def upcoming(self, index: int) -> int | None:
        """The next block that has to be loaded, in this step or the next."""
        later = [each for each in self._offloaded if each > index] or self._offloaded
        return next((each for each in later if each != index), None)


class _Step:
    """One forward. Until a block is called, the cache is as the step found it."""

    def __init__(self, decoder: Decoder, number: int) -> None:
        self._decoder = decoder
        self._model = decoder.model
        self._tensors = decoder.tensors
        self._number = number
        self._owners = self._model.owned.step
        self._again = self._model.replay.reviver()
        self._onloaded = ExitStack()
        self._travelling: list[Tensor] = []  # what the cache has that no block made
        self._receive(self._model.owned.start)
        self._inputs = tree_map_only(Outline, self._tensors.fill, self._activations.inputs)
        self.cache = _cache_among(self._inputs.values())

    def run(self) -> Decoded | None:
        model = self._model
        start = replace(self._activations, inputs=self._inputs)
        others: dict[nn.Module, Any] = {}
        with ExitStack() as hooks, self._onloaded:
            for index, block in enumerate(model.blocks):
                if index not in model.owned:
                    others[block] = partial(self._answer, index)
                    continue
                before = partial(self._before, index)
                hooks.enter_context(
                    block.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
                )
                hooks.enter_context(block.register_forward_hook(partial(self._after, index)))
            try:
                output = model.replay.resume(start, others)
            except Stop:
                return None
        self._see(tree_leaves(output))
        output = tree_map_only(Tensor, Tensor.cpu, _without_cache(output))
        return Decoded(output, self._outline())

    def _before(self, index: int, _: nn.Module, args: Any, kwargs: Any) -> None:
        self._onloaded.enter_context(self._model.onloaded(index, self._decoder.upcoming(index)))
        self._call = BlockCall(args, kwargs)
        self._see((*args, *kwargs.values()))
        if self.cache is not None and (index == 0 or self._owners > 1):
            self._travelling = self._tensors.travelling(self.cache)

    def _after(self, index: int, _: nn.Module, args: Any, output: Any) -> None:
        model = self._model
        self._onloaded.close()
        is_last = model.after(index) is None
        if self.cache is not None and (is_last or self._owners > 1):
            self._tensors.hold_new(self.cache, self._travelling)
        if self._owners > 1:
            self._send(index + 1, output)
        if is_last and not model.has_head:
            raise Stop
        if is_last:
            model.working_on = len(model.blocks)

    def _answer(self, index: int, /, *args: Any, **kwargs: Any) -> Any:
        """In place of another owner's block."""
        if index >= len(self._activations.outputs):
            self._receive(index + (self._model.owned.start - index) % self._owners)
        activations = self._activations
        self._see((*args, *kwargs.values()))
        if index == len(activations.outputs) - 1:
            BlockCall(args, kwargs).restore(activations.shared)
            if self._arrived is not None:
                self.cache = self._tensors.fill(self._arrived, self.cache)
        output = self._again(activations.outputs[index])
        return tree_map_only(TheCache, lambda _: self.cache, output)

    def _send(self, block: int, output: Any) -> None:
        kept = cloned(_without_cache(output))  # the forward goes on, and may change it in place
        after = self._model.replay.advance(self._activations, self._call, kept)
        if block >= self._owners:  # every owner's forward has begun
            after = replace(after, inputs={}, entry={})
        key = Key(self._decoder.tag, block, self._number)
        self._decoder.runner.send(key, (after, self._outline()))

    def _receive(self, block: int) -> None:
        self._activations: Activations
        self._arrived: Outline | None
        key = Key(self._decoder.tag, block, self._number)
        self._activations, self._arrived = self._decoder.runner.get(key)
        self._decoder.runner.store.discard(key)

    def _see(self, values: Iterable[Any]) -> None:
        """A model may make its cache itself, or wrap the one that it was given."""
        found = _cache_among(values)
        self.cache = self.cache if found is None else found

    def _outline(self) -> Outline | None:
        return None if self.cache is None else self._tensors.outline(self.cache)


def _cache_among(values: Iterable[Any]) -> Any:
    return next((each for each in values if isinstance(each, Cache)), None)


def _without_cache(output: Any) -> Any:
    return tree_map_only(Cache, lambda _: TheCache(), output)
