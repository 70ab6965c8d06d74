"""Refusing a source that would be read wrongly, with no error to show it."""

import re
from collections import defaultdict
from typing import Any

from orchestrator.planning.unindexed import LORA_WEIGHT
from workers.errors import InputError, some
from workers.model.layout import Layout
from workers.model.skeleton import ignored_tensors, stand_in_notice
from workers.storage.checkpoint import Checkpoint
from workers.storage.decode import DecodedTensor

# Trained matrices have a root mean square of about 0.001 to 1. Scales that are inverted, left out
# or taken in the wrong encoding move it by a factor of thousands.
_SENSIBLE = (1e-7, 30.0)
_SAMPLES = 3


def check_source(model: Any, layout: Layout) -> None:
    checkpoint = layout.checkpoint
    unused = ignored_tensors(layout)
    if lora := [key for key in unused if LORA_WEIGHT.search(key)]:
        raise InputError(
            f"{checkpoint.folder} holds LoRA weights that were never merged: {some(lora, 2)}. "
            "Load it with PEFT, and save what merge_and_unload() returns into a new folder"
        )
    if (notice := stand_in_notice(model)) and (misfits := _misfits(model, layout, unused)):
        raise InputError(
            f"{notice}, but that class does not fit the tensors {some(misfits)}. The model needs "
            "its own code, in a version that runs: read it, then pass --trust-remote-code"
        )
    _refuse_senseless_values(checkpoint)


def _misfits(model: Any, layout: Layout, unused: list[str]) -> list[str]:
    """Tensors that the class lacks, or has no use for, within its blocks' depth."""
    dropped = model._keys_to_ignore_on_load_unexpected or ()
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", 0)

    def is_spare(key: str) -> bool:
        layer = re.search(r"layers\.(\d+)\.", key)
        is_beyond = layer is not None and int(layer[1]) >= depth
        return is_beyond or any(re.search(pattern, key) for pattern in dropped)

    absent = [name for name, _ in model.named_parameters() if name not in layout.origins]
    return absent + [key for key in unused if not is_spare(key)]


def _refuse_senseless_values(checkpoint: Checkpoint) -> None:
    """A misreading hits all matrices of one encoding, so a few small ones of each are decoded."""
    encodings = defaultdict(list)
    for name, tensor in checkpoint.decoded.items():
        if len(tensor.parts) > 1:  # else it is only some experts of a plain tensor
            encodings[tuple(part.dtype for part in tensor.parts)].append(name)
    low, high = _SENSIBLE
    for names in encodings.values():
        least = min(checkpoint.decoded[name].numel for name in names)
        small = [name for name in names if checkpoint.decoded[name].numel == least]
        sampled = small[:: -(-len(small) // _SAMPLES)]
        sizes = (_root_mean_square(checkpoint.decoded[name]) for name in sampled)
        if all(size > high or 0 < size < low for size in sizes):
            tensor = checkpoint.decoded[sampled[0]]
            parts = ", ".join(f"{part.name} ({part.dtype})" for part in tensor.parts)
            raise InputError(
                f"{sampled[0]} decodes to values of about {_root_mean_square(tensor):.2g}, which "
                f"no trained model has: {parts} do not mean what the config's "
                "quantization_config says. Start from the unquantized model"
            )


def _root_mean_square(tensor: DecodedTensor) -> float:
    values = tensor.read(range(1) if len(tensor.shape) == 3 else None)
    return float(values.double().square().mean().sqrt())
