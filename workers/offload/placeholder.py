"""The tensors that stand for an offloaded weight. Torch hands every operation on them to us.

An operation gets the real values, and what it writes is stored. A result that would share memory
with the weight is another placeholder, so a write through it is stored too.
"""

import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from workers.offload import operations
from workers.offload.operations import Kind, RoutedStack
from workers.offload.weight import (
    HOOKS,
    Operand,
    Reference,
    Weight,
    accumulate,
    expose,
    laid_out,
    meta_view,
    refuse_hooks,
    shares_storage,
    start_of,
    unsupported,
)
from workers.runtime.tensors import TensorInfo

_META = torch.device("meta")
_CPU = torch.device("cpu")
_OWN = ("_reference", "_is_param", "_exposed")  # attributes that other parameters do not inherit
_as_plain_tensors = torch._C.DisableTorchFunctionSubclass
_own_grad: Any = torch._C.TensorBase.grad  # what autograd has left on that very tensor


class StandIn(Tensor):
    """A tensor whose values are those of a `Weight`, wherever that is now."""

    _reference: Reference

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _apply(func, args, kwargs or {})

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        _replace(self, value)

    @property  # type: ignore[override]
    def grad(self) -> Tensor | None:
        weight = self._reference.weight
        with _as_plain_tensors():
            if _own_grad.__get__(self) is not None:
                _refuse_gradient(self)
        if weight_of(self) is not None:
            return weight.grad if isinstance(self, nn.Parameter) else None
        if isinstance(self, nn.Parameter) and self.requires_grad and weight.grad is not None:
            raise unsupported(weight, "train a part of it as another parameter")
        return None

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if (weight := weight_of(self)) is not None and isinstance(self, nn.Parameter):
            weight.grad = grad

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self._plain_copy())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain_copy().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        key = self._reference.weight.key
        return f"{type(self).__name__}({key!r}, size={tuple(self.shape)}, dtype={self.dtype})"

    def _plain_copy(self) -> Tensor:
        value = value_of(self).clone()
        if not isinstance(self, nn.Parameter):
            return value
        copy = nn.Parameter(value, self.requires_grad)
        vars(copy).update(attributes_of(self))
        return copy


class OffloadedTensor(StandIn):
    """A weight on the meta device, or a view of one."""

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Serve callers below Python, such as TorchScript and `torch.tensor`."""
        if operations.kind_of(func) is Kind.COMPATIBILITY:
            return True
        first = next(each for each in tree_leaves((args, kwargs)) if isinstance(each, StandIn))
        device = _device_of(first._reference.weight)
        with torch.no_grad():  # autograd has seen this operation already
            return _on_values(func, *operations.without_meta(args, kwargs or {}, device))

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        """Meta, except for a module's own code, which asks in order to put tensors beside it."""
        weight = self._reference.weight
        if not (weight.routed and weight.is_held) and not _is_asked_by_a_module():
            return _META
        return _device_of(weight)

    @property
    def is_meta(self) -> bool:  # type: ignore[override]
        """True, but not for `torch.nn`, whose initializers would skip the weight in silence."""
        return not sys._getframe(1).f_globals.get("__name__", "").startswith("torch.nn.")


class FormerParameter(StandIn, nn.Parameter):
    """A parameter that was the weight, before dispatch or while onloaded, and that someone kept."""


class WatchedParameter(nn.Parameter):
    """An onloaded weight that notes any use of `.data`, through which writes leave no trace."""

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        expose(self)
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        expose(self)
        torch._C.TensorBase.data.__set__(self, value_of(value))  # type: ignore[attr-defined]

    def detach(self) -> Tensor:
        """Return a plain tensor, except to `nn.Parameter(weight)`, which insists on this class."""
        detached = super().detach()
        is_wrapped = sys._getframe(1).f_globals.get("__name__") == "torch.nn.parameter"
        return WatchedParameter(detached, requires_grad=False) if is_wrapped else detached


def placeholder_for(weight: Weight, like: Tensor) -> nn.Parameter:
    """Make the meta parameter that modules hold while the weight is offloaded."""
    placeholder: Any = _new_placeholder(Reference(weight), _meta_like(like))
    placeholder._is_param = True
    inherit(placeholder, like)
    return placeholder


def parameter_like(
    value: Tensor, like: Tensor, kind: type[nn.Parameter] = nn.Parameter
) -> nn.Parameter:
    """Make a parameter with this value, and with all else that `like` has."""
    with _as_plain_tensors():
        strides = like.stride() if like.shape == value.shape else value.stride()
    if strides != value.stride():
        value = laid_out(value, _meta_like(like).stride())
    parameter = kind(value, requires_grad=False)
    inherit(parameter, like)
    return parameter


def inherit(parameter: Tensor, like: Tensor) -> None:
    """Give a parameter the attributes, gradient hooks and `requires_grad` of the one before it."""
    vars(parameter).update(attributes_of(like))
    with _as_plain_tensors():
        is_differentiable = parameter.is_floating_point() or parameter.is_complex()
        parameter.requires_grad_(like.requires_grad and is_differentiable)
        for name in HOOKS:
            if (hooks := getattr(like, name)) and -1 not in hooks:
                setattr(parameter, name, hooks)  # the same dictionary, so that handles remove them


def follow(parameter: nn.Parameter, weight: Weight) -> None:
    """Have reads, writes and gradients of a parameter that modules no longer hold reach its weight.

    A backward comes after the forward has let its weights go, so it finds them in this state.
    """
    if type(parameter) not in (nn.Parameter, WatchedParameter):
        return
    vars(parameter)["_reference"] = Reference(weight)
    _hand_over_gradient(parameter)
    if parameter.requires_grad:
        parameter._post_accumulate_grad_hooks = _AFTER_BACKWARD
    parameter.__class__ = FormerParameter


def reshape(placeholder: Tensor, like: Tensor, keep_format: bool = False) -> None:
    """Give a placeholder the shape, type and memory format of its weight's new value.

    With `keep_format`, a value of the same shape and type changes nothing, as in `copy_`.
    """
    empty = _meta_like(like)
    with _as_plain_tensors():
        is_alike = TensorInfo.of(placeholder) == TensorInfo.of(empty)
        if is_alike and (keep_format or placeholder.stride() == empty.stride()):
            return
    if isinstance(placeholder, OffloadedTensor):
        empty = _new_placeholder(placeholder._reference, empty)
    with _as_plain_tensors():
        placeholder.requires_grad_(placeholder.requires_grad and like.is_floating_point())
        torch._C.TensorBase.data.__set__(placeholder, empty)  # type: ignore[attr-defined]


def weight_of(tensor: Tensor) -> Weight | None:
    """Return the weight, if this tensor stands for the whole of one."""
    if not isinstance(tensor, StandIn):
        return None
    weight = tensor._reference.weight
    if not tensor._reference.is_view:
        return weight
    is_alike = TensorInfo.of(tensor) == TensorInfo.of(weight.parameter)
    return weight if is_alike and tensor.stride() == weight.strides else None


def is_valueless(tensor: Tensor) -> bool:
    """Whether it is an ordinary meta tensor, with no offloaded weight behind it."""
    return not isinstance(tensor, StandIn) and tensor.is_meta


def value_of(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    """Return a real tensor, for reading only. A load goes to `device`, or else the dispatch's."""
    if not isinstance(tensor, StandIn):
        return tensor
    return _real(tensor, _operand_for([tensor], device)).detach()


def split_off_views(weight: Weight) -> None:
    """Give the views of a weight a copy of it, before it takes another storage."""
    views = None if weight.views is None else weight.views()
    if views is None:
        return
    if weight.live is None:
        views.target = weight.home.copy_of(weight)
    else:
        old = nn.Parameter(laid_out(weight.live.detach().clone(), weight.strides), False)
        views.target = Weight(weight.key, old, None, live=old)
    views.target.views = weight.views
    weight.views = None


def attributes_of(tensor: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name not in _OWN}


@torch.compiler.disable
def _apply(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Run any torch function that has a stand-in among its arguments."""
    kind = operations.kind_of(func)
    first = args[0] if args else None
    if kind is Kind.COMPATIBILITY:  # so `Module.to` assigns to `.data`, and ties survive
        return True
    if kind is Kind.ADDRESS and isinstance(first, StandIn):
        weight = first._reference.weight
        if weight.dispatch is not None and weight.is_held:  # a running forward's own kernel
            weight.dispatch.onload([weight])
            return _on_values(func, args, kwargs)
    if kind is Kind.SHAPE and isinstance(first, StandIn) and not first._reference.is_view:
        current = first._reference.weight.parameter  # it may have changed since
        with _as_plain_tensors():
            result = func(current, *args[1:], **kwargs)
        return first if result is current else result
    if kind is Kind.GRADIENT:
        asked = next(each for each in tree_leaves((args, kwargs)) if isinstance(each, StandIn))
        raise unsupported(asked._reference.weight, "be given it as one of `inputs`")
    if kind in (Kind.SHAPE, Kind.METADATA, Kind.ADDRESS):
        with _as_plain_tensors():
            return func(*args, **kwargs)
    if kind is Kind.COPY and first is args[-1] and len(args) == 2:
        return first
    if kind is Kind.FACTORY and isinstance(first, StandIn):
        return func(_blank(first), *args[1:], **kwargs)
    if kind is Kind.INDEX:
        args = (first, operations.with_plain_integers(args[1]))
    if not isinstance(first, StandIn):
        return _computed(kind, func, args, kwargs)
    leaves = tree_leaves((args[1:], kwargs))
    target = operations.destination(func, leaves) if kind is Kind.MOVE else None
    if target is not None:  # a copy, as from any other device
        operand = _operand_for([first], _CPU if target == "cpu" else None)
        moved = func(_real(first, operand, _needs_grad(first)), *args[1:], **kwargs)
        return moved.clone() if moved.is_cpu or first._reference.weight.live is not None else moved
    may_be_view = (
        operations.is_basic(args[1]) if kind is Kind.INDEX else kind in (Kind.VIEW, Kind.MOVE)
    )
    if may_be_view and not any(isinstance(leaf, Tensor) for leaf in leaves):
        views = _views(func, args, kwargs)
        if views is not None:
            return views
    if kind is Kind.MOVE:
        args, kwargs = operations.without_meta(args, kwargs, _device_of(first._reference.weight))
    return _computed(kind, func, args, kwargs)


def _views(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the result as placeholders if it is only views, and else None. It loads nothing."""
    source, *rest = args
    shape = _meta_of(source).requires_grad_(_needs_grad(source))
    result = func(shape, *rest, **kwargs)
    if result is shape:
        return source
    if not all(_is_plain_view(each, shape) for each in tree_leaves(result)):
        return None
    reference = source._reference
    shared = reference if reference.is_view else Reference.for_views(reference.weight)
    return tree_map_only(Tensor, lambda v: _new_placeholder(shared, v, v.requires_grad), result)


def _computed(kind: Kind, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    result = _from_experts(kind, func, args, kwargs)
    return _on_values(func, args, kwargs) if result is None else result


def _from_experts(kind: Kind, func: Callable[..., Any], args: Any, kwargs: Any) -> Tensor | None:
    """Run an operation that picks experts on those alone. Returns None for any other."""
    stand_ins = [each for each in args if isinstance(each, OffloadedTensor)]
    if not stand_ins or kind not in (Kind.LINEAR, Kind.INDEX, Kind.GROUPED):
        return None
    weight = stand_ins[0]._reference.weight
    if not weight.routed or weight.live is not None or weight.home.is_in_place(weight):
        return None
    if kind is Kind.LINEAR and args[0] is not stand_ins[0] and not args[0].numel():
        return func(*tree_map_only(StandIn, _blank, args), **kwargs)
    stack = RoutedStack(_meta_of(stand_ins[0]), weight, _needs_grad(stand_ins[0]))
    if len(stand_ins) > 1 or not stack.keeps_its_rows:
        return None
    if kind is Kind.INDEX and args[0] is stand_ins[0]:
        return stack.gather(args[1])
    if kind is Kind.GROUPED and args[1] is stand_ins[0]:
        return stack.grouped(func, args, kwargs)
    return None


def _operand_for(stand_ins: list[StandIn], device: torch.device | None = None) -> Operand:
    return Operand(stand_ins[0]._reference.weight, list(map(_meta_of, stand_ins)), device)


def _real(stand_in: StandIn, operand: Operand, with_grad: bool = False) -> Tensor:
    return operand.values_of(_meta_of(stand_in) if stand_in._reference.is_view else None, with_grad)


def _needs_grad(stand_in: StandIn) -> bool:
    return torch.is_grad_enabled() and stand_in.requires_grad


def _on_values(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run an operation on the real values, and store what it has written."""
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    by_weight: dict[Weight, list[StandIn]] = {}
    for tensor in tensors:
        if isinstance(tensor, StandIn):
            by_weight.setdefault(tensor._reference.weight, []).append(tensor)
    if by_weight and any(map(is_valueless, tensors)):
        raise _valueless_error(next(iter(by_weight)))
    operands = {weight: _operand_for(stand_ins) for weight, stand_ins in by_weight.items()}
    differentiable = operations.is_differentiable(func)
    reals = {
        id(stand_in): _real(stand_in, operands[weight], differentiable and _needs_grad(stand_in))
        for weight, stand_ins in by_weight.items()
        for stand_in in stand_ins
    }
    given = {id(reals[id(s)]): s for each in by_weight.values() for s in each}
    real_args, kwargs = tree_map_only(StandIn, lambda each: reals[id(each)], (args, kwargs))
    if operations.changes_shapes(func) and isinstance(args[0], StandIn):
        _require_parameter(args[0])
        changed = real_args[0].detach().clone()
        func(changed, *real_args[1:], **kwargs)
        _replace(args[0], changed)
        return args[0]
    result = func(*real_args, **kwargs)
    for operand in operands.values():
        operand.write_back(compare=operations.may_write_unseen(func))
    if isinstance(result, np.ndarray):
        result.setflags(write=False)

    def returned(tensor: Tensor) -> Tensor:
        operand = next((o for o in operands.values() if shares_storage(tensor, o.values)), None)
        if operand is None:
            return tensor
        if id(tensor) in given:
            return given[id(tensor)]
        if operand.is_live:
            return tensor
        if not _is_plain_view(tensor, operand.values):
            return tensor.clone()
        reference = Reference.for_views(operand.weight)
        return _new_placeholder(reference, operand.view_of(tensor), tensor.requires_grad)

    return tree_map_only(Tensor, returned, result)


def _replace(stand_in: StandIn, value: Tensor) -> None:
    """Do `parameter.data = value`. Earlier views keep the old values, as in torch."""
    weight = stand_in._reference.weight
    if weight_of(value) is weight:
        return
    _require_parameter(stand_in)
    if is_valueless(value):
        raise _valueless_error(weight)
    value = value_of(value).detach()
    split_off_views(weight)
    if weight.live is not None:
        weight.live.data = value.to(weight.live.device, copy=True)
    else:
        weight.home.write(weight, value)
    reshape(weight.placeholder, value)


def _require_parameter(stand_in: StandIn) -> None:
    if stand_in._reference.is_view:
        raise RuntimeError(
            f"a view of the offloaded {stand_in._reference.weight.key} cannot take another shape "
            "or storage; assign to the parameter's .data, or use align_module_device"
        )


def _valueless_error(weight: Weight) -> RuntimeError:
    return RuntimeError(
        f"the offloaded {weight.key} is used with a tensor on the meta device, which has no value; "
        "put tensors on get_execution_device(module), not on an offloaded parameter's .device"
    )


def _is_asked_by_a_module() -> bool:
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_code.co_name.endswith(("<genexpr>", "comp>")):
        frame = frame.f_back
    return isinstance(frame.f_locals.get("self"), nn.Module)


def _is_plain_view(result: Any, of: Tensor) -> bool:
    is_view = isinstance(result, Tensor) and shares_storage(result, of)
    return is_view and not (result.is_conj() or result.is_neg())


def _meta_of(stand_in: StandIn) -> Tensor:
    """Make a plain meta tensor that lies in the weight as this stand-in does."""
    with _as_plain_tensors():
        if stand_in._reference.is_view:
            return meta_view(stand_in, start_of(stand_in))
        weight = stand_in._reference.weight
        shape, dtype = weight.parameter.shape, weight.parameter.dtype
        return torch.empty_strided(shape, weight.strides, dtype=dtype, device=_META)


def _blank(stand_in: StandIn) -> Tensor:
    """Make a tensor that takes no memory, for an operation that reads none of its values."""
    device = _device_of(stand_in._reference.weight)
    return torch.empty((), dtype=stand_in.dtype, device=device).expand(stand_in.shape)


def _meta_like(like: Tensor) -> Tensor:
    """Make a plain meta tensor of this shape, type and memory format."""
    return torch.empty_like(meta_view(like, 0))


def _new_placeholder(
    reference: Reference, shape: Tensor, requires_grad: bool = False
) -> OffloadedTensor:
    with torch.inference_mode(False):
        normal = meta_view(shape, start_of(shape)) if shape.is_inference() else shape
        placeholder = Tensor._make_subclass(OffloadedTensor, normal, requires_grad)
    if requires_grad:  # a view, which autograd takes for a leaf
        with _as_plain_tensors():
            placeholder._post_accumulate_grad_hooks = _AFTER_BACKWARD_OF_VIEW
    placeholder._reference = reference
    return placeholder


def _device_of(weight: Weight) -> torch.device:
    return weight.home.device if weight.live is None else weight.live.device


def _hand_over_gradient(former: Any) -> None:
    with _as_plain_tensors():
        grad = _own_grad.__get__(former)
        _own_grad.__set__(former, None)
    if grad is not None:
        accumulate(former._reference.weight, grad)


def _after_backward(former: StandIn) -> None:
    _hand_over_gradient(former)
    refuse_hooks(former._reference.weight)


def _refuse_gradient(stand_in: StandIn) -> None:
    raise unsupported(
        stand_in._reference.weight, "keep the gradient from TorchScript or a custom Function"
    )


# Hooks of this module's own, which no parameter inherits. torch's keys are never negative.
_AFTER_BACKWARD = OrderedDict({-1: _after_backward})
_AFTER_BACKWARD_OF_VIEW = OrderedDict({-1: _refuse_gradient})
