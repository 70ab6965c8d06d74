"""The hooks on each dispatched module, which tell the `Dispatch` when its weights are needed."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from accelerate.hooks import AlignDevicesHook, ModelHook
from accelerate.utils import find_device, send_to_device
from torch import Tensor, nn

from workers.offload import packed
from workers.offload.placeholder import StandIn, is_valueless, value_of
from workers.offload.weight import Weight

if TYPE_CHECKING:
    from workers.offload.dispatch import Dispatch


@dataclass(eq=False, repr=False)
class OffloadHook(ModelHook):
    """A module's hook, in accelerate's protocol so that accelerate and transformers know it.

    Making one puts it on the module. The loading itself is the dispatch's: accelerate's own empties
    the CUDA cache for every tensor, finds ties by address, and never writes a change back.
    """

    dispatch: "Dispatch"
    module: nn.Module
    name: str
    is_root: bool
    is_block: bool
    in_block: bool
    offload = False
    place_submodules = False

    def __post_init__(self) -> None:
        super().__init__()
        self.execution_device = self.dispatch.device
        self.original_devices: dict[str, torch.device] = {}
        self.weights: dict[str, Weight] = {}
        self.holds = 0  # the module's weights stay onloaded while this is above zero
        self._was_added_again = False
        self._own_forward: Callable[..., Any] | None = None
        self._wrapper: Callable[..., Any] | None = None
        self._overridden: dict[str, tuple[Any, Any]] = {}  # ours, and what the instance had before
        self._handles: list[torch.utils.hooks.RemovableHandle] = []
        self.attach()
        self.watch_lookups()
        _report_execution_device(self.module)
        packed.keep_packed(self.module, hook_of)

    @property
    def parameters(self) -> dict[str, nn.Parameter | None]:
        return vars(self.module)["_parameters"]

    @property
    def weights_map(self) -> "ModuleWeights":
        return ModuleWeights(self)

    @weights_map.setter
    def weights_map(self, values: Mapping[str, Tensor] | None) -> None:
        """PEFT stores a merged weight by assigning a whole new map."""
        for name, value in (values or {}).items():
            if name in self.weights:
                self.dispatch.update(self.weights[name], value)

    def attach(self) -> None:
        detached_hooks.pop(self.module, None)
        # vars(), because a module wrapped by torch.compile passes attributes on to the inner one.
        state = vars(self.module)
        state["_hf_hook"] = self
        state["_old_forward"] = self.module.forward
        self._wrapper = None
        self._handles = [
            self.module._register_state_dict_hook(_give_values),
            self.module.register_load_state_dict_pre_hook(_take_values),
        ]
        if self.is_root:
            state["_apply"] = self._convert
        self.wrap()

    def detach(self) -> None:
        detached_hooks[self.module] = self
        self.unwrap()
        for handle in self._handles:
            handle.remove()
        for attribute in ("_hf_hook", "_old_forward", "_apply"):
            vars(self.module).pop(attribute, None)

    def retire(self) -> None:
        """Detach for good."""
        self.detach()
        del detached_hooks[self.module]
        state = vars(self.module)
        state["_parameters"] = dict(self.parameters.items())
        for name, (ours, earlier) in self._overridden.items():
            if state.get(name) is ours:  # else someone has wrapped or replaced it since
                del state[name]
                if earlier is not None:
                    state[name] = earlier
        self._overridden = {}

    def add_entry_point(self, method: str) -> None:
        """Have another method of the module load weights as its forward does."""
        self.override(method, self._loading(getattr(self.module, method)))

    def override(self, name: str, method: Callable[..., Any]) -> None:
        """Replace a method of the module for as long as it is dispatched."""
        self._overridden[name] = method, vars(self.module).get(name)
        vars(self.module)[name] = method

    def _loading(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a method. Libraries may keep the wrapper, so it looks up the hook at each call."""
        return functools.update_wrapper(functools.partial(_run, self.module, method), method)

    def wrap(self) -> None:
        """Wrap the module's forward, which may be a new one since it was unwrapped."""
        state = vars(self.module)
        if self._wrapper is None or state.get("forward") is not self._own_forward:
            self._own_forward = state.get("forward")
            self._wrapper = self._loading(self.module.forward)
        state["forward"] = self._wrapper

    def unwrap(self) -> bool:
        """Put the module's own forward back, and say whether this hook's was there."""
        self._reclaim_forward()
        state = vars(self.module)
        if state.get("forward") is not self._wrapper:
            return False
        del state["forward"]
        if self._own_forward is not None:
            state["forward"] = self._own_forward
        return True

    def watch_lookups(self) -> None:
        """Notice lookups of parameters. A block loads whole, so there only packed layers do."""
        if packed.is_packed(self.module):
            vars(self.module)["_parameters"] = UnpackingParameters(self)
        elif not self.in_block:
            vars(self.module)["_parameters"] = _LoadingParameters(self)

    def valueless(self) -> list[tuple[str, nn.Module, str]]:
        """List the name, owner and leaf of each meta parameter in children that have no hook.

        Code makes them if it puts a new module on the `device` of an offloaded weight.
        """
        return [
            (f"{path}.{leaf}", module, leaf)
            for name, child in self.module.named_children()
            if hook_of(child) is None
            for path, module in child.named_modules(prefix=name)
            for leaf, parameter in module._parameters.items()
            if parameter is not None and is_valueless(parameter)
        ]

    def _convert(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        """Replace `Module._apply`: weights change their type or memory format, and never move."""

        def converted(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, StandIn):
                return fn(tensor)
            dtype = fn(tensor.new_empty(0)).dtype
            return tensor.to(dtype, memory_format=_format_asked_by(fn, tensor))

        return type(self.module)._apply(self.module, converted, recurse)

    def init_hook(self, module: nn.Module) -> nn.Module:
        """Move to `module`. transformers hands a hook to a replacement, or adds it again."""
        if hook_of(self.module) is not self:
            return module
        if module is not self.module:
            self.retire()
            self.module = module
            self.attach()
            self.watch_lookups()
        self.dispatch.adopt(self)
        self._was_added_again = True
        return module

    def _reclaim_forward(self) -> None:
        """Undo the wrapper that accelerate adds after `init_hook`, as it outlives the hook."""
        if self._was_added_again:
            self._was_added_again = False
            vars(self.module)["forward"] = self._wrapper

    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """Onload for other libraries, which call this by hand and may omit `post_forward`."""
        if hook_of(self.module) is self:
            self._reclaim_forward()
            self.dispatch.forwards.hold_by_hand(self)
        return _on_device(self.dispatch.device, args, kwargs)

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        self.dispatch.forwards.release_by_hand(self)
        return output

    def detach_hook(self, module: nn.Module) -> nn.Module:
        self.dispatch.remove([self])
        vars(module)["_hf_hook"] = self  # accelerate's remove_hook_from_module deletes it next
        return module

    def __reduce__(self) -> NoReturn:
        raise TypeError("a dispatched module cannot be copied or pickled: call remove_dispatch")


class _AligningHook(OffloadHook, AlignDevicesHook):
    """The class by which accelerate and PEFT know that a module's weights are offloaded."""


def hook_class(module: nn.Module, is_root: bool) -> type[OffloadHook]:
    # diffusers removes an `AlignDevicesHook` from a whole model, to put accelerate's back later.
    is_model = is_root and isinstance(getattr(type(module), "device", None), property)
    return OffloadHook if is_model else _AligningHook


# The hook that each module will get back when `disable_hf_hook` ends.
detached_hooks: dict[nn.Module, OffloadHook] = {}


def hook_of(module: nn.Module) -> OffloadHook | None:
    hook = vars(module).get("_hf_hook")
    return hook if isinstance(hook, OffloadHook) else None


def offloaded_weights(hooks: list[OffloadHook], experts: bool = True) -> list[Weight]:
    found = (weight for hook in hooks for weight in hook.weights.values() if weight.live is None)
    return [weight for weight in dict.fromkeys(found) if experts or not weight.routed]


def hooks_by_dispatch(modules: Iterable[nn.Module]) -> dict["Dispatch", list[OffloadHook]]:
    found: dict[Dispatch, list[OffloadHook]] = {}
    for hook in filter(None, map(hook_of, modules)):
        found.setdefault(hook.dispatch, []).append(hook)
    return found


@dataclass(eq=False)
class ModuleWeights(MutableMapping[str, Tensor]):
    """One module's part of the weights map, under the module's own names."""

    hook: OffloadHook

    def __getitem__(self, name: str) -> Tensor:
        weight = self.hook.weights[name]
        if weight.live is not None:
            return weight.live.detach().cpu()
        return self.hook.dispatch.weights[weight.key]

    def __setitem__(self, name: str, value: Tensor) -> None:
        if name in self.hook.weights:
            self.hook.dispatch.update(self.hook.weights[name], value)
        else:
            self.hook.module.register_parameter(name, nn.Parameter(value, requires_grad=False))
            self.hook.dispatch.adopt(self.hook)

    def __delitem__(self, name: str) -> None:
        del self.hook.parameters[name]
        self.hook.dispatch.adopt(self.hook)

    def __contains__(self, name: object) -> bool:
        return name in self.hook.weights

    def __iter__(self) -> Iterator[str]:
        return iter(self.hook.weights)

    def __len__(self) -> int:
        return len(self.hook.weights)


class _LoadingParameters(dict[str, nn.Parameter | None]):
    """A module's `_parameters`, which load when a running parent reads them without calling it."""

    def __init__(self, hook: OffloadHook) -> None:
        super().__init__(hook.parameters.items())
        self._borrow = functools.partial(hook.dispatch.forwards.borrow, hook)

    def __getitem__(self, name: str) -> nn.Parameter | None:
        self._borrow()
        return super().__getitem__(name)


class _Dense(nn.Parameter):
    """An unpacked weight, whose version also counts the writes through `.data`."""

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:  # compressed-tensors' own forward swaps it
        torch._C.TensorBase.data.__set__(self, value)  # type: ignore[attr-defined]


class UnpackingParameters(_LoadingParameters):
    """A packed layer's `_parameters`, which in a forward also have a dense `weight`.

    That weight lasts only while the code that asked for it keeps it.
    """

    def __init__(self, hook: OffloadHook) -> None:
        super().__init__(hook)
        self._module = hook.module
        self._dense: Callable[[], nn.Parameter | None] = lambda: None
        self._versions: list[Tensor] = []  # each shares a dense weight's count of writes

    def was_written(self) -> bool:
        """Whether a dense weight was changed since this was last asked."""
        versions, self._versions = self._versions, []
        return any(each._version for each in versions)

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or self._is_dense(name)

    @torch.compiler.disable
    def __getitem__(self, name: str) -> nn.Parameter | None:
        if not self._is_dense(name):
            return super().__getitem__(name)
        if (dense := self._dense()) is None:
            stored: dict[str, Any] = {**self._module._buffers, **dict(self.items())}
            values = {key: each if each is None else value_of(each) for key, each in stored.items()}
            with torch.inference_mode(False):  # inference tensors have no version
                if (weight := packed.unpacked(self._module, values)) is None:
                    raise AttributeError(f"{type(self._module).__name__} has no weight")
                dense = _Dense(weight.data, requires_grad=False)
                self._versions.append(dense.detach())
                self._versions[-1].data = weight.new_empty(0)
            self._dense = weakref.ref(dense)
        return dense

    @torch.compiler.disable
    def _is_dense(self, name: object) -> bool:
        return name == "weight" and packed.is_packed(self._module) and self._borrow()


# torch.compile skips this wrapper and all of the loading, and still compiles the forward inside.
@functools.partial(torch.compiler.disable, recursive=False)
def _run(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    hook, origin, args, kwargs = _enter(module, args, kwargs)
    try:
        output = forward(*args, **kwargs)
    finally:  # accelerate's wrapper would leave the weights onloaded after an exception
        _leave(hook)
    return output if origin is None else _send(output, origin)


@torch.compiler.disable
def _enter(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any, Any, Any]:
    """Onload a module. Returns its hook, the device that its output goes to, and its inputs."""
    if (hook := hook_of(module)) is None:
        return None, None, args, kwargs
    device = hook.dispatch.device
    origin = find_device([args, kwargs]) if hook.is_root and device.type != "cpu" else None
    args, kwargs = _on_device(device, args, kwargs)
    hook.dispatch.forwards.enter(hook)
    return hook, (None if origin == device else origin), args, kwargs


@torch.compiler.disable
def _leave(hook: OffloadHook | None) -> None:
    if hook is not None:
        hook.dispatch.forwards.leave(hook)


_send = torch.compiler.disable(send_to_device)


def _on_device(device: torch.device, args: Any, kwargs: Any) -> tuple[Any, Any]:
    if device.type == "cpu":
        return args, kwargs
    # Mappings are passed as they are, since blocks may share state through them.
    shared = [key for key, value in kwargs.items() if isinstance(value, MutableMapping)]
    return send_to_device(args, device), send_to_device(kwargs, device, skip_keys=shared)


def _give_values(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Make `state_dict` hold views of the map. What is still in a checkpoint is read when used."""
    hook = hook_of(module)
    assert hook is not None
    dispatch = hook.dispatch
    dispatch.adopt(hook)
    for name, weight in hook.weights.items():
        if not isinstance(state.get(prefix + name), StandIn):
            continue
        is_in_checkpoint = weight.live is None and dispatch.weights.link_of(weight.key) is not None
        if not (dispatch.watchful and is_in_checkpoint):
            dispatch.prefetcher.drop(weight.key)  # the caller may write to the view
            state[prefix + name] = hook.weights_map[name].detach()


def _take_values(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Make `load_state_dict` reach the map; a copy into a meta tensor would be lost."""
    hook = hook_of(module)
    assert hook is not None
    for name, weight in hook.weights.items():
        value = state.get(prefix + name)
        if weight.live is None and value is not None and value.shape == weight.placeholder.shape:
            hook.dispatch.update(weight, value.to(weight.placeholder.dtype))
            state[prefix + name] = weight.placeholder
    for name, owner, leaf in hook.valueless():
        if (value := state.get(prefix + name)) is not None:
            old = getattr(owner, leaf)
            real = torch.empty_like(old, device=hook.execution_device)
            if value.shape == old.shape:
                owner.register_parameter(leaf, nn.Parameter(real, old.requires_grad))


def _format_asked_by(convert: Callable[[Tensor], Tensor], weight: Tensor) -> torch.memory_format:
    """Find the memory format that `Module.to` was given, by trying it on both kinds of input."""
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(weight.ndim)
    if last is None:
        return torch.preserve_format
    probe = weight.new_empty((2,) * weight.ndim)
    if not convert(probe).is_contiguous():
        return last
    undoes = convert(probe.contiguous(memory_format=last)).is_contiguous()
    return torch.contiguous_format if undoes else torch.preserve_format


class _ExecutionDevice(property):
    """Marks a property that has been wrapped."""


def _report_execution_device(module: nn.Module) -> None:
    """Have a dispatched model's `device` name the device that it runs on.

    transformers and diffusers answer with their first parameter's, which is meta while that is
    offloaded. An instance cannot override a property, and libraries look models up by their very
    class. So the class's property is wrapped, and answers as before for other modules.
    """
    kind: Any = type(module)
    own = getattr(kind, "device", None)
    if not isinstance(own, property) or isinstance(own, _ExecutionDevice):
        return

    def device(self: nn.Module) -> Any:
        found = own.__get__(self)
        hook = hook_of(self)
        return hook.execution_device if hook and found == torch.device("meta") else found

    kind.device = _ExecutionDevice(device, own.fset, own.fdel, own.__doc__)
