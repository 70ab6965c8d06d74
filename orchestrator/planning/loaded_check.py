"""Comparing a model in memory with the one that is rebuilt from its saved checkpoint.

A checkpoint holds a config and tensors, so any other change to a model would be lost in silence.
Neither model is run, and only one tensor of each kind is read, so this is cheap at any size.
"""

import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from workers.model.layout import Layout
from workers.model.pretrained import whole_value

# These libraries wrap and hook modules to move, unpack, compile or record them, and no more.
_HARMLESS = (
    *("accelerate", "compressed_tensors", "peft", "transformers", "workers.offload"),
    *("torch._dynamo", "torch.amp"),
)
_DECORATORS = ("torch", "kernels", "huggingface_hub", "contextlib", "typing_extensions")
_QUANTIZERS = ("compressed_tensors", "transformers.integrations")  # their configs describe them
_OF_QUANTIZATION = re.compile(r"weight(_\w+)?|\w+_(scale|zero_point)")
# Settings that leave an inference forward as it is, that the tensors' shapes cover, or that
# running the model changes.
_UNIMPORTANT = re.compile(
    r"_.*|.*(drop|cache|checkpointing|_token_id|_token_index|name_or_path|dtype|label).*"
    r"|training|inplace|layer_idx|padding_idx|vocab_size|num_embeddings|(in|out)_features"
    r"|original_max_seq_len|architectures|transformers_version|output_\w+s|quantization_config"
)
_MOST_COMPARED = 1 << 28  # bytes of a tensor whose values are read back


def differences(given: Any, rebuilt: Any, layout: Layout) -> Iterator[str]:
    """Describe each way in which `given` would compute something else than its checkpoint.

    Args:
        given: The user's model. It is only read.
        rebuilt: The skeleton that was built from the checkpoint that `given` was saved to.
        layout: That checkpoint's tensors, by the skeleton's names.
    """
    ours = dict(given.named_modules(remove_duplicate=False))
    theirs = dict(rebuilt.named_modules(remove_duplicate=False))
    seen_configs = set(map(id, _config_tree(given.config)))  # those are what was saved
    for name, module in ours.items():
        where = name or "the model"
        if _package(type(module)).startswith(_QUANTIZERS) and given.__dict__.get("hf_quantizer"):
            continue
        if (twin := theirs.get(name)) is None:
            if not _package(type(module)).startswith(_QUANTIZERS):
                yield f"{where} was added"
        elif not _is_same_class(type(module), type(twin)):
            yield f"{where} is a {type(module).__name__}, not a {type(twin).__name__}"
        else:
            yield from _changed_code(where, module, twin)
            yield from _changed_attributes(f"{name}." if name else "", module, twin, seen_configs)
            yield from _changed_tensors(f"{name}." if name else "", module, twin)
    yield from (f"{name} was removed" for name in theirs if name not in ours)
    yield from _changed_values(given, layout)


def settings_of(config: PreTrainedConfig) -> dict[str, Any]:
    """Return a config as plain JSON values, without those that loading and saving set."""

    def cleaned(settings: dict[str, Any]) -> dict[str, Any]:
        unwanted = ("_name_or_path", "dtype", "transformers_version", "quantization_config")
        return {key: value for key, value in settings.items() if key not in unwanted}

    return json.loads(json.dumps(config.to_dict(), default=str), object_hook=cleaned)


def _config_tree(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    yield config
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            yield from _config_tree(value)


def _is_same_class(ours: type, theirs: type) -> bool:
    """A subclass that only has its own constructor is the same, as all that it sets is compared."""
    for kind in ours.__mro__:
        if _class_name(kind) == _class_name(theirs):
            return True
        if any(not key.startswith("__") or key == "__call__" for key in vars(kind)):
            return False
    return False


def _class_name(kind: type) -> tuple[str, str]:
    """transformers imports a model's own code under a package that is named after its folder."""
    return re.sub(r"^transformers_modules\..*\.", "", kind.__module__), kind.__qualname__


def _package(code: Any) -> str:
    """Name the module that defines a class or a callable, whatever `functools.wraps` claims."""
    code = getattr(code, "__func__", code)
    if isinstance(code, partial):
        return _package(code.func)
    if hasattr(code, "__globals__"):
        return f"{code.__globals__.get('__name__')}."
    return f"{(code if isinstance(code, type) else type(code)).__module__}."


def _is_from(code: Any, packages: tuple[str, ...]) -> bool:
    return _package(code).startswith(tuple(f"{each}." for each in packages))


def _only_wraps(method: Any, own: Any, module: nn.Module, packages: tuple[str, ...]) -> bool:
    """Say whether `method` is the function `own`, inside nothing but these packages' wrappers."""
    while getattr(method, "__self__", module) is module:
        method = getattr(method, "__func__", method)
        if method is own:
            return True
        if not _is_from(method, packages):
            return False
        if not hasattr(method, "__wrapped__"):
            return own is None or not _is_from(method, ("transformers.models",))
        method = method.__wrapped__
    return not isinstance(method.__self__, nn.Module) and _is_from(method, packages)


def _changed_code(where: str, module: nn.Module, twin: nn.Module) -> Iterator[str]:
    kind = type(module)
    for key, method in vars(module).items():
        own = getattr(kind, key, None)
        is_replaced = callable(own) and key not in vars(twin) and "generat" not in key
        if is_replaced and not _only_wraps(method, own, module, _HARMLESS):
            yield f"{where} has a replaced {key}"
    is_stock = _is_from(kind, ("transformers", "torch"))
    if is_stock and not _only_wraps(kind.forward, None, module, _HARMLESS + _DECORATORS):
        yield f"{kind.__name__}.forward was patched"
    moving = vars(module).get("_hf_hook")
    hooks = [] if moving is None else [*getattr(moving, "hooks", [moving])]
    hooks += [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    built_in = [*twin._forward_pre_hooks.values(), *twin._forward_hooks.values()]
    names = set(map(_plain, built_in))
    if any(not _is_from(hook, _HARMLESS) and _plain(hook) not in names for hook in hooks):
        yield f"{where} has a hook"


def _plain(value: Any) -> Any:
    """Reduce an attribute to what can be compared between two models. Other objects are alike."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, partial):
        return _plain(value.func), _plain(value.args), _plain(sorted(value.keywords.items()))
    if callable(value):
        return getattr(value, "__qualname__", type(value).__qualname__)
    return ...


def _changed_attributes(
    prefix: str, module: nn.Module, twin: nn.Module, seen_configs: set[int]
) -> Iterator[str]:
    if "Drop" in type(module).__name__:
        return
    state = vars(module)
    kind = type(module)
    shadowed = {k: getattr(kind, k) for k in state if not callable(getattr(kind, k, callable))}
    for key, built in (shadowed | vars(twin)).items():
        if key not in state or _UNIMPORTANT.fullmatch(key) or isinstance(built, property):
            continue
        value = state[key]
        if isinstance(value, PreTrainedConfig) and isinstance(built, PreTrainedConfig):
            if id(value) not in seen_configs:
                seen_configs.add(id(value))
                ours, theirs = settings_of(value), settings_of(built)
                for name in sorted(ours.keys() & theirs.keys()):
                    if ours[name] != theirs[name] and not _UNIMPORTANT.fullmatch(name):
                        yield f"{prefix}{key}.{name} is {ours[name]!r}, not {theirs[name]!r}"
        elif isinstance(value, Tensor):  # where there was none, a forward has left it
            if isinstance(built, Tensor) and not _is_close(value, built):
                yield f"{prefix}{key} has other values"
            elif isinstance(built, int | float) and not _is_close(value, torch.tensor(built)):
                yield f"{prefix}{key} is not {built!r}"
        elif _plain(value) != _plain(built) and (built is not None or _plain(value) is not ...):
            yield f"{prefix}{key} is {value!r}, not {built!r}"


def _changed_tensors(prefix: str, module: nn.Module, twin: nn.Module) -> Iterator[str]:
    ours, theirs = (
        dict(each.named_parameters(recurse=False, remove_duplicate=False))
        | dict(each.named_buffers(recurse=False, remove_duplicate=False))
        for each in (module, twin)
    )
    is_quantized = "quantization_scheme" in vars(module)
    # These kinds of rotary embedding compute their table again when a long row comes.
    is_stretched = re.search("dynamic|longrope", str(vars(module).get("rope_type")))
    for key in sorted(ours.keys() | theirs.keys()):
        if (is_quantized and _OF_QUANTIZATION.fullmatch(key)) or "cache" in key:
            continue
        if key not in theirs or key not in ours:
            yield f"{prefix}{key} was {'added' if key in ours else 'removed'}"
        elif key in twin._non_persistent_buffers_set:
            is_current = is_stretched and "original" not in key
            if not is_current and not _is_close(ours[key], theirs[key]):
                yield f"{prefix}{key} has other values than its config gives"
        elif ours[key].shape != theirs[key].shape:
            yield (
                f"{prefix}{key} has shape {tuple(ours[key].shape)}, and its config gives "
                f"{tuple(theirs[key].shape)}"
            )


def _is_close(ours: Tensor, theirs: Tensor) -> bool:
    """Compare a table that the model computes, which a cast to bfloat16 may have rounded."""
    if ours.is_meta or theirs.is_meta:
        return True
    if ours.shape != theirs.shape:
        return False
    return torch.allclose(ours.cpu().float(), theirs.float(), 2**-7, 1e-7, equal_nan=True)


def _changed_values(given: Any, layout: Layout) -> Iterator[str]:
    """Read back one tensor of each kind, since a faulty conversion spoils all of a kind alike."""
    kinds: dict[str, tuple[str, Tensor]] = {}
    for name, parameter in given.named_parameters(remove_duplicate=False):
        kinds.setdefault(re.sub(r"\.\d+\.", ".", name), (name, parameter))
    for name, parameter in kinds.values():
        if name not in layout.shapes:
            continue
        if name not in layout.origins:
            yield f"{name} is not in the checkpoint that transformers saves"
        elif parameter.element_size() > 1 and parameter.nbytes <= _MOST_COMPARED:
            value = whole_value(given, name, parameter)
            stored = layout.read(name).to(value.dtype)
            if stored.shape != value.shape or not torch.allclose(stored, value, 0, 0, True):
                yield f"{name} comes back from the checkpoint with other values"
