"""Moving a model's weights between its weights map and its device as its modules run."""

import itertools
import weakref
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from workers.errors import InputError
from workers.offload.checkpoints import SourceLink, WeightSource
from workers.offload.forwards import Forwards, kept_onloaded
from workers.offload.hooks import (
    OffloadHook,
    detached_hooks,
    hook_class,
    hook_of,
    offloaded_weights,
)
from workers.offload.operations import EXPERTS_AHEAD
from workers.offload.placeholder import (
    OffloadedTensor,
    StandIn,
    WatchedParameter,
    attributes_of,
    follow,
    inherit,
    is_valueless,
    parameter_like,
    placeholder_for,
    reshape,
    split_off_views,
    value_of,
    weight_of,
)
from workers.offload.weight import Weight, expose, has_other_views, laid_out, meta_view, was_exposed
from workers.offload.weights_map import Key, Prefetcher, Rows, Tier, WeightsMap, key_of
from workers.runtime.tensors import TensorInfo, as_bytes

_serial = itertools.count()


@dataclass(eq=False, repr=False)
class Dispatch:
    """The hooks of one or more models, over one weights map and one budget.

    Weights load by the unit: a whole block, or one module outside the blocks. `hold` and `release`
    count references, and a weight stays onloaded while any module that has it is held. A prefetch
    that would exceed either budget is not started.
    """

    weights: WeightsMap
    device: torch.device
    transit_budget: int | None = None  # bytes that are onloaded or on their way
    staging_budget: int | None = None  # the part of those that came from disk
    predict: bool = True  # prefetch in the last forward's order; else the caller prefetches
    watchful: bool = False  # users' code runs, which may keep parameters or write through `.data`

    def __post_init__(self) -> None:
        self.prefetcher = Prefetcher(self.weights, self.device)
        self._onloaded: dict[Key, int] = {}  # bytes by key
        self._lent: set[Weight] = set()
        self.peak_bytes = 0
        self.roots: list[nn.Module] = []
        self.forwards = Forwards(self)
        self._known = WeakIdKeyDictionary()  # a plain parameter -> the weight that it is or was

    # Which modules and parameters the dispatch has

    def attach(
        self,
        module: nn.Module,
        name: str,
        blocks: Iterable[nn.Module] = (),
        source: WeightSource | None = None,
        tiers: dict[str, Tier] | None = None,
        parent: OffloadHook | None = None,
        routed: Container[str] = (),
    ) -> None:
        """Hook `module` and all below it, and move their parameters into the weights map.

        Args:
            module: A whole model, or a child that was added to one.
            name: The prefix of its weights' keys.
            blocks: The modules that load whole.
            source: Where meta parameters have their values, under their keys.
            tiers: The tier of each key; by default the host's budget decides.
            parent: The hook of the module that it was added to.
            routed: The keys of experts' matrices.
        """
        blocks = set(blocks)
        inside = {inner for block in blocks for inner in block.modules()}
        if parent is None:
            self.roots.append(module)
        elif parent.in_block:
            blocks = set()
            inside = set(module.modules())
        for path, each in module.named_modules(prefix=name.removeprefix(".")):
            if hook_of(each) or each in detached_hooks:
                continue
            is_root = each is module and parent is None
            hook = hook_class(each, is_root)(
                self, each, path, is_root, each in blocks, each in inside
            )
            _move_buffers(each, self.device)
            self.adopt(hook, source, tiers)
            for leaf, weight in hook.weights.items():
                weight.routed |= f"{path}.{leaf}".removeprefix(".") in routed

    def remove(self, hooks: list[OffloadHook], copy: bool = True) -> None:
        """Make these modules plain again, with copies of their weights or views of the map.

        Without `copy`, a weight that is still in a checkpoint stays a placeholder.
        """
        going = set(hooks)
        for hook in hooks:
            self.adopt(hook)
        for hook in hooks:
            while hook.weights:  # one weight may go under several of this module's names
                name, weight = next(iter(hook.weights.items()))
                parameter = weight.placeholder
                if copy or weight.live is not None or self.weights.link_of(weight.key) is None:
                    value = hook.weights_map[name]
                    parameter = parameter_like(value.clone() if copy else value, weight.parameter)
                for owner, alias in [each for each in weight.owners if each[0] in going]:
                    self._unbind(owner, alias, parameter)
                    owner.parameters[alias] = parameter
            _move_buffers(hook.module, torch.device("cpu"))
            hook.retire()

    def remove_unused(self, hooks: list[OffloadHook]) -> None:
        """Remove those of these hooks whose modules are no longer in any dispatched model."""
        in_use = {each for root in self.roots for each in root.modules()}
        self.remove([hook for hook in hooks if hook.module not in in_use])

    def adopt(
        self,
        hook: OffloadHook,
        source: WeightSource | None = None,
        tiers: dict[str, Tier] | None = None,
        copied: Tensor | None = None,
    ) -> None:
        """Catch up with parameters that were added, replaced, tied or deleted on a module.

        The objects go on standing for their weights, but for `copied`, which stays the caller's.
        """
        current = {name: each for name, each in hook.parameters.items() if each is not None}
        stale = [n for n, w in hook.weights.items() if current.get(n) is not w.parameter]
        fresh = [name for name in current if name in stale or name not in hook.weights]
        # New names are bound before old ones go, so that a renamed weight keeps its value.
        found = {name: self._weight_for(hook, name, current[name], source, tiers) for name in fresh}
        for name, weight in found.items():
            weight.owners.append((hook, name))
            if self.watchful and all(current[name] is not each for each in (copied, weight.live)):
                follow(current[name], weight)
        for name in stale:
            self._unbind(hook, name)
        hook.weights |= found
        hook.offload = bool(hook.weights)
        if hook.holds and found:
            self._recall([hook], self.device)
            self.onload(found.values())
        for weight in found.values():
            weight.install()

    def _weight_for(
        self,
        hook: OffloadHook,
        name: str,
        parameter: nn.Parameter,
        source: WeightSource | None,
        tiers: dict[str, Tier] | None,
    ) -> Weight:
        if (known := self._own_weight(parameter)) is not None:
            return known
        key = self._free_key(f"{hook.name}.{name}".removeprefix("."))
        tier = (tiers or {}).get(key)
        if (link := link_behind(parameter)) is not None:
            self.weights.link(key, *link)
        elif not is_valueless(parameter):
            self.weights.put(key, value_of(parameter, torch.device("cpu")), tier)
        elif source is not None:
            self.weights.link(key, source, TensorInfo.of(parameter))
        else:
            raise ValueError(f"{key} is on the meta device, so it has no value to offload")
        if tier == "cpu":
            self.weights.take_over(key, tier)
        weight = Weight(key, parameter, self)
        weight.placeholder = placeholder_for(weight, parameter)
        if (earlier := weight_of(parameter)) is not None and earlier.expiry is not None:
            # It comes from an earlier dispatch, and an optimizer may still have its placeholder.
            weight.grad = earlier.grad
            cast(StandIn, parameter)._reference.target = weight
        self._known[parameter] = weight
        is_plain = not (parameter.is_meta or isinstance(parameter, StandIn))
        if hook.holds and is_plain:  # the caller may go on using this very object
            parameter.data = parameter.data.to(self.device)
            self._set_live(weight, parameter)
        return weight

    def _own_weight(self, parameter: nn.Parameter) -> Weight | None:
        """Return the weight that this dispatch already has for a parameter, if any."""
        weight = weight_of(parameter)
        if weight is None or weight.dispatch is not self:
            weight = self._known.get(parameter)
            is_current = weight is not None and (weight.owners or weight.expiry is None)
            return weight if is_current and weight.dispatch is self else None
        if weight.expiry is not None:  # it has an owner again
            weight.expiry.detach()
            weight.expiry = None
            weight.placeholder = placeholder_for(weight, weight.placeholder)
            vars(weight.placeholder).update(attributes_of(parameter))
        if isinstance(parameter, OffloadedTensor) and parameter is not weight.placeholder:
            weight.placeholder.requires_grad_(parameter.requires_grad)
        return weight

    def _unbind(self, hook: OffloadHook, name: str, successor: nn.Parameter | None = None) -> None:
        """Take a weight from one of its owners.

        After the last, tensors that stand for the weight keep its value or follow `successor`.
        """
        weight = hook.weights.pop(name)
        weight.owners.remove((hook, name))
        if weight.owners:
            self._offload_if_idle(weight, thorough=True)
            return
        self.prefetcher.drop(weight.key)
        self._onloaded.pop(weight.key, None)
        self._lent.discard(weight)
        weight.lent = False
        if weight.live is not None:
            self._known.pop(weight.live, None)
        if successor is not None and successor is not weight.placeholder:
            former = weight.live
            weight.set_live(successor)
            if self.watchful and former is not None:
                follow(former, weight)
        if weight.live is None:
            self._disown(weight)
        else:
            del self.weights[weight.key]
            weight.dispatch = None

    # Onloading and offloading

    def hooks_under(self, module: nn.Module) -> list[OffloadHook]:
        found = (hook_of(each) for each in module.modules())
        return [hook for hook in found if hook is not None and hook.dispatch is self]

    def unit(self, hook: OffloadHook) -> list[OffloadHook]:
        """Return the hooks whose weights load together with this one's."""
        return self.hooks_under(hook.module) if hook.is_block else [hook]

    @contextmanager
    def holding(self, module: nn.Module) -> Iterator[None]:
        """Keep all of a module's weights onloaded, for reading."""
        hooks = self.hooks_under(module)
        self.hold(hooks, unit=hook_of(module))
        try:
            yield
        finally:
            self.release(hooks)

    def hold(
        self,
        hooks: list[OffloadHook],
        device: torch.device | None = None,
        unit: Hashable = None,
        experts: bool = True,
        watched: bool = False,
    ) -> None:
        """Onload these modules, with or without their `experts`. A forward's are `watched`."""
        for hook in hooks:
            self.adopt(hook)
        self._recall(hooks, device or self.device)
        kind = WatchedParameter if watched and self.watchful else nn.Parameter
        self.onload(offloaded_weights(hooks, experts), unit, device, kind)
        for hook in hooks:
            hook.holds += 1

    def release(self, hooks: list[OffloadHook], thorough: bool = False) -> None:
        """Offload what nothing else holds, writing changes back.

        A change made through `.data` leaves no trace. So values are compared if the release is
        `thorough`, or if a watched weight's `.data` was used.
        """
        kept = kept_onloaded.get()
        for hook in hooks:
            if kept is not None and hook not in kept:
                kept[hook] = None
                continue
            if hook_of(hook.module) is hook:
                self.adopt(hook)
            hook.holds -= 1
            for weight in hook.weights.values():
                self._offload_if_idle(weight, thorough)

    def offloaded_keys(self, module: nn.Module) -> list[str]:
        return [weight.key for weight in offloaded_weights(self.hooks_under(module))]

    def prefetch(self, module: nn.Module) -> bool:
        """Start loading all of a module's weights. Returns False if the budget has no room."""
        return self.prefetch_unit(hook_of(module), self.hooks_under(module))

    def prefetch_unit(self, unit: Hashable, hooks: list[OffloadHook]) -> bool:
        keys = [weight.key for weight in offloaded_weights(hooks, experts=False)]
        if not keys or self.prefetcher.is_in_place(keys, self.device) or unit in self.prefetcher:
            return True
        if not self._has_room(keys):
            return False
        self.prefetcher.start(unit, keys)
        self._note_peak()
        return True

    def onload(
        self,
        weights: Iterable[Weight],
        unit: Hashable = None,
        device: torch.device | None = None,
        kind: type[nn.Parameter] = nn.Parameter,
    ) -> None:
        """Give modules real parameters of the class `kind`, from `unit`'s prefetch if any."""
        absent = [weight for weight in dict.fromkeys(weights) if weight.live is None]
        if not absent:
            return
        keys = [weight.key for weight in absent]
        if self.predict and unit not in self.prefetcher and not self._has_room(keys):
            self.prefetcher.drop()  # mispredicted prefetches hold the room that this unit needs
        tensors = self.prefetcher.take(unit, keys, device or self.device)
        with torch.inference_mode(False):  # inference tensors have no version to watch
            for weight in absent:
                value = tensors[weight.key].data
                self._set_live(weight, parameter_like(value, weight.placeholder, kind))
                weight.loaded_at = weight.parameter.data_ptr()
                weight.install()
        self._note_peak()

    def _recall(self, hooks: list[OffloadHook], device: torch.device) -> None:
        """Give these modules their lent weights back, and offload those with no views left."""
        for weight in list(self._lent):
            assert weight.live is not None
            is_wanted = any(owner in hooks for owner, _ in weight.owners)
            if not is_wanted and has_other_views(weight.live):
                continue
            self._lent.remove(weight)
            weight.lent = False
            if is_wanted and device == self.device:
                expose(weight.live)
                weight.install()
            else:
                weight.loaded_at = 0
                self._offload_if_idle(weight, thorough=True)

    def _has_room(self, keys: list[str]) -> bool:
        sizes = self._onloaded | self.prefetcher.pending
        sizes |= {key: self.weights.info(key).nbytes for key in keys}
        if self.transit_budget is not None and sum(sizes.values()) > self.transit_budget:
            return False
        if self.staging_budget is None:
            return True
        staged = (nbytes for key, nbytes in sizes.items() if self.weights.tier(key) == "disk")
        return sum(staged) <= self.staging_budget

    def _set_live(self, weight: Weight, parameter: nn.Parameter) -> None:
        weight.set_live(parameter)
        weight.stamp = _stamp(parameter)
        self._known[parameter] = weight
        self._onloaded[weight.key] = parameter.nbytes

    def _offload_if_idle(self, weight: Weight, thorough: bool) -> None:
        live = weight.live
        if live is None or weight.is_held or weight.lent:
            return
        compare = thorough or was_exposed(live)
        lends = compare and self._must_lend(weight, live)
        if live.stride() != weight.strides:  # it was given another memory format
            split_off_views(weight)
            reshape(weight.placeholder, live)
        if _stamp(live) != weight.stamp or (compare and not self.is_stored(weight, live)):
            self.write(weight, live)
        inherit(weight.placeholder, live)
        if lends:
            self._lent.add(weight)
            weight.lent = True
            weight.stamp = _stamp(live)
            weight.install()
            return
        del self._onloaded[weight.key]
        weight.live = None
        weight.install()
        if self.watchful:
            follow(live, weight)

    def _must_lend(self, weight: Weight, live: Tensor) -> bool:
        """Whether a view of the loaded copy outlives its context, and so may yet be written to."""
        is_a_copy = live.data_ptr() == weight.loaded_at and not self.is_in_place(weight)
        return self.watchful and is_a_copy and live.device == self.device and has_other_views(live)

    def _note_peak(self, passing_bytes: int = 0) -> None:
        occupied = sum(self._onloaded.values()) + sum(self.prefetcher.pending.values())
        self.peak_bytes = max(self.peak_bytes, occupied + passing_bytes)

    # Reading and writing a weight for one operation. `rows` are of its first dimension.

    def read(
        self, weight: Weight, rows: range | None = None, device: torch.device | None = None
    ) -> Tensor:
        """Load a weight's stored value, in its memory format, without onloading the weight."""
        key = key_of(weight.key, rows)
        with torch.inference_mode(False):  # inference tensors have no version to watch
            value = self.prefetcher.take(key, [key], device or self.device)[key].data
            value = laid_out(value, weight.strides).data
        self._note_peak(value.nbytes)
        return value

    def each_row(self, weight: Weight, rows: Sequence[int]) -> Iterator[Tensor]:
        """Yield one row at a time while the next load. All are of one size, so buffers recur."""
        keys = [Rows(weight.key, range(row, row + 1)) for row in rows]
        try:
            for at, key in enumerate(keys):
                for ahead in keys[at : at + EXPERTS_AHEAD]:
                    if ahead not in self.prefetcher:
                        self.prefetcher.start(ahead, [ahead])
                yield self.read(weight, key.rows)
        finally:
            for key in keys:
                if key in self.prefetcher:
                    self.prefetcher.drop(key)

    def write(
        self, weight: Weight, value: Tensor, rows: range | None = None, tier: Tier | None = None
    ) -> None:
        """Store a weight's value in the map. An onloaded copy is left as it is."""
        self.prefetcher.drop(weight.key)
        if rows is not None:
            self.weights.put_rows(Rows(weight.key, rows), value)
            return
        self.weights.put(weight.key, value_of(value), tier)
        reshape(weight.placeholder, value, keep_format=True)

    def update(self, weight: Weight, value: Tensor, tier: Tier | None = None) -> None:
        """Give a weight a new value, onloaded or not."""
        value = value_of(value)
        self.write(weight, value, tier=tier)
        if weight.live is not None:
            if TensorInfo.of(weight.live) == TensorInfo.of(value):
                weight.live.data.copy_(value.detach())
            else:
                weight.live.data = value.detach().to(weight.live.device, copy=True)
            weight.stamp = _stamp(weight.live)

    def is_stored(self, weight: Weight, value: Tensor, rows: range | None = None) -> bool:
        """Whether the map has these very bytes for the weight."""
        key = key_of(weight.key, rows)
        stored = self.weights.on_host([key])[key]
        if TensorInfo.of(stored) != TensorInfo.of(value):
            return False
        same_memory = stored.data_ptr() == value.data_ptr() and value.is_contiguous()
        return same_memory or torch.equal(as_bytes(stored), as_bytes(value.cpu()))

    def is_in_place(self, weight: Weight) -> bool:
        """Whether loading the weight gives the map's own memory, and no copy."""
        is_hosted = self.prefetcher.is_in_place([weight.key], self.device)
        return is_hosted and weight.placeholder.is_contiguous()

    def copy_of(self, weight: Weight) -> Weight:
        """Make a weight of no module, with the value that this one has now."""
        copy = Weight(self._free_key(weight.key), weight.placeholder, self)
        if (link := self.weights.link_of(weight.key)) is not None:
            self.weights.link(copy.key, *link)
        else:
            self.weights.put(copy.key, self.weights[weight.key])
        self._disown(copy)
        return copy

    def _disown(self, weight: Weight) -> None:
        """Keep a weight's value only for as long as a tensor refers to it."""
        # Its own placeholder refers to it, and so would keep it until the collector runs.
        weight.placeholder = parameter_like(meta_view(weight.placeholder, 0), weight.placeholder)
        weight.expiry = weakref.finalize(weight, self.weights.__delitem__, weight.key)
        weight.expiry.atexit = False

    def _free_key(self, name: str) -> str:
        return f"{name}#{next(_serial)}" if name in self.weights else name


def link_behind(tensor: Tensor) -> SourceLink | None:
    """Return where a weight is in its source, if this stands for one that is still only there."""
    weight = weight_of(tensor)
    if weight is None or weight.live is not None:
        return None
    return weight.home.weights.link_of(weight.key)


def as_device(device: torch.device | str | int) -> torch.device:
    """Return the device with its index, and refuse CUDA where there is none."""
    found = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if found.type == "cuda" and not torch.cuda.is_available():
        raise InputError(f"the execution device is {found}, but CUDA is not available")
    if found.type == "cuda" and found.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if found.type == "cpu" else found


def _move_buffers(module: nn.Module, device: torch.device) -> None:
    for name, buffer in module._buffers.items():
        if buffer is not None and not buffer.is_meta:
            module._buffers[name] = buffer.to(device)


def _stamp(tensor: Tensor) -> tuple[int, int]:
    return 0 if tensor.is_inference() else tensor._version, tensor.data_ptr()
