"""The hooks on each dispatched module, which tell the `Dispatch` when its weights are needed."""

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from accelerate.hooks import AlignDevicesHook, ModelHook
from accelerate.utils import find_device, send_to_device
from torch import Tensor, nn

from workers.offload import packed
from workers.offload.placeholder import StandIn, value_of
from workers.offload.weight import Weight

if TYPE_CHECKING:
    from workers.offload.dispatch import Dispatch


class Loading(dict[str, nn.Parameter | None]):
    """Parameters that load when a running parent reads them without calling their module."""

    def __init__(self, parameters: dict[str, nn.Parameter | None], borrow: Callable[[], bool]):
        """`borrow` onloads the module if a forward is running, and says whether one is."""
        super().__init__(parameters)
        self._borrow = borrow

    def __getitem__(self, name: str) -> nn.Parameter | None:
        self._borrow()
        return super().__getitem__(name)


class _Dense(nn.Parameter):
    """Its version also counts the writes through `.data`."""

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:  # compressed-tensors' own forward swaps it
        torch._C.TensorBase.data.__set__(self, value)  # type: ignore[attr-defined]


class Unpacking(Loading):
    """In a forward, `weight` is dense. It lasts only while the code that asked for it keeps it."""

    def __init__(
        self,
        parameters: dict[str, nn.Parameter | None],
        borrow: Callable[[], bool],
        module: nn.Module,
    ) -> None:
        super().__init__(parameters, borrow)
        self._module = module
        self._dense: Callable[[], nn.Parameter | None] = lambda: None
        self._versions: list[Tensor] = []  # each shares a dense weight's count of writes

    def was_written(self) -> bool:
        """Since this was last asked."""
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


class OffloadHook(ModelHook):
    """Follows accelerate's protocol, so that accelerate and transformers recognise the module.

    The loading itself is the dispatch's: accelerate's own empties the CUDA cache for every
    tensor, finds ties by address, and never writes a change back.
    """

    offload = False
    place_submodules = False

    def __init__(self, dispatch: "Dispatch", module: nn.Module, name: str) -> None:
        super().__init__()
        self.execution_device = dispatch.device
        self.original_devices: dict[str, torch.device] = {}
        self.dispatch = dispatch
        self.module = module
        self.name = name
        self.weights: dict[str, Weight] = {}
        self.holds = 0  # the module's weights stay onloaded while this is above zero
        self.is_block = False
        self.in_block = False
        self.is_root = False
        self._was_added_again = False
        self._own_forward: Callable[..., Any] | None = None
        self._wrapper: Callable[..., Any] | None = None
        self._overridden: dict[str, tuple[Any, Any]] = {}  # ours, and what the instance had before
        self._handles: list[torch.utils.hooks.RemovableHandle] = []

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
        vars(self.module)["_parameters"] = dict(self.parameters.items())
        state = vars(self.module)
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
        """Another library may keep the wrapper for good, so it looks up the hook at each call."""
        wrapper = functools.partial(_run_outside_graphs, self.module, method)
        return functools.update_wrapper(wrapper, method)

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
        """A block loads whole, so inside one only a packed layer needs to know of a lookup."""
        current = dict(self.parameters.items())
        borrow = functools.partial(self.dispatch.forwards.borrow, self)
        if packed.is_packed(self.module):
            vars(self.module)["_parameters"] = Unpacking(current, borrow, self.module)
        elif not self.in_block:
            vars(self.module)["_parameters"] = Loading(current, borrow)

    def _convert(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        """`Module._apply`. Offloaded weights change their type or memory format, and never move."""

        def converted(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, StandIn):
                return fn(tensor)
            dtype = fn(tensor.new_empty(0)).dtype
            return tensor.to(dtype, memory_format=_format_asked_by(fn, tensor))

        return type(self.module)._apply(self.module, converted, recurse)

    def init_hook(self, module: nn.Module) -> nn.Module:
        """transformers hands a module's hook to the one that replaces it, or to itself again."""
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
        """accelerate wraps the forward after `init_hook`, in a way that outlives the hook."""
        if self._was_added_again:
            self._was_added_again = False
            vars(self.module)["forward"] = self._wrapper

    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """For other libraries, which call it by hand and may never call `post_forward`."""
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


class AligningHook(OffloadHook, AlignDevicesHook):
    """The class by which accelerate and PEFT know that a module's weights are offloaded."""


def _format_asked_by(convert: Callable[[Tensor], Tensor], weight: Tensor) -> torch.memory_format:
    """The format that `Module.to` was given: the one into which it turns both kinds of input."""
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(weight.ndim)
    if last is None:
        return torch.preserve_format
    probe = weight.new_empty((2,) * weight.ndim)
    if not convert(probe).is_contiguous():
        return last
    undoes = convert(probe.contiguous(memory_format=last)).is_contiguous()
    return torch.contiguous_format if undoes else torch.preserve_format


def new_hook(dispatch: "Dispatch", module: nn.Module, name: str, is_root: bool) -> OffloadHook:
    # diffusers removes an `AlignDevicesHook` from a whole model, to put accelerate's back later.
    is_model = is_root and isinstance(getattr(type(module), "device", None), property)
    hook = (OffloadHook if is_model else AligningHook)(dispatch, module, name)
    hook.is_root = is_root
    return hook


# The hook that each module will get back when `disable_hf_hook` ends.
detached_hooks: dict[nn.Module, OffloadHook] = {}


def hook_of(module: nn.Module) -> OffloadHook | None:
    hook = vars(module).get("_hf_hook")
    return hook if isinstance(hook, OffloadHook) else None


def offloaded_weights(hooks: list[OffloadHook], experts: bool = True) -> list[Weight]:
    found = (weight for hook in hooks for weight in hook.weights.values() if weight.live is None)
    return [weight for weight in dict.fromkeys(found) if experts or not weight.routed]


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


def _run(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    hook = _eager_hook_of(module)
    if hook is None:
        return forward(*args, **kwargs)
    origin, args, kwargs = _eager_before(hook, args, kwargs)
    try:
        output = forward(*args, **kwargs)
    finally:  # accelerate's wrapper would leave the weights onloaded after an exception
        _eager_after(hook)
    return output if origin is None else _eager_send(output, origin)


def _before(hook: OffloadHook, args: Any, kwargs: Any) -> tuple[torch.device | None, Any, Any]:
    device = hook.dispatch.device
    # Where the inputs came from, and so where the output goes.
    origin = find_device([args, kwargs]) if hook.is_root and device.type != "cpu" else None
    args, kwargs = _on_device(device, args, kwargs)
    hook.dispatch.forwards.enter(hook)
    return (None if origin == device else origin), args, kwargs


def _after(hook: OffloadHook) -> None:
    hook.dispatch.forwards.leave(hook)


def _on_device(device: torch.device, args: Any, kwargs: Any) -> tuple[Any, Any]:
    if device.type == "cpu":
        return args, kwargs
    # Mappings are passed as they are, since blocks may share state through them.
    shared = [key for key, value in kwargs.items() if isinstance(value, MutableMapping)]
    return send_to_device(args, device), send_to_device(kwargs, device, skip_keys=shared)


# torch.compile skips the wrapper and all of the loading, and still compiles the forward inside.
_run_outside_graphs = torch.compiler.disable(_run, recursive=False)
_eager_hook_of = torch.compiler.disable(hook_of)
_eager_before = torch.compiler.disable(_before)
_eager_after = torch.compiler.disable(_after)
_eager_send = torch.compiler.disable(send_to_device)


def _give_values(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Make `state_dict` hold views of the map. What is still in a checkpoint is read when used."""
    hook = hook_of(module)
    assert hook is not None
    dispatch = hook.dispatch
    dispatch.adopt(hook)
    for name, weight in hook.weights.items():
        if prefix + name not in state or not isinstance(state[prefix + name], StandIn):
            continue
        if weight.live is not None or not (dispatch.watchful and dispatch.is_linked(weight)):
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
    for name, owner, leaf in hook.dispatch.valueless(hook):
        if (value := state.get(prefix + name)) is not None:
            old = getattr(owner, leaf)
            real = torch.empty_like(old, device=hook.execution_device)
            if value.shape == old.shape:
                owner.register_parameter(leaf, nn.Parameter(real, old.requires_grad))
