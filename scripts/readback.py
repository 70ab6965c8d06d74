"""Judging an export without Shardline's own code: an independent decode, and stock transformers."""

import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

_FARTHEST = 0.45  # relative distance of a 4-bit matrix from its source; a wrong one is past 1


class WrongExport(Exception):
    pass


def read_tensors(folder: Path) -> dict[str, Tensor]:
    return {
        k: v for file in sorted(folder.glob("*.safetensors")) for k, v in load_file(file).items()
    }


def unpack_bits(words: Tensor, bits: int, length: int) -> Tensor:
    """Signed integers from the last dimension of int32 words, lowest bits first."""
    fields = (words.unsqueeze(-1) >> torch.arange(0, 32, bits)) & (2**bits - 1)
    return fields.flatten(-2)[..., :length] - 2 ** (bits - 1)


def decode(folder: Path) -> dict[str, Tensor]:
    """The export's tensors, with each quantized matrix as a float32 `weight`."""
    tensors = read_tensors(folder)
    config = json.loads((folder / "config.json").read_text()).get("quantization_config")
    if config is None or config["format"] == "dense":
        return {k: v for k, v in tensors.items() if not k.endswith(("_scale", "_zero_point"))}
    bits = next(iter(config["config_groups"].values()))["weights"]["num_bits"]
    for stem in [
        key.removesuffix(".weight_scale") for key in tensors if key.endswith(".weight_scale")
    ]:
        scale = tensors.pop(f"{stem}.weight_scale").float()
        if f"{stem}.weight_packed" in tensors:
            columns = int(tensors.pop(f"{stem}.weight_shape")[1])
            steps = unpack_bits(tensors.pop(f"{stem}.weight_packed"), bits, columns).float()
        else:
            steps = tensors[f"{stem}.weight"].float()
        width = steps.shape[1] // scale.shape[1]
        if (zero := tensors.pop(f"{stem}.weight_zero_point", None)) is not None:
            steps -= unpack_bits(zero.T, bits, len(steps)).T.repeat_interleave(width, 1)
        tensors[f"{stem}.weight"] = steps * scale.repeat_interleave(width, 1)
    return tensors


def distance(a: Tensor, b: Tensor) -> float:
    return float((a.float() - b.float()).norm() / b.float().norm().clamp(min=1e-20))


def in_source_layout(export: Path, source: Path) -> dict[str, Tensor]:
    """The decoded export under the source's names. Every tensor must be near the source's."""
    decoded, original = decode(export), read_tensors(source)
    experts = {key: decoded.pop(key) for key in list(decoded) if key not in original}
    for key in [key for key in original if key not in decoded]:
        decoded[key] = _restack(key, original[key], experts)
    if experts:
        raise WrongExport(f"the source has nothing like {next(iter(experts))}")
    for key, value in original.items():
        if decoded[key].shape != value.shape or not distance(decoded[key], value) <= _FARTHEST:
            raise WrongExport(f"{key} is far from the source's")
    return decoded


def _restack(key: str, stacked: Tensor, experts: dict[str, Tensor]) -> Tensor:
    """Of the ways to stack per-expert matrices, the one that is nearest the source's."""
    kind = "bias" if key.endswith("bias") else "weight"
    down = re.search(r"down|output|fc2", key.removesuffix(".weight").rpartition(".")[2])
    parent = key.removesuffix(".weight").rpartition(".")[0].removesuffix(".experts")
    parts = []
    for names in [("down_proj", "w2")] if down else [("gate_proj", "w1"), ("up_proj", "w3")]:
        for name in names:
            keys = [f"{parent}.experts.{at}.{name}.{kind}" for at in range(len(stacked))]
            if keys[0] in experts:
                parts.append(torch.stack([experts.pop(each) for each in keys]))
    if not parts:
        raise WrongExport(f"the export has lost {key}")
    layouts = [torch.cat(parts, 1), torch.stack(parts, 2).flatten(1, 2)]
    layouts += [layout.mT for layout in layouts if layout.ndim == 3]
    fitting = [layout for layout in layouts if layout.shape == stacked.shape]
    return min(fitting, key=lambda layout: distance(layout, stacked)).contiguous()


def load(folder: Path, **options: Any) -> Any:
    """The model as stock transformers reads it, which must use every tensor and lack none."""
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    model, info = getattr(transformers, name).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    for kind in ("missing_keys", "unexpected_keys", "mismatched_keys"):
        if info[kind]:
            raise WrongExport(f"transformers reports {kind}: {sorted(info[kind])[:2]}")
    return model.eval()


@torch.no_grad()
def logits(model: Any) -> Tensor:
    ids = torch.randint(3, 200, (2, 20), generator=torch.Generator().manual_seed(1))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits


def check_export(export: Path, source: Path, in_transformers: bool = True) -> None:
    """The decode is near the source, and stock transformers computes with just those values."""
    decoded = in_source_layout(export, source)
    if not in_transformers:
        return
    with tempfile.TemporaryDirectory() as name:
        shutil.copy(source / "config.json", name)
        save_file(decoded, Path(name) / "model.safetensors", {"format": "pt"})
        expected = logits(load(Path(name)))
    gap = distance(logits(load(export)), expected)
    if not gap < 1e-4:
        raise WrongExport(f"transformers' logits differ from the decoded model's by {gap:.2g}")
