"""Rounding a model's activations and key-value cache as a server does.

Decoding gives only the rounded weights. A scheme may also round the inputs and outputs of each
matrix, those of routed experts included, and the keys and values that go into the cache.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import torch
from compressed_tensors.quantization import QuantizationArgs, QuantizationStatus
from compressed_tensors.quantization.lifecycle.forward import forward_quantize
from compressed_tensors.quantization.lifecycle.initialize import is_cached_attention_module
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from workers.errors import InputError
from workers.formats.checkpoint import Checkpoint
from workers.formats.decode import TargetIndex
from workers.model.experts import ExpertsSpec, find_experts, forward_by_expert
from workers.model.layout import ExpertLayout, Layout, Piece, equal_pieces, stored_stems

See = Callable[[str, Tensor], Tensor]  # given "k" or "v" and `[batch, heads, tokens, width]`
# Families with a latent cache for which vLLM stores whole keys and values instead.
EXPANDED_BY_VLLM = ("minicpm3",)


class ActivationScheme(NamedTuple):
    """How a group of the config rounds the inputs and outputs of its matrices, if it does."""

    input: QuantizationArgs | None
    output: QuantizationArgs | None


class FakeQuantizer:
    """Rounds one activation of one module, and lets gradients pass as if it did not.

    Static scales are read at the first call, so a worker reads only those of its own blocks.
    `stem` is the module's name in the checkpoint, and `base` is input, output, k or v.
    """

    def __init__(self, checkpoint: Checkpoint, args: QuantizationArgs, stem: str, base: str):
        self._args = args
        self._base = base
        names = [f"{base}_{part}" for part in ("scale", "zero_point", "global_scale")]
        stored = checkpoint.stored
        self._unread = {n: stored[f"{stem}.{n}"] for n in names if f"{stem}.{n}" in stored}
        self._static: dict[str, Tensor] = {}
        if not args.dynamic and names[0] not in self._unread:
            raise InputError(f"{checkpoint.folder} lacks {stem}.{names[0]}, which its config needs")

    def __deepcopy__(self, _: object) -> Self:
        """Return this one. Copies of a block can share it, as its scales never change."""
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
        for name, linear in model.named_modules():
            if isinstance(linear, nn.Linear) and (origin := layout.origins.get(f"{name}.weight")):
                stems = stored_stems(layout, name) or [origin.keys[0].removesuffix(".weight")]
                if rounding := rounding_of(name, equal_pieces(stems, linear.out_features)):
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


def attention_stems(module: nn.Module, prefix: str, layout: Layout) -> dict[str, str]:
    """Map the attention modules that loaders give cache scales to their names in the checkpoint."""
    return {
        name: _attention_stem(name, each, layout)
        for name, each in module.named_modules(prefix=prefix)
        if is_cached_attention_module(each) and not getattr(each, "is_kv_shared_layer", False)
    }


def cache_sharers(model: nn.Module, layout: Layout) -> dict[str, list[str]]:
    """Map each attention module to the stems of later ones that read its cache (Gemma).

    Each reads that of the last layer of its own type, sliding or full, that has a cache.
    """
    owners: dict[str, str] = {}
    sharers: dict[str, list[str]] = {}
    for name, each in model.named_modules():
        if not hasattr(each, "is_kv_shared_layer"):
            continue
        attention: Any = each
        kind = attention.config.layer_types[attention.layer_idx]
        if not attention.is_kv_shared_layer:
            owners[kind] = name
        elif kind in owners:  # else the cache is another model's
            sharers.setdefault(owners[kind], []).append(_attention_stem(name, each, layout))
    return sharers


def heads_differ_by_layer(model: Any) -> bool:
    """Return whether they do, as in Gemma 4. compressed-tensors takes one size for all layers."""
    config = model.config.get_text_config(decoder=True)
    varying = getattr(config, "per_layer_attributes", None) or ()
    return bool({"head_dim", "num_attention_heads", "num_key_value_heads"} & set(varying))


def has_latent_cache(attention: nn.Module) -> bool:
    """Return whether its cache gets a latent as the keys, and the rotary key as the values."""
    return hasattr(attention, "kv_b_proj")


def see_expanded(attention: Any, see: See) -> RemovableHandle:
    """Show `see` the keys, less their rotary part, and the values that a latent expands to."""
    widths = [attention.qk_nope_head_dim, attention.v_head_dim]

    def hook(_: nn.Module, args: Any, output: Tensor) -> None:
        by_head = output.reshape(len(output), -1, output.shape[-1] // sum(widths), sum(widths))
        for side, states in zip("kv", by_head.transpose(1, 2).split(widths, -1), strict=True):
            see(side, states)

    return attention.kv_b_proj.register_forward_hook(hook)


def through_cache(attention: nn.Module, see: See) -> RemovableHandle:
    """Pass the module's keys and values through `see`, after their rotation, as a cache would.

    If the module is called with a real cache, that stores what `see` returns.
    """
    names = list(inspect.signature(type(attention).forward).parameters)[1:]
    argument = "past_key_values" if "past_key_values" in names else "past_key_value"

    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        at = names.index(argument) if argument in names else len(args)
        if at < len(args):
            return (*args[:at], _Cache(see, args[at]), *args[at + 1 :]), kwargs
        return args, {**kwargs, argument: _Cache(see, kwargs.get(argument))}

    return attention.register_forward_pre_hook(hook, with_kwargs=True)


@dataclass(eq=False)
class _Cache:
    """Stands before the `real` cache. Without one it stores nothing, and is always empty."""

    see: See
    real: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("real"), name)

    def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
        return 0 if self.real is None else self.real.get_seq_length(*args, **kwargs)

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        seen = (self.see("k", keys), self.see("v", values))
        return seen if self.real is None else self.real.update(*seen, *args, **kwargs)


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


def _attention_stem(name: str, attention: nn.Module, layout: Layout) -> str:
    keys = (layout.key_of(f"{name}.{leaf}.weight") for leaf, _ in attention.named_children())
    return next((key.rsplit(".", 2)[0] for key in keys if key), name)


def _cannot_imitate(checkpoint: Checkpoint, what: str) -> InputError:
    return InputError(
        f"{checkpoint.folder} quantizes {what}, which Shardline cannot imitate, so its loss would "
        "be understated"
    )


def _expert_matrices(spec: ExpertsSpec, layout: Layout) -> dict[tuple[str, int], list[Piece]]:
    """Return the stored pieces of each expert's two matrices."""
    try:
        stored = ExpertLayout(spec, layout)
    except InputError:  # quantized experts are always stored in a form that it reads
        return {}
    return {(leaf, at): stored.pieces(leaf, at) for leaf in spec.leaves for at in range(spec.count)}


def _round_cached(sides: dict[str, FakeQuantizer], side: str, states: Tensor) -> Tensor:
    return sides[side](states)
