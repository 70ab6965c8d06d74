"""Families whose rows, devices, experts or matrices have a form of their own."""

import json
import re

import pytest
import torch
import transformers

from orchestrator import InputError, ShardedModel, evaluate
from scripts.readback import check_export, decode, distance, in_float32, load, logits
from scripts.tiny import tiny_model, tiny_settings, token_rows
from workers.offload import offloaded_dispatch, remove_dispatch

ROWS = token_rows([32] * 4)
SMALL = {"data": ROWS, "group_size": 16}
IDENTITY = re.compile(r"\.experts\.[45]\.")


def test_a_model_that_moves_to_its_own_device_is_quantized(run, tiny):
    source = tiny("idefics3", layers=2)
    check_export(run(source, **SMALL)[0], source)


@pytest.mark.parametrize("family", ["idefics3", "smolvlm"])
@torch.no_grad()
def test_a_dispatched_models_device_is_where_it_runs(family):
    model = tiny_model(family, layers=1)
    ids = torch.tensor(ROWS[:1])
    ids[0, 1:5] = model.config.image_token_id
    inputs = {"input_ids": ids, "pixel_values": torch.ones(1, 1, 3, 32, 32)}
    expected = model(**inputs).logits
    offloaded_dispatch(model, "cpu")
    assert next(model.parameters()).is_meta and model.device == torch.device("cpu")
    torch.testing.assert_close(model(**inputs).logits, expected)
    assert remove_dispatch(model).to("meta").device == torch.device("meta")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("xlm-roberta", {"max_position_embeddings": 34}),
        ("mpnet", {"max_position_embeddings": 34}),
        ("bert", {"max_position_embeddings": 32}),
        ("mpt", {"max_seq_len": 32}),
        ("qwen3", {"max_position_embeddings": 32, "pad_token_id": None}),
    ],
)
@torch.no_grad()
def test_a_classifier_gets_the_longest_rows_that_it_runs(run, tmp_path, family, settings):
    kind = transformers.CONFIG_MAPPING[family]
    config = kind(**tiny_settings(kind, 1) | {"is_decoder": False} | settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(tmp_path / "source")
    out, report = run(tmp_path / "source", data=token_rows([50] * 4), scheme="W8A16")
    assert {module["tokens"] for module in report["modules"]} == {4 * 32}
    ids = torch.tensor(ROWS[:1])
    assert distance(load(out)(ids).logits, model(ids).logits) < 0.05


def test_gate_and_up_that_are_stacked_apart(run, tiny):
    source = tiny("step3p7")
    out, _ = run(source, **SMALL)
    check_export(out, source, in_transformers=False)
    assert "model.layers.3.moe.experts.0.up_proj.weight" in decode(out)  # as vLLM names it
    assert 0 < evaluate(source, out, ROWS, threads=1, quiet=True)["kl"] < 0.01
    dense, _ = run(source, data=None, method="rtn", group_size=16, ignore=[r"re:.*\.experts"])
    config = json.loads((dense / "config.json").read_text())
    assert "model.layers.3.moe.experts" in config["quantization_config"]["ignore"]


def test_matrices_that_loading_joins_are_exported_apart(run, tiny):
    source = tiny("minimax_m3_vl", layers=1)
    stem = "language_model.model.layers.0.block_sparse_moe.shared_experts"
    out, report = run(source, **SMALL)
    assert {f"{stem}.gate_proj", f"{stem}.up_proj"} <= {each["name"] for each in report["modules"]}
    check_export(out, source)
    out, _ = run(source, data=None, method="rtn", scheme="FP8_DYNAMIC")
    joined = in_float32(out).model.language_model.layers[0].mlp.shared_experts.gate_up_proj
    parts = [decode(out)[f"{stem}.{leaf}.weight"] for leaf in ("gate_proj", "up_proj")]
    torch.testing.assert_close(joined.weight, torch.cat(parts))
    _, report = run(source, data=ROWS, method="rtn", scheme="FP8", group_size=None)
    assert not report["loads_in_transformers"]
    with pytest.raises(InputError, match="all or none"):
        run(source, **SMALL, ignore=[f"{stem}.gate_proj"])


def test_stacked_shared_experts_stay_dense_with_a_notice(run, tiny):
    source = tiny("inkling_text", layers=1)
    out, report = run(source, **SMALL)
    check_export(out, source, report["loads_in_transformers"])
    assert any(each["expert"] is not None for each in report["modules"])
    assert any("stacked shared experts" in notice for notice in report["notices"])


def as_published(tensors):
    for key in list(filter(IDENTITY.search, tensors)):
        del tensors[key]


@pytest.mark.parametrize(
    "options",
    [
        {"schedule": "sequential"},
        {"schedule": "pipeline"},
        {"schedule": "pipeline", "device_memory": "1MB"},  # the experts do not fit together
    ],
)
def test_identity_experts_add_their_input(run, tiny, edited, picks, options):
    whole = tiny("longcat_flash", layers=2, expert_ffn_hidden_size=128)
    name = "model.layers.1.mlp.experts"
    _, report = run(edited(whole, as_published), **SMALL, scheme="W8A16", **options)
    wanted = picks(load(whole), name, ROWS)
    got = torch.tensor(report["tokens_per_expert"][name])
    assert (got - wanted).abs().sum() <= 0.04 * wanted.sum()
    assert not report["loads_in_transformers"]


def test_longcat_runs_with_or_without_weights_for_identity_experts(run, tiny, edited):
    whole = tiny("longcat_flash", layers=2, expert_ffn_hidden_size=128)
    check_export(run(whole, **SMALL)[0], whole)
    with ShardedModel.from_pretrained(edited(whole, as_published), threads=1) as sharded:
        assert distance(logits(sharded), logits(load(whole))) < 1e-4
