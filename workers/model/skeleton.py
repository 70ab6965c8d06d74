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

from workers.errors import InputError
from workers.model.gpu_kernels import choose_kernels_by_device
from workers.storage.checkpoint import Checkpoint

_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModel")


def build_skeleton(checkpoint: Checkpoint, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """Buffers that the checkpoint does not hold, such as rotary tables, are real."""
    settings = checkpoint.config
    custom = next((name for name in _AUTO_CLASSES if name in settings.get("auto_map", {})), None)
    known = settings.get("model_type") in CONFIG_MAPPING
    if not known and not trust_remote_code and settings.get("auto_map"):
        raise InputError(
            f"{checkpoint.folder} needs its own Python code; read that code, then pass "
            "--trust-remote-code"
        )
    if not known and not settings.get("auto_map"):
        raise InputError(
            f"transformers {transformers.__version__} does not know the model type "
            f"{settings.get('model_type')!r}"
        )
    try:
        config = transformers.AutoConfig.from_pretrained(
            checkpoint.folder, trust_remote_code=trust_remote_code
        )
        vars(config).pop("quantization_config", None)
        with init_empty_weights(include_buffers=False), _UntouchedExperts():
            if custom and trust_remote_code:
                auto = getattr(transformers, custom)
                model = auto.from_config(config, dtype=dtype, trust_remote_code=True)
            else:
                model_class = _model_class(config)
                if model_class.config_class is type(config.get_text_config()):
                    config = config.get_text_config()
                model = model_class._from_config(config, dtype=dtype)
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


def _model_class(config: Any) -> Any:
    for name in config.architectures or ():
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, nn.Module):
            return found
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
