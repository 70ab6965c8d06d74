"""The torch operations that need less than a whole weight, so that less is loaded for them.

An operation of no known `Kind` gets all the values that it could read.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from itertools import pairwise
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from workers.offload.weight import Weight, has_whole_rows, start_of, tracked, viewed
from workers.runtime.tensors import TensorInfo

EXPERTS_AHEAD = 2  # that are loading while one runs


class Kind(Enum):
    """What an operation needs of an offloaded weight."""

    SHAPE = auto()  # or anything else that the parameter which modules now hold must answer
    METADATA = auto()
    ADDRESS = auto()  # of the memory, which an offloaded weight does not have
    COMPATIBILITY = auto()  # whether one tensor may be assigned to another's `.data`
    FACTORY = auto()  # a new tensor like this one
    VIEW = auto()  # or a copy, by its arguments
    INDEX = auto()
    MOVE = auto()
    COPY = auto()
    LINEAR = auto()
    GRADIENT = auto()  # autograd is asked for its gradient by name
    GROUPED = auto()  # a product with one matrix of a stack for each run of rows
    OTHER = auto()


_NAMED = {
    Kind.SHAPE: """__len__ size dim ndimension numel nelement element_size is_floating_point stride
        is_contiguous requires_grad_ register_hook register_post_accumulate_grad_hook""",
    Kind.METADATA: """__dir__ __delete__ storage_offset is_complex is_signed is_conj is_neg
        is_inference is_pinned is_shared get_device retain_grad detach_ untyped_storage storage
        _is_view""",
    Kind.ADDRESS: "data_ptr",
    Kind.COMPATIBILITY: "_has_compatible_shallow_copy_type",
    Kind.FACTORY: """empty_like zeros_like ones_like full_like rand_like randn_like new_empty
        new_zeros new_ones new_full new_tensor""",
    Kind.VIEW: "float double half bfloat16",
    Kind.INDEX: "__getitem__",
    Kind.MOVE: "to cpu cuda",
    Kind.COPY: "copy_",
    Kind.LINEAR: "linear",
    Kind.GRADIENT: "grad backward",
    Kind.GROUPED: "_grouped_mm grouped_mm grouped_mm_fallback",
}
_KINDS = {name: kind for kind, names in _NAMED.items() for name in names.split()}
_ATTRIBUTES = dict.fromkeys(["data", "T", "mT", "H", "mH", "real", "imag"], Kind.VIEW)
_ATTRIBUTES |= dict.fromkeys(["shape", "dtype", "ndim", "nbytes", "itemsize"], Kind.SHAPE)
_ATTRIBUTES["requires_grad"] = Kind.SHAPE
_KEEP_VERSIONS = ("torch.nn.", "torch._tensor", "torch.functional")  # they call only torch's own


@cache
def kind_of(func: Callable[..., Any]) -> Kind:
    name = _name(func)
    if name in ("__get__", "__set__"):
        attribute = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        return _ATTRIBUTES.get(attribute, Kind.METADATA)
    if name in _KINDS:
        return _KINDS[name]
    is_view = name != "pin_memory" and any(each.is_view for each in _overloads(name))
    return Kind.VIEW if is_view else Kind.OTHER


@cache
def changes_shapes(func: Callable[..., Any]) -> bool:
    """Whether it gives a tensor another shape or storage in place, as `t_` and `resize_` do."""
    return any(torch.Tag.inplace_view in each.tags for each in _overloads(_name(func)))


@cache
def may_write_unseen(func: Callable[..., Any]) -> bool:
    """Whether it may write without moving a tensor's version, as collectives do."""
    if inspect.isfunction(func):
        return not func.__module__.startswith(_KEEP_VERSIONS)
    return _name(func).endswith("_") and not _name(func).endswith("__")


def is_differentiable(func: Callable[..., Any]) -> bool:
    return _name(func) not in ("numpy", "__array__", "__dlpack__")


def with_plain_integers(index: Any) -> Any:
    """Turn an index's 0-dimensional integer tensors into numbers, as torch does."""
    return tree_map_only(Tensor, lambda t: int(t) if _is_integer(t) and not t.ndim else t, index)


def is_basic(index: Any) -> bool:
    """Whether indexing by it gives a view."""
    parts = index if isinstance(index, tuple) else (index,)
    return all(isinstance(part, int | slice | EllipsisType | None) for part in parts)


def destination(func: Callable[..., Any], arguments: list[Any]) -> str | None:
    """Return the kind of real device that a `MOVE` asks for, or None if it only asks for a type."""
    if _name(func) != "to":
        return _name(func)
    for each in arguments:
        if type(each) is int:
            return "cuda"
        if isinstance(each, torch.device | str | Tensor) and not _is_meta(each):
            return (each.device if isinstance(each, Tensor) else torch.device(each)).type
    return None


def without_meta(args: Any, kwargs: Any, device: torch.device) -> tuple[Any, Any]:
    """Replace the meta device in these arguments: a weight that is sent there stays as it is."""
    return tree_map_only(
        (torch.device, str), lambda each: device if _is_meta(each) else each, (args, kwargs)
    )


@dataclass(frozen=True)
class RoutedStack:
    """An offloaded stack of experts, or a view of one such as its transpose.

    Experts stay placeholders while their block runs, so `stack[3]` is a view of one expert. Two
    operations take the whole stack and pick from it. They are done here, one expert at a time, and
    return None for arguments that need the general path.
    """

    shape: Tensor  # on the meta device
    weight: Weight
    with_grad: bool

    @property
    def keeps_its_rows(self) -> bool:
        """Whether each index of its first dimension is that same expert of the weight."""
        info = TensorInfo.of(self.weight.placeholder)
        view = self.shape
        if view.ndim < 3 or len(view) != info.shape[0] or start_of(view):
            return False
        is_aligned = view.stride(0) * view.itemsize == info.row_bytes == view[0].nbytes
        return is_aligned and has_whole_rows(self.weight.placeholder)

    def gather(self, index: Any) -> Tensor | None:
        """Compute `stack[index]`, for a tensor of experts' numbers."""
        if not isinstance(index, Tensor) or not _is_integer(index) or not index.numel():
            return None
        index = index.to(self.weight.home.device)
        experts = index.unique().tolist()
        if experts[0] < 0 or experts[-1] >= len(self.shape):
            return None
        result = index.new_empty(*index.shape, *self.shape.shape[1:], dtype=self.shape.dtype)
        for expert, matrix in zip(experts, self._each(experts), strict=True):
            result[index == expert] = matrix[0]
        return result

    def grouped(self, func: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor | None:
        """Compute `grouped_mm(x, stack, offs)`."""
        x = args[0]
        options = dict(zip(("offs", "bias", "out_dtype"), args[2:], strict=False)) | kwargs
        ends = options.pop("offs", None)
        if x.ndim != 2 or ends is None or options.get("bias") is not None:
            return None
        bounds = [0, *ends.tolist()]
        spans = {at: span for at, span in enumerate(pairwise(bounds)) if span[1] > span[0]}
        if not spans or len(ends) != len(self.shape):
            return None
        matrices = self._each([*spans])
        parts = [
            func(x[start:end], matrix, offs=ends[expert : expert + 1] - start, **options)
            for (expert, (start, end)), matrix in zip(spans.items(), matrices, strict=True)
        ]
        unrouted = parts[0].new_zeros(len(x) - bounds[-1], parts[0].shape[1])
        return torch.cat([*parts, unrouted])

    def _each(self, experts: Sequence[int]) -> Iterator[Tensor]:
        """Yield these experts on the device, each as a stack of one."""
        loaded = self.weight.home.each_row(self.weight, experts)
        for expert, values in zip(experts, loaded, strict=True):
            if self.with_grad:
                values = tracked(values, self.weight, range(expert, expert + 1))
            yield viewed(self.shape[:1], values)


def _is_integer(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64)


def _is_meta(place: torch.device | str | Tensor) -> bool:
    return place.is_meta if isinstance(place, Tensor) else str(place) == "meta"


def _name(func: Callable[..., Any]) -> str:
    return getattr(func, "__name__", "").partition(".")[0]


def _overloads(name: str) -> list[Any]:
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return []
    return [getattr(packet, overload) for overload in packet.overloads()]
