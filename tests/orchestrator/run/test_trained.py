"""What only trained weights show: that the correction brings a model closer to its original."""

import json
from pathlib import Path

import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

from orchestrator import quantize
from scripts.readback import load
from workers.compress import gptq

SAMPLE = Path(__file__).parents[3] / "configs/sample.jsonl"


def test_the_correction_lowers_kl_on_held_out_text(real_model, tmp_path, monkeypatch):
    source = tmp_path / "source"
    AutoModelForMaskedLM.from_pretrained(real_model, n_layers=2).save_pretrained(source)
    tokenizer = AutoTokenizer.from_pretrained(real_model)
    texts = [
        row.get("text") or " ".join(turn["content"] for turn in row["messages"])
        for row in map(json.loads, SAMPLE.read_text().splitlines())
    ]
    rows = tokenizer(texts).input_ids
    held_out = rows[::3]
    calibration = [row for row in rows if row not in held_out]

    @torch.no_grad()
    def log_probabilities(folder):
        model = load(folder)
        return torch.cat([model(torch.tensor([row])).logits[0] for row in held_out]).log_softmax(-1)

    original = log_probabilities(source)

    def kl(name, **options):
        out = tmp_path / name
        quantize(source, out, calibration, scheme="W2A16", threads=1, quiet=True, **options)
        return (original.exp() * (original - log_probabilities(out))).sum(-1).mean().item()

    corrected = kl("corrected")
    classic = kl("classic", correction=False)
    # The correction's other parts lower KL too, and would hide a move that did nothing.
    monkeypatch.setattr(gptq, "STRENGTH", 0)
    unmoved = kl("unmoved")
    assert corrected < 0.95 * unmoved
    assert unmoved < 0.95 * classic
