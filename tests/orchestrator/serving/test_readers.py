"""Stock transformers reads each export right, or raises an error that says how else to run it."""

import json
import random
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    CompressedTensorsConfig,
)

from orchestrator import ShardedModel, verify
from scripts.readback import check_export, distance, load, logits
from scripts.sweep_readers import CASES, RAISES, RIGHT, WRONG, judge, try_case
from scripts.tiny import save_tiny
from workers import load_offloaded

ROOT = Path(__file__).parents[3]
PLAIN = {"data": None, "method": "rtn"}
WIDER = [{"targets": r"re:.*layers\.1\..*experts.*", "scheme": "W8A16"}]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def without_refusal(folder):
    config = config_of(folder)
    del config["transformers_weights"]
    (folder / "config.json").write_text(json.dumps(config))


def library_of(folder):
    return yaml.safe_load((folder / "README.md").read_text().split("---")[1])["library_name"]


@pytest.mark.parametrize("case", random.Random(0).sample(CASES, 8))
def test_no_export_of_a_sample_of_the_sweep_loads_wrong(case):
    outcome, cause = try_case(case)
    assert outcome != WRONG, cause


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("granitemoe", {}),
        ("gpt_oss", {}),
        ("kimi_linear", {"group_size": 16}),
        ("falcon", {}),
        ("qwen3_moe", {"scheme": "NVFP4A16", "group_size": None}),
        ("qwen3_moe", {"scheme": "W4A16_ASYM"}),
        ("qwen3_moe", {"groups": WIDER}),
    ],
)
def test_what_transformers_would_misread_makes_it_raise(run, tiny, family, options):
    source = tiny(family, layers=2)
    out, report = run(source, **PLAIN | options)
    for given in ({}, {"quantization_config": CompressedTensorsConfig(dequantize=True)}):
        with pytest.raises(ValueError, match="load_offloaded"):
            AutoModelForCausalLM.from_pretrained(out, **given)
    assert not report["loads_in_transformers"] and library_of(out) != "transformers"
    assert config_of(out)["transformers_weights"] in report["notices"]
    assert "load_offloaded" in (out / "README.md").read_text()
    check_export(out, source, in_transformers=False)
    assert distance(logits(load_offloaded(out, "cpu")), logits(load(source))) < 0.7
    # The refusal was needed, and `verify` finds that out for an export that lacks it.
    said = verify(out)["notices"][0]
    without_refusal(out)
    (out / "shardline-report.json").unlink()
    assert judge(out, source)[0] != RIGHT
    assert said in verify(out)["notices"]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("olmo_hybrid", {}),
        ("qwen3_moe", {"ignore": ["*.experts"]}),
        ("mixtral", {"ignore": ["*.experts"], "recipe": "mixed-w4-w8"}),
    ],
)
def test_dense_tensors_that_transformers_joins_are_stored_so_that_it_finds_them(
    run, tiny, family, options
):
    source = tiny(family, layers=2)
    out, report = run(source, **PLAIN | options)
    assert report["loads_in_transformers"] and library_of(out) == "transformers"
    assert judge(out, source) == (RIGHT, "")
    check_export(out, source)
    assert not any("transformers" in notice for notice in verify(out)["notices"])


def test_experts_that_are_ignored_in_one_block_only_are_not_left_random(run, tiny):
    source = tiny("qwen3_moe", layers=3)
    out, _ = run(source, **PLAIN, ignore=["model.layers.2.mlp.experts"])
    assert judge(out, source)[0] == RAISES


@pytest.mark.parametrize(
    "options",
    [{"ignore": ["*.down_proj"]}, {"groups": [{"targets": "*.mlp.*", "scheme": "W8A16"}]}],
)
def test_each_class_of_a_model_finds_its_layers_in_the_config(run, tiny, options):
    out, _ = run(tiny("qwen3_5", layers=2, multimodal=True), **PLAIN, **options)
    states = []
    for auto in (AutoModelForImageTextToText, AutoModelForCausalLM, AutoModel):
        model, info = auto.from_pretrained(out, output_loading_info=True)
        assert not info["missing_keys"]
        states.append(model.get_decoder().state_dict())
    for state in states[1:]:
        torch.testing.assert_close(state, states[0], rtol=0, atol=0)


def test_what_is_made_from_a_refused_export_is_judged_anew(run, tiny, tmp_path):
    refused, _ = run(tiny("qwen3_moe", layers=1), **PLAIN, scheme="W4A16_ASYM")
    again, _ = run(refused, **PLAIN, scheme="W8A16")
    model = load_offloaded(refused, "cpu")
    model.save_pretrained(tmp_path / "dense")
    with ShardedModel.from_pretrained(refused, threads=1) as sharded:
        sharded.save_pretrained(tmp_path / "sharded")
    for folder in (again, tmp_path / "dense", tmp_path / "sharded"):
        assert distance(logits(load(folder)), logits(model)) < 0.1


@pytest.mark.parametrize(("family", "scheme"), [("llama", "NVFP4A16"), ("granitemoe", "W4A16")])
def test_the_example_generates(run, tmp_path, monkeypatch, capsys, family, scheme):
    released = ROOT / "tests/released/llama"
    vocabulary = config_of(released)["vocab_size"]
    source = save_tiny(family, tmp_path / "source", layers=1, vocab_size=vocabulary)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(released / name, source)
    out, _ = run(source, **PLAIN, scheme=scheme, group_size=None if "FP4" in scheme else 32)
    monkeypatch.setattr(sys, "argv", ["generate.py", str(out), "Why?"])
    runpy.run_path(str(ROOT / "examples/generate.py"), run_name="__main__")
    assert capsys.readouterr().out.partition("> Why?\n")[2].strip()
