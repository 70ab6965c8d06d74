"""A model's structure with its parameters on the meta device."""

import re
from collections.abc import Callable
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from workers.errors import InputError, first_line
from workers.model.gpu_kernels import choose_kernels_by_device
from workers.storage.checkpoint import TRANSFORMERS_WEIGHTS, Checkpoint

_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModel")
_STANDS_IN = "_shardline_stands_in"


def build_skeleton(checkpoint: Checkpoint, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """Buffers that the checkpoint does not hold, such as rotary tables, are real."""
    try:
        with init_empty_weights(include_buffers=False), _UntouchedExperts():
            model = _build(checkpoint, dtype, trust_remote_code)
    except InputError:
        raise
    except Exception as error:  # whatever the model's own code raises about its config
        raise InputError(
            f"transformers cannot build the model in {checkpoint.folder}: {error!r}"
        ) from error
    choose_kernels_by_device(model)
    exact = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
    for name, parameter in model.named_parameters():
        if any(re.search(pattern, name) for pattern in exact):
            parameter.data = parameter.data.float()
    return model.eval().requires_grad_(False)


def stand_in_notice(model: Any) -> str | None:
    """Says why, if a class of transformers was built in place of the model's own."""
    reason = getattr(model, _STANDS_IN, None)
    return reason and f"{reason}, so transformers' {type(model).__name__} is used"


def _build(checkpoint: Checkpoint, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """By the model's own code if that is trusted and works, else by its type, else by its class."""
    settings = checkpoint.config
    kind = settings.get("model_type")
    named = _named_class(settings.get("architectures"))
    has_code = bool(settings.get("auto_map"))
    reason = None
    if has_code and trust_remote_code:
        try:
            return _from_own_code(checkpoint, dtype)
        except Exception as error:  # bundled code is often for an older transformers
            if named is None:
                raise
            reason = f"the model's own code fails ({first_line(error)})"
    if kind in CONFIG_MAPPING:
        config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    elif named is not None:
        reason = reason or f"transformers does not know the model type {kind!r}"
        values, _ = named.config_class.get_config_dict(checkpoint.folder)
        # transformers looks up its conversions of tensor names by the type.
        config = named.config_class.from_dict(
            values | {"model_type": named.config_class.model_type}
        )
    elif has_code:
        raise InputError(
            f"{checkpoint.folder} needs its own Python code; read that code, then pass "
            "--trust-remote-code"
        )
    else:
        version = transformers.__version__
        raise InputError(f"transformers {version} does not know the model type {kind!r}")
    model = _from_built_in(_as_viewed(config, checkpoint), dtype)
    setattr(model, _STANDS_IN, reason)
    return model


def _from_own_code(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=True)
    config = _as_viewed(config, checkpoint)
    custom = next((name for name in _AUTO_CLASSES if name in checkpoint.config["auto_map"]), None)
    if custom is None:
        return _from_built_in(config, dtype)
    _unquantize(config)
    return getattr(transformers, custom).from_config(config, dtype=dtype, trust_remote_code=True)


def _as_viewed(config: Any, checkpoint: Checkpoint) -> Any:
    """With fewer experts it is made again, as other settings may be derived from their count."""
    if checkpoint.kept is None:
        return config
    values, _ = config.get_config_dict(checkpoint.folder)
    values = checkpoint.kept.config(values) | {"model_type": config.model_type}
    return type(config).from_dict(values, name_or_path=config.name_or_path)


def _from_built_in(config: Any, dtype: torch.dtype) -> Any:
    _unquantize(config)
    model_class = _named_class(config.architectures) or _usual_class(config)
    if model_class.config_class is type(config.get_text_config()):
        config = config.get_text_config()
    return model_class._from_config(config, dtype=dtype)


def _unquantize(config: Any) -> None:
    for key in ("quantization_config", TRANSFORMERS_WEIGHTS):
        vars(config).pop(key, None)


def _named_class(architectures: list[str] | None) -> Any:
    for name in architectures or ():
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, nn.Module):
            return found
    return None


def _usual_class(config: Any) -> Any:
    for mapping in (
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING,
    ):
        if type(config) in mapping:
            return mapping[type(config)]
    raise InputError(f"transformers has no language model class for {config.model_type!r}")


class _UntouchedExperts(TorchFunctionMode):
    """Some models fill their stacked experts, tens of gigabytes, before making them parameters."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.zeros, torch.randn, torch.empty):
            shape = func(*args, **{**(kwargs or {}), "device": "meta"})
            if shape.ndim == 3 and shape.numel() > 1 << 26:
                return shape
        return func(*args, **(kwargs or {}))
