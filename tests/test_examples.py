import runpy
import sys
from pathlib import Path

import torch

from scripts.readback import check_export, decode, distance, load, read_tensors

EXAMPLES = Path(__file__).parent.parent / "examples"
UP = "model.layers.3.mlp.up_proj.weight"


def run_example(monkeypatch, name, *args):
    monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_pruning_zeroes_half_of_each_row(cluster, monkeypatch, tiny, rows_file, tmp_path):
    out = tmp_path / "out"
    run_example(monkeypatch, "prune_by_activation.py", tiny(), rows_file, out, "--workers", 2)
    pruned, source = load(out).state_dict()[UP], read_tensors(tiny())[UP]
    assert (pruned == 0).sum(1).tolist() == [32] * 128
    assert torch.equal(pruned[pruned != 0], source[pruned != 0])


def test_a_method_of_ones_own_is_saved_packed(cluster, monkeypatch, tiny, rows_file, tmp_path):
    out = tmp_path / "out"
    run_example(monkeypatch, "own_method.py", tiny(), rows_file, out)
    assert len((EXAMPLES / "own_method.py").read_text().splitlines()) < 40
    assert read_tensors(out)[f"{UP}_packed"].shape == (128, 8)
    check_export(out, tiny())
    source = read_tensors(tiny())[UP].unflatten(1, (-1, 32))
    scales = source.abs().amax(2, keepdim=True) / 7
    unclipped = (source / scales).round() * scales
    assert 0 < distance(decode(out)[UP].view_as(source), source) < distance(unclipped, source)


def test_the_gathered_state_dict_loads_into_the_plain_model(monkeypatch, tiny, tmp_path):
    source = tiny(tie_word_embeddings=True)
    run_example(monkeypatch, "gather_state_dict.py", source, tmp_path / "weights.pt")
    model, before = load(source), read_tensors(source)[UP]
    model.load_state_dict(torch.load(tmp_path / "weights.pt"))
    limit = 3 * float(before.std())
    assert before.abs().max() > limit
    assert torch.equal(model.state_dict()[UP], before.clamp(-limit, limit))
