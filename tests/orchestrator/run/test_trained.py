"""What only trained weights show: that the correction brings a model closer to its original."""

import json
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

from orchestrator import quantize
from scripts.readback import load
from workers.compress import gptq

SAMPLE = Path(__file__).parents[3] / "configs/sample.jsonl"
pytestmark = pytest.mark.slow


def judge(real_model, folder, texts, max_length=512):
    """Return `kl(name, **options)`, which calibrates on two texts in three."""
    source = folder / "source"
    AutoModelForMaskedLM.from_pretrained(real_model, n_layers=2).save_pretrained(source)
    tokenizer = AutoTokenizer.from_pretrained(real_model)
    rows = tokenizer(texts, truncation=True, max_length=max_length).input_ids
    held_out = rows[::3]
    calibration = [row for row in rows if row not in held_out]

    @torch.no_grad()
    def log_probabilities(checkpoint):
        model = load(checkpoint)
        return torch.cat([model(torch.tensor([row])).logits[0] for row in held_out]).log_softmax(-1)

    original = log_probabilities(source)

    def kl(name, **options):
        out = folder / name
        quantize(source, out, calibration, scheme="W2A16", threads=1, quiet=True, **options)
        return (original.exp() * (original - log_probabilities(out))).sum(-1).mean().item()

    return kl


def test_the_move_against_drift_lowers_kl_on_held_out_text(real_model, tmp_path, monkeypatch):
    # Python's manual. On the few tokens of the sample, the gain is within the noise between CPUs.
    texts = [text[200:] for _, text in sorted(topics.items()) if len(text) > 600]
    kl = judge(real_model, tmp_path, texts, max_length=64)
    corrected = kl("corrected")
    assert corrected < 0.9 * kl("classic", correction=False)
    # The correction's other parts may lower KL too, and would hide a move that did nothing.
    monkeypatch.setattr(gptq, "STRENGTH", 0)
    assert corrected < 0.9 * kl("unmoved")


def test_the_other_parts_lower_kl_where_data_is_short(real_model, tmp_path, monkeypatch):
    texts = [
        row.get("text") or " ".join(turn["content"] for turn in row["messages"])
        for row in map(json.loads, SAMPLE.read_text().splitlines())
    ]
    kl = judge(real_model, tmp_path, texts)
    monkeypatch.setattr(gptq, "STRENGTH", 0)
    assert kl("unmoved") < 0.95 * kl("classic", correction=False)
