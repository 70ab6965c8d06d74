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


def attention_stems(module: nn.Module, prefix: str, layout: Layout) -> dict[str, str]:
    """The attention modules that loaders give cache scales, and their names in the checkpoint."""
    stems = {}
    for name, each in module.named_modules(prefix=prefix):
        if is_cached_attention_module(each):
            keys = (layout.key_of(f"{name}.{leaf}.weight") for leaf, _ in each.named_children())
            stems[name] = next((key.rsplit(".", 2)[0] for key in keys if key), name)
    return stems


def through_cache(attention: nn.Module, see: See) -> RemovableHandle:
    """Pass the module's keys and values through `see`, after their rotation, as a cache would."""
    names = list(inspect.signature(type(attention).forward).parameters)[1:]
    argument = "past_key_values" if "past_key_values" in names else "past_key_value"

    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        at = names.index(argument) if argument in names else len(args)
        if at < len(args):
            return (*args[:at], _Cache(see), *args[at + 1 :]), kwargs
        return args, {**kwargs, argument: _Cache(see)}

    return attention.register_forward_pre_hook(hook, with_kwargs=True)


@dataclass(eq=False)
class _Cache:
    """The part of transformers' cache interface that attention calls. It stores nothing."""

    see: See

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return 0

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self.see("k", keys), self.see("v", values)
