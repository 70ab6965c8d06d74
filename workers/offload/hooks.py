"""The hook on each dispatched module, which tells the `Dispatch` when its weights are needed."""

import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from accelerate.hooks import AlignDevicesHook
from accelerate.utils import find_device, send_to_device
from torch import Tensor, nn

if TYPE_CHECKING:
    from workers.offload.dispatch import Dispatch


@dataclass(eq=False)
class Weight:
    """One parameter, however many modules and names it has."""

    key: str
    placeholder: nn.Parameter  # on the meta device; what modules hold while it is offloaded
    owners: list[tuple["OffloadHook", str]] = field(default_factory=list)
    live: nn.Parameter | None = None  # on the execution device, while it is onloaded
    stamp: tuple[int, int] = (0, 0)  # `live`'s version and address when it last matched the map
    deleted: bool = False

    @property
    def parameter(self) -> nn.Parameter:
        return self.placeholder if self.live is None else self.live

    def install(self) -> None:
        for hook, name in self.owners:
            hook.parameters[name] = self.parameter


class OffloadHook(AlignDevicesHook):
    """Follows accelerate's protocol, so that accelerate and transformers recognise the module.

    The loading itself is the dispatch's: accelerate's own empties the CUDA cache for every
    tensor, finds ties by address, and never writes a change back.
    """

    def __init__(self, dispatch: "Dispatch", module: nn.Module, name: str) -> None:
        super().__init__(execution_device=dispatch.device)
        self.original_devices: dict[str, torch.device] = {}
        self.dispatch = dispatch
        self.module = module
        self.name = name
        self.weights: dict[str, Weight] = {}
        self.holds = 0  # the module's weights stay onloaded while this is above zero
        self.is_block = False
        self.in_block = False
        self.is_root = False
        self._own_forward: Callable[..., Any] | None = None
        self._wrapper: Callable[..., Any] | None = None
        self._entry_points: list[str] = []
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
        # While it was detached, the module may have been given another forward.
        self._own_forward = state.get("forward")
        self._wrapper = self._loading(self.module.forward)
        self._handles = [
            self.module._register_state_dict_hook(_give_values),
            self.module.register_load_state_dict_pre_hook(_take_values),
        ]
        self.wrap()

    def detach(self) -> None:
        detached_hooks[self.module] = self
        self.unwrap()
        for handle in self._handles:
            handle.remove()
        for attribute in ("_hf_hook", "_old_forward"):
            vars(self.module).pop(attribute, None)

    def retire(self) -> None:
        """Detach for good."""
        self.detach()
        del detached_hooks[self.module]
        self.load_on_access(False)
        for method in self._entry_points:
            vars(self.module).pop(method, None)

    def add_entry_point(self, method: str) -> None:
        """Have another method of the module load weights as its forward does."""
        vars(self.module)[method] = self._loading(getattr(self.module, method))
        self._entry_points.append(method)

    def _loading(self, method: Callable[..., Any]) -> Callable[..., Any]:
        wrapper = functools.partial(_run_outside_graphs, self, method)
        return functools.update_wrapper(wrapper, method)

    def wrap(self) -> None:
        vars(self.module)["forward"] = self._wrapper

    def unwrap(self) -> bool:
        """Put the module's own forward back, and say whether this hook's was there."""
        state = vars(self.module)
        if state.get("forward") is not self._wrapper:
            return False
        del state["forward"]
        if self._own_forward is not None:
            state["forward"] = self._own_forward
        return True

    def load_on_access(self, enabled: bool) -> None:
        current = dict(self.parameters.items())
        vars(self.module)["_parameters"] = _Loading(self, current) if enabled else current

    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        self.dispatch.enter(self)
        return args, kwargs

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        self.dispatch.leave(self)
        return output

    def detach_hook(self, module: nn.Module) -> nn.Module:
        self.dispatch.remove([self])
        vars(module)["_hf_hook"] = self  # accelerate's remove_hook_from_module deletes it next
        return module

    def __reduce__(self) -> NoReturn:
        raise TypeError("a dispatched module cannot be copied or pickled: call remove_dispatch")


# The hook that each module will get back when `disable_hf_hook` ends.
detached_hooks: dict[nn.Module, OffloadHook] = {}


def hook_of(module: nn.Module) -> OffloadHook | None:
    hook = vars(module).get("_hf_hook")
    return hook if isinstance(hook, OffloadHook) else None


@dataclass(eq=False)
class ModuleWeights(MutableMapping[str, Tensor]):
    """One module's part of the weights map, under the module's own names."""

    hook: OffloadHook

    def __getitem__(self, name: str) -> Tensor:
        weight = self.hook.weights[name]
        if weight.live is not None:
            return weight.live.detach().cpu()
        return self.hook.dispatch.weights[weight.key].to(weight.placeholder.dtype)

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


class _Loading(dict[str, nn.Parameter | None]):
    """Parameters that load when a running parent reads them without calling their module."""

    def __init__(self, hook: OffloadHook, parameters: dict[str, nn.Parameter | None]) -> None:
        super().__init__(parameters)
        self._hook = hook

    def __getitem__(self, name: str) -> nn.Parameter | None:
        if not self._hook.holds:
            self._hook.dispatch.borrow(self._hook)
        return super().__getitem__(name)


def _run(hook: OffloadHook, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    origin, args, kwargs = _eager_before(hook, args, kwargs)
    try:
        output = forward(*args, **kwargs)
    finally:  # accelerate's wrapper would leave the weights onloaded after an exception
        _eager_after(hook, hook.module, None)
    return output if origin is None else _eager_send(output, origin)


def _before(hook: OffloadHook, args: Any, kwargs: Any) -> tuple[torch.device | None, Any, Any]:
    device = hook.execution_device
    origin = None  # where the inputs came from, and so where the output goes
    if device.type != "cpu":
        origin = find_device([args, kwargs]) if hook.is_root else None
        # Mappings are passed as they are, since blocks may share state through them.
        shared = [key for key, value in kwargs.items() if isinstance(value, MutableMapping)]
        args = send_to_device(args, device)
        kwargs = send_to_device(kwargs, device, skip_keys=shared)
    hook.pre_forward(hook.module)
    return (None if origin == device else origin), args, kwargs


# torch.compile skips the wrapper and all of the loading, and still compiles the forward inside.
_run_outside_graphs = torch.compiler.disable(_run, recursive=False)
_eager_before = torch.compiler.disable(_before)
_eager_after = torch.compiler.disable(OffloadHook.post_forward)
_eager_send = torch.compiler.disable(send_to_device)


def _give_values(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Make `state_dict` hold real tensors. They are views of the map, so nothing is copied."""
    hook = hook_of(module)
    assert hook is not None
    hook.dispatch.adopt(hook)
    for name in hook.weights:
        if prefix + name in state and state[prefix + name].is_meta:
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
