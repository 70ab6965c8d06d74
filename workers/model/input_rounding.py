"""Rounding a compressed-tensors checkpoint's activations as its config says, as a server does.

Decoding gives only the rounded weights. A scheme may also round the inputs and outputs of each
matrix, those of routed experts included, and the keys and values that go into the cache.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import torch
from compressed_tensors.quantization import QuantizationArgs, QuantizationStatus
from compressed_tensors.quantization.lifecycle.forward import forward_quantize
from torch import Tensor, nn

from workers.errors import InputError
from workers.model.caches import attention_stems, through_cache
from workers.model.expert_layout import ExpertLayout
from workers.model.experts import ExpertsSpec, find_experts, forward_by_expert
from workers.model.layout import Layout
from workers.model.pieces import Piece, equal_pieces, stored_stems
from workers.storage.checkpoint import Checkpoint
from workers.storage.decode import TargetIndex


class ActivationScheme(NamedTuple):
    """How a group of the config rounds the inputs and outputs of its matrices, if it does."""

    input: QuantizationArgs | None
    output: QuantizationArgs | None


def activation_schemes(checkpoint: Checkpoint) -> list[tuple[list[str], ActivationScheme]]:
    """Return each group's targets and scheme, and refuse a rounding that cannot be imitated."""
    settings = checkpoint.quantization or {}
    has_cache_scales = any(key.endswith(".k_scale") for key in checkpoint.stored)
    if settings.get("kv_cache_scheme") and not has_cache_scales:
        raise _cannot_imitate(checkpoint, "its key-value cache without stored scales")
    schemes = []
    for group in (settings.get("config_groups") or {}).values():
        sides = (group.get(f"{side}_activations") for side in ActivationScheme._fields)
        scheme = ActivationScheme(*(QuantizationArgs(**args) if args else None for args in sides))
        if any(scheme) and not group.get("weights"):
            raise _cannot_imitate(checkpoint, "activations alone, such as attention's queries")
        schemes.append((group.get("targets") or [], scheme))
    return schemes


def _cannot_imitate(checkpoint: Checkpoint, what: str) -> InputError:
    return InputError(
        f"{checkpoint.folder} quantizes {what}, which Shardline cannot imitate, so its loss would "
        "be understated"
    )


class FakeQuantizer:
    """Rounds one activation of one module, and lets gradients pass as if it did not.

    Static scales are read at the first call, so a worker reads only those of its own blocks.
    """

    def __init__(self, checkpoint: Checkpoint, args: QuantizationArgs, stem: str, base: str):
        """`stem` is the module's name in the checkpoint; `base` is input, output, k or v."""
        self._args = args
        self._base = base
        names = [f"{base}_{part}" for part in ("scale", "zero_point", "global_scale")]
        stored = checkpoint.stored
        self._unread = {n: stored[f"{stem}.{n}"] for n in names if f"{stem}.{n}" in stored}
        self._static: dict[str, Tensor] = {}
        if not args.dynamic and names[0] not in self._unread:
            raise InputError(f"{checkpoint.folder} lacks {stem}.{names[0]}, which its config needs")

    def __deepcopy__(self, _: object) -> Self:
        """Copies of a block can share it, as its scales never change."""
        return self

    def read_scales(self) -> None:
        self._static |= {name: stored.read() for name, stored in self._unread.items()}
        self._unread = {}

    def __call__(self, x: Tensor) -> Tensor:
        self.read_scales()
        self._static = {name: value.to(x.device) for name, value in self._static.items()}
        scale = f"{self._base}_scale"
        static = {n: v.to(x.dtype) if n == scale else v for n, v in self._static.items()}
        state = SimpleNamespace(quantization_status=QuantizationStatus.FROZEN, **static)
        values = x.detach()
        if self._args.strategy == "token":  # the library takes two dimensions for the tokens
            values = values.reshape(1, -1, x.shape[-1])
        rounded = forward_quantize(state, values, self._base, self._args).to(x.dtype).view_as(x)
        return rounded + (x - x.detach()) if x.requires_grad else rounded


@dataclass
class _MatrixRounding:
    """The roundings around one matrix. Each stored piece of it has its own for its outputs."""

    input: FakeQuantizer | None
    outputs: list[tuple[slice, FakeQuantizer]]

    def __call__(self, product: Callable[..., Tensor], x: Tensor, *more: Any) -> Tensor:
        return self._round_output(product(self.input(x) if self.input else x, *more))

    def hook_onto(self, linear: nn.Module) -> None:
        if self.input is not None:
            linear.register_forward_pre_hook(self._before)
        if self.outputs:
            linear.register_forward_hook(self._after)

    def _before(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        assert self.input is not None
        return self.input(args[0]), *args[1:]

    def _after(self, _: nn.Module, args: Any, output: Tensor) -> Tensor:
        return self._round_output(output)

    def _round_output(self, output: Tensor) -> Tensor:
        rounded = torch.empty_like(output) if self.outputs else output
        for columns, quantizer in self.outputs:
            rounded[..., columns] = quantizer(output[..., columns])
        return rounded


def round_activations(model: nn.Module, layout: Layout) -> list[FakeQuantizer]:
    """Make a skeleton round all that its checkpoint's config declares, and return what does so.

    Call it before the model is dispatched, as it replaces the forward of fused experts.
    """
    checkpoint = layout.checkpoint
    schemes = activation_schemes(checkpoint)
    index = TargetIndex(schemes)
    made: list[FakeQuantizer] = []

    def quantizer(args: QuantizationArgs, stem: str, base: str) -> FakeQuantizer:
        made.append(FakeQuantizer(checkpoint, args, stem, base))
        return made[-1]

    def rounding_of(name: str, pieces: Sequence[Piece]) -> _MatrixRounding | None:
        stem = pieces[0].stem  # the pieces of a matrix share their input
        if f"{stem}.weight_scale" not in checkpoint.stored:
            return None
        scheme = index.find(name, stem)
        if scheme is None and any(other != schemes[0][1] for _, other in schemes):
            raise InputError(f"the config of {checkpoint.folder} does not say how {stem} is run")
        inputs, outputs = scheme or schemes[0][1]
        if inputs is None and outputs is None:
            return None
        by_piece = [(p.rows, quantizer(outputs, p.stem, "output")) for p in pieces if outputs]
        return _MatrixRounding(inputs and quantizer(inputs, stem, "input"), by_piece)

    if any(any(scheme) for _, scheme in schemes):
        for name, linear, pieces in _linear_layers(model, layout):
            if rounding := rounding_of(name, pieces):
                rounding.hook_onto(linear)
        for spec in find_experts(model, ""):
            matrices = _expert_matrices(spec, layout)
            found = {key: rounding_of(spec.name, pieces) for key, pieces in matrices.items()}
            if roundings := {key: each for key, each in found.items() if each}:
                experts = model.get_submodule(spec.name)
                forward = partial(forward_by_expert, spec, experts)
                vars(experts).update(activation_roundings=roundings, forward=forward)
    if cache := (checkpoint.quantization or {}).get("kv_cache_scheme"):
        for name, stem in attention_stems(model, "", layout).items():
            if f"{stem}.k_scale" in checkpoint.stored:
                sides = {side: quantizer(QuantizationArgs(**cache), stem, side) for side in "kv"}
                through_cache(model.get_submodule(name), partial(_round_cached, sides))
    return made


def _linear_layers(
    model: nn.Module, layout: Layout
) -> Iterator[tuple[str, nn.Module, list[Piece]]]:
    for name, module in model.named_modules():
        origin = layout.origins.get(f"{name}.weight")
        if isinstance(module, nn.Linear) and origin is not None:
            stems = stored_stems(layout, name) or [origin.keys[0].removesuffix(".weight")]
            yield name, module, equal_pieces(stems, module.out_features)


def _expert_matrices(spec: ExpertsSpec, layout: Layout) -> dict[tuple[str, int], list[Piece]]:
    """The stored pieces of each expert's two matrices."""
    try:
        stored = ExpertLayout(spec, layout)
    except InputError:  # quantized experts are always stored in a form that it reads
        return {}
    return {(leaf, at): stored.pieces(leaf, at) for leaf in spec.leaves for at in range(spec.count)}


def _round_cached(sides: dict[str, FakeQuantizer], side: str, states: Tensor) -> Tensor:
    return sides[side](states)
