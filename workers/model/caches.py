"""Watching or rounding the keys and values that an attention module hands to its cache."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from compressed_tensors.quantization.lifecycle.initialize import is_cached_attention_module
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from workers.model.layout import Layout

See = Callable[[str, Tensor], Tensor]  # given "k" or "v" and `[batch, heads, tokens, width]`
# Families with a latent cache for which vLLM stores whole keys and values instead.
EXPANDED_BY_VLLM = ("minicpm3",)


def attention_stems(module: nn.Module, prefix: str, layout: Layout) -> dict[str, str]:
    """The attention modules that loaders give cache scales, and their names in the checkpoint."""
    return {
        name: _stem(name, each, layout)
        for name, each in module.named_modules(prefix=prefix)
        if is_cached_attention_module(each) and not _shares_cache(each)
    }


def cache_sharers(model: nn.Module, layout: Layout) -> dict[str, list[str]]:
    """By attention module, the stems of the later ones that read its cache and have none (Gemma).

    Each reads that of the last layer of its own type, sliding or full, that has a cache.
    """
    owners: dict[str, str] = {}
    sharers: dict[str, list[str]] = {}
    for name, each in model.named_modules():
        if not hasattr(each, "is_kv_shared_layer"):
            continue
        attention: Any = each
        kind = attention.config.layer_types[attention.layer_idx]
        if not _shares_cache(each):
            owners[kind] = name
        elif kind in owners:  # else the cache is another model's
            sharers.setdefault(owners[kind], []).append(_stem(name, each, layout))
    return sharers


def heads_differ_by_layer(model: Any) -> bool:
    """As in Gemma 4. compressed-tensors takes their number and width from the config as a whole."""
    config = model.config.get_text_config(decoder=True)
    varying = getattr(config, "per_layer_attributes", None) or ()
    return bool({"head_dim", "num_attention_heads", "num_key_value_heads"} & set(varying))


def has_latent_cache(attention: nn.Module) -> bool:
    """Whether its cache gets a latent as the keys, and the rotary key as the values."""
    return hasattr(attention, "kv_b_proj")


def _shares_cache(attention: nn.Module) -> bool:
    return getattr(attention, "is_kv_shared_layer", False)


def _stem(name: str, attention: nn.Module, layout: Layout) -> str:
    keys = (layout.key_of(f"{name}.{leaf}.weight") for leaf, _ in attention.named_children())
    return next((key.rsplit(".", 2)[0] for key in keys if key), name)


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
