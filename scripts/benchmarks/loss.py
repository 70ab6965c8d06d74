"""The loss of exports as stock transformers reads them, with none of Shardline's code."""

import itertools
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F
from transformers import AutoTokenizer

from scripts.readback import load

_MIXTRAL_NAMES = {".gate_proj.": ".w1.", ".up_proj.": ".w3.", ".down_proj.": ".w2."}


@torch.no_grad()
def mean_kl(
    original: Path, exports: list[Path], text: Path, samples: int, length: int
) -> list[float]:
    """KL from the original to each export, per predicted token of the first rows."""
    tokenizer = AutoTokenizer.from_pretrained(original)
    with text.open(encoding="utf-8") as lines:
        rows = [json.loads(line)["text"] for line in itertools.islice(lines, samples)]
    models = [load(folder) for folder in (original, *exports)]
    totals, tokens = torch.zeros(len(exports), dtype=torch.float64), 0
    for row in rows:
        ids = tokenizer(row, truncation=True, max_length=length, return_tensors="pt").input_ids
        chances = (m(ids, use_cache=False).logits[0, :-1].log_softmax(-1) for m in models)
        wanted = next(chances)
        totals += torch.stack(
            [F.kl_div(each, wanted, reduction="sum", log_target=True) for each in chances]
        )
        tokens += len(wanted)
    return (totals / tokens).tolist()


def name_experts_as_mixtral(export: Path) -> None:
    """transformers would leave the experts of the peer's Mixtral export random."""
    if json.loads((export / "config.json").read_text())["model_type"] != "mixtral":
        return
    file, tensors = export / "model.safetensors", {}
    for key, tensor in load_file(file).items():
        for old, new in _MIXTRAL_NAMES.items():
            key = key.replace(old, new)
        tensors[key] = tensor.clone()
    save_file(tensors, file, {"format": "pt"})
