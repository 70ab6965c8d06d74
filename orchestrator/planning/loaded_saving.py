"""Writing a model in memory as a checkpoint, in the form of the one that it was loaded from.

transformers drops what a model class does not build, such as multi-token prediction, and saves some
tensors under other names than it read. Servers need both, so they are taken from the origin.
"""

import copy
import json
import re
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.quantization import QuantizationConfig, QuantizationStatus
from compressed_tensors.quantization.lifecycle.forward import forward_quantize
from torch import Tensor
from transformers import GenerationConfig
from transformers.dynamic_module_utils import custom_object_save

from orchestrator.planning.loaded_check import settings_of
from orchestrator.planning.model_info import ModelInfo
from workers.errors import InputError, first_line, is_disk_full, size, some
from workers.model.mtp import DECLARES_MTP, mtp_keys
from workers.model.pretrained import entries_in_layout, save_generation_config, whole_value
from workers.offload.placeholder import is_valueless
from workers.offload.saving import Entry, band_rows, write_checkpoint
from workers.runtime.tensor_info import TensorInfo
from workers.storage.decode import DecodedTensor
from workers.storage.headers import INDEX, StoredTensor, read_folder, read_header, read_json

_SHARD_BYTES = 5 * 10**9  # a shard that transformers writes passes through host memory
_OF_BLOCKS = re.compile(r".*(hidden_layers|hidden_size|intermediate_size|experts|heads|head_dim)")


@torch.no_grad()
def save_loaded(model: Any, origin: ModelInfo | None, folder: Path) -> list[str]:
    """Write a model's config and tensors into `folder`, and leave the model as it is.

    `origin` is the checkpoint that it was loaded from, if that can be read. Returns notices.
    """
    extras = _extra_entries(model, origin) if origin else []
    needed = sum(each.nbytes for each in model.parameters()) + sum(e.info.nbytes for e in extras)
    if needed > (free := shutil.disk_usage(folder.parent).free):
        raise InputError(
            f"the loaded model is saved for the workers, which takes {size(needed)}, and "
            f"{folder.parent.parent} has {size(free)} free; give scratch_dir= a larger disk"
        )
    try:
        if not (origin and _save_as_origin(model, origin, extras, folder)):
            _save_by_transformers(model, folder)
            _add_shards(extras, folder)
        save_generation_config(model, folder)
    except InputError:
        raise
    except Exception as error:  # transformers and safetensors raise what they like
        advice = "; give scratch_dir= a larger disk" if is_disk_full(error) else ""
        raise InputError(f"cannot save the loaded model: {first_line(error)}{advice}") from error
    lost = origin.unused_tensors - {each.name for each in extras} if origin else set()
    notices = []
    if origin and (others := sorted(lost - mtp_keys(lost))):
        notices.append(
            f"these tensors of {origin.source.name} are left out, as the loaded model has another "
            f"class or shape: {some(others)}"
        )
    if (origin is None or mtp_keys(lost)) and _undeclare_mtp(folder):
        why = (
            "its checkpoint cannot be read" if origin is None else "those of its origin do not fit"
        )
        notices.append(
            f"the loaded model has no multi-token prediction layers, and {why}, so the config now "
            "declares none"
        )
    return notices


def _extra_entries(model: Any, origin: ModelInfo) -> list[Entry]:
    """List the origin's tensors that no loaded model has, as far as they still go with this one."""
    now, then = (settings_of(each.config.get_text_config()) for each in (model, origin.model))
    if any(now.get(key) != then[key] for key in then if _OF_BLOCKS.fullmatch(key)):
        return []
    keys = origin.unused_tensors
    if not _is_same_class(model, origin):
        keys = mtp_keys(keys) if model.can_generate() else set()
    tensors = {key: origin.checkpoint.tensors[key] for key in sorted(keys)}
    is_resized = now.get("vocab_size") != then.get("vocab_size")
    if is_resized and any(re.search(r"(embed\w*|head)\.weight$", key) for key in tensors):
        return []
    return [
        Entry(key, TensorInfo(each.shape, each.dtype), partial(_bands, each))
        for key, each in tensors.items()
    ]


def _bands(tensor: StoredTensor | DecodedTensor) -> Iterator[Tensor]:
    is_matrix_of_codes = isinstance(tensor, DecodedTensor) and len(tensor.shape) < 3
    return map(tensor.read, [None] if is_matrix_of_codes else band_rows(tensor))


def _is_same_class(model: Any, origin: ModelInfo) -> bool:
    return type(model).__name__ == type(origin.model).__name__


def _save_as_origin(model: Any, origin: ModelInfo, extras: list[Entry], folder: Path) -> bool:
    """Write a dense model under its origin's names, and say whether that was possible."""
    is_quantized = vars(model).get("hf_quantizer") or _quantized_modules(model)
    if is_quantized or not _is_same_class(model, origin):
        return False
    if (entries := entries_in_layout(model, origin.layout)) is None:
        return False
    write_checkpoint([*entries, *extras], folder, _SHARD_BYTES)
    is_unchanged = settings_of(model.config) == settings_of(origin.model.config)
    if is_unchanged and model.dtype == origin.checkpoint.dtype:
        _write_json(folder / "config.json", origin.checkpoint.config)
    else:
        config = copy.deepcopy(model.config)
        vars(config).pop("quantization_config", None)
        config.dtype = model.dtype
        config.architectures = [type(model).__name__]
        if model.is_remote_code():
            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
    return True


def _save_by_transformers(model: Any, folder: Path) -> None:
    view: Any = copy.copy(model)  # saving writes to the config
    vars(view).update(config=copy.deepcopy(model.config), generation_config=GenerationConfig())
    if any(map(is_valueless, model.parameters())):
        view.hf_device_map = {"": "cpu"}  # so that transformers asks accelerate for the values
    quantized = _quantized_modules(model)
    state = None
    if quantized and not any(m.quantization_status == "compressed" for m in quantized.values()):
        view.hf_quantizer = None
        view.config.quantization_config, state = _unpacked(model, quantized)
    elif not quantized and not vars(model).get("hf_quantizer"):
        vars(view.config).pop("quantization_config", None)
    if quantized or not vars(model).get("hf_quantizer"):
        # What was decoded on loading cannot be encoded again, so the family's usual names are used.
        conversions = vars(model).get("_weight_conversions") or ()
        steps = (step for each in conversions for step in getattr(each, "operations", ()))
        if any(type(step).__module__.startswith("transformers.integrations") for step in steps):
            view._weight_conversions = None
    type(model).save_pretrained(view, folder, state_dict=state, max_shard_size=_SHARD_BYTES)


def _quantized_modules(model: Any) -> dict[str, Any]:
    """Find the modules that compressed-tensors has set up."""
    return {name: m for name, m in model.named_modules() if "quantization_scheme" in vars(m)}


def _unpacked(model: Any, quantized: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Describe a model whose weights are not packed, such as an export after its first forward.

    In the `dense` format the weights are used as they are, and activations are still rounded.
    """
    settings = QuantizationConfig.from_pretrained(model).model_dump(mode="json")
    settings.update(format="dense", quantization_status="frozen")
    for group in settings["config_groups"].values():
        group["format"] = "dense"
    state = model.state_dict()
    for name, module in quantized.items():
        args = module.quantization_scheme.weights
        if not getattr(module, "quantization_enabled", True):
            state.pop(f"{name}.weight_scale", None)
        elif args and module.quantization_status < QuantizationStatus.COMPRESSED:
            # Such a module rounds its weight in every forward.
            weight = whole_value(model, f"{name}.weight", module.weight).to(
                module.weight_scale.device
            )
            if not torch.equal(rounded := forward_quantize(module, weight, "weight", args), weight):
                state[f"{name}.weight"] = rounded.cpu()
    return settings, state


def _add_shards(entries: list[Entry], folder: Path) -> None:
    """Write further tensors beside a saved model, and index them with the others."""
    if not entries:
        return
    write_checkpoint(entries, more := folder / "more", _SHARD_BYTES)
    files: dict[str, str] = {}
    for at, path in enumerate(sorted([*folder.glob("*.safetensors"), *more.glob("*.safetensors")])):
        shard = path.rename(folder / f"model-part-{at + 1}.safetensors")
        files |= dict.fromkeys(read_header(shard), shard.name)
    shutil.rmtree(more)
    _write_json(folder / INDEX, {"metadata": {}, "weight_map": files})


def _undeclare_mtp(folder: Path) -> bool:
    """Make a config that declares multi-token prediction without its tensors declare none."""

    def undeclared(settings: dict[str, Any]) -> dict[str, Any]:
        return {
            key: type(value)() if DECLARES_MTP.fullmatch(key) and isinstance(value, int) else value
            for key, value in settings.items()
        }

    before = read_json(folder / "config.json")
    after = json.loads(json.dumps(before), object_hook=undeclared)
    if json.dumps(after) == json.dumps(before) or mtp_keys(read_folder(folder)):
        return False
    _write_json(folder / "config.json", after)
    return True


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
