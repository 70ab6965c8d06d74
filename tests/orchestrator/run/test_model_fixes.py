"""Unfinished runs from before the fixes to routing, float32 layers and cache scales."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from orchestrator.run import fingerprint
from scripts.tiny import save_tiny

CACHE = {"scheme": "FP8_DYNAMIC", "kv_cache": "fp8"}


@pytest.mark.parametrize(
    ("family", "settings", "bias", "options", "fix"),
    [
        ("deepseek_v3", {"layers": 2}, 40.01, {}, None),  # coarser routing spoils no block
        ("deepseek_v3", {"layers": 2}, 0.0, CACHE, "cache-as-served"),
        ("gemma4_text", {}, 0.0, CACHE, "cache-as-served"),
        ("deepseek_v32", {"layers": 2, "index_n_heads": 8}, 0.0, {}, "float32-layers"),
    ],
)
def test_only_blocks_that_a_fix_changes_are_done_again(
    run, tmp_path, monkeypatch, family, settings, bias, options, fix
):
    source = save_tiny(family, tmp_path / "source", **settings)
    tensors = {k: v.clone() for k, v in load_file(source / "model.safetensors").items()}
    tensors |= {key: torch.full((4,), bias) for key in tensors if "e_score_correction" in key}
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    job = {"out": tmp_path / "out", "schedule": "pipeline", "max_blocks": 1, **options}
    with monkeypatch.context() as earlier:
        earlier.setattr(fingerprint, "FIXES", [])
        run(source, **job)
    _, report = run(source, **job)
    assert report["resumed_blocks"] == (fix is None)
    assert fix is None or any(fix in notice for notice in report["notices"])
