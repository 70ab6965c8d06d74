"""The vLLM check can fail. These need its environment, so `.ci/run` runs them after making it."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from orchestrator import quantize
from scripts import readback, tiny
from scripts.vllm_check import cases, client, sweep
from scripts.vllm_check.protocol import REFUSED, RIGHT, UNJUDGED, WRONG, Request

pytestmark = pytest.mark.slow
LAYER = "model.layers.0"
GPT_OSS = {"family": "gpt_oss", "layers": 2, "hidden_size": 256, "intermediate_size": 256}


@pytest.fixture(scope="module")
def judge():
    if not client.interpreter().exists():
        pytest.skip("scripts/vllm_check/setup.sh has not been run")
    with client.judges(["H100"]) as panel:
        yield (
            lambda folder, source=None, **options: (
                panel["H100"].ask(Request(str(folder), source and str(source), **options)).result()
            )
        )


@pytest.fixture(scope="module")
def made(judge, tmp_path_factory):
    """A source and its export, by name."""
    static = {"scheme": "FP8", "kv_cache": "fp8", "data": tiny.token_rows([32] * 2)}
    drafting = {**cases.MODELS["experts"], "family": "glm4_moe", "layers": 2}
    found = {}
    for name, sizes, options in (
        ("dense", cases.MODELS["dense"], static),
        ("experts", cases.MODELS["experts"], {"scheme": "W4A16_ASYM"}),
        ("gpt_oss", {**GPT_OSS, "head_dim": 64}, {}),
        ("drafting", {**drafting, "first_k_dense_replace": 0}, {}),
    ):
        root = tmp_path_factory.mktemp(name)
        source = tiny.save_tiny(folder=root / "source", dtype=torch.bfloat16, **sizes)
        quantize(source, root / "export", method="rtn", workers=1, quiet=True, **options)
        found[name] = (source, root / "export")
    return found


def rewritten(export, folder, tensors, **settings):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    config = json.loads((export / "config.json").read_text()) | settings
    (folder / "config.json").write_text(json.dumps(config))
    save_file({k: v.contiguous().clone() for k, v in tensors.items()}, folder / "model.safetensors")
    return folder


def without(export, folder, part):
    tensors = {k: v for k, v in readback.read_tensors(export).items() if part not in k}
    return rewritten(export, folder, tensors)


@pytest.mark.parametrize("name", ["dense", "experts"])
@pytest.mark.parametrize("tp", [1, 2])
def test_a_good_export_loads_right_and_whole(judge, made, name, tp):
    source, export = made[name]
    verdict = judge(export, source, tp=tp)
    assert (verdict["verdict"], verdict["unread"]) == (RIGHT, [])


def test_the_last_rank_reads_only_its_own_experts(judge, made):
    verdict = judge(made["experts"][1], tp=2, expert_parallel=True)
    assert verdict["verdict"] == RIGHT
    assert {key.split(".")[5] for key in verdict["unread"]} == {"0", "1"}


@pytest.mark.parametrize(
    ("name", "part", "holder"),
    [
        ("dense", "o_proj.weight_scale", "o_proj.weight_scale"),
        ("dense", "self_attn.v_scale", "v_scale"),
        ("dense", "up_proj.input_scale", "gate_up_proj.input_scale"),
        ("dense", "k_proj.", "qkv_proj"),
        ("experts", "experts.3.up_proj.", "w13_weight"),
        ("experts", "model.norm", "model.norm"),
    ],
)
def test_a_dropped_tensor_is_caught(judge, made, tmp_path, name, part, holder):
    verdict = judge(without(made[name][1], tmp_path / "export", part))
    assert verdict["verdict"] == WRONG
    assert holder in str(verdict.get("poisoned") or verdict["wrong"])


@pytest.mark.parametrize("name", ["dense", "experts"])
def test_swapped_gate_and_up_are_caught(judge, made, tmp_path, name):
    source, export = made[name]
    other = {"gate_proj": "up_proj", "up_proj": "gate_proj"}
    tensors = {
        ".".join(other.get(word, word) for word in key.split(".")): value
        for key, value in readback.read_tensors(export).items()
    }
    verdict = judge(rewritten(export, tmp_path / "export", tensors), source)
    assert verdict["verdict"] == WRONG
    assert [each.split(": ")[1] for each in verdict["wrong"]] == ["unlike the source's"]


def test_a_refusal_has_vllms_message_and_place(judge, made):
    verdict = judge(made["dense"][1], tp=4)
    assert verdict["verdict"] == REFUSED
    assert "attention heads" in verdict["message"] and verdict["where"].startswith("vllm/")


def gpt_oss_as(layout, export):
    """Its tensors with the experts stored in the given way, whichever way the export has them."""
    tensors = {readback.plain_name(k): v for k, v in readback.read_tensors(export).items()}
    for key in [key for key in tensors if ".w13." in key]:
        rows = tensors.pop(key)
        tensors[key.replace("w13", "gate_proj")] = rows[0::2]
        tensors[key.replace("w13", "up_proj")] = rows[1::2]
    if layout == "apart":
        return tensors
    for key in [key for key in tensors if ".gate_proj." in key]:
        pair = [tensors.pop(key), tensors.pop(key.replace("gate_proj", "up_proj"))]
        rows = torch.stack(pair, 1 if layout == "interleaved" else 0).flatten(0, 1)
        tensors[key.replace("gate_proj.", "w13_")] = rows
    tensors = {key.replace("down_proj.", "w2_"): value for key, value in tensors.items()}
    return {key: value for key, value in tensors.items() if not key.endswith("_weight_shape")}


@pytest.mark.parametrize(
    ("layout", "expected"), [("apart", WRONG), ("joined", WRONG), ("interleaved", RIGHT)]
)
def test_gpt_oss_loads_right_only_with_interleaved_experts(judge, made, tmp_path, layout, expected):
    source, export = made["gpt_oss"]
    folder = rewritten(export, tmp_path / "export", gpt_oss_as(layout, export))
    verdict = judge(folder, source)
    assert verdict["verdict"] == expected
    if layout == "apart":  # as the first release wrote them
        assert f"{LAYER}.mlp.experts.0.gate_proj.weight_packed" in verdict["unread"]
        assert any(name.endswith("w13_weight_packed") for name in verdict["poisoned"])
    if layout == "interleaved":
        readback.check_export(folder, source, in_transformers=False)


def test_the_draft_model_is_judged_by_itself(judge, made, tmp_path):
    export = made["drafting"][1]
    tensors = readback.read_tensors(export)
    last = "model.layers.1"
    for name in ("enorm", "hnorm", "shared_head.norm"):
        tensors[f"{last}.{name}.weight"] = tensors["model.norm.weight"]
    tensors[f"{last}.eh_proj.weight"] = tensors["lm_head.weight"].repeat(1, 2)
    config = json.loads((export / "config.json").read_text())["quantization_config"]
    config["ignore"].append(f"{last}.eh_proj")
    settings = {"num_hidden_layers": 1, "num_nextn_predict_layers": 1}
    whole = rewritten(export, tmp_path / "whole", tensors, quantization_config=config, **settings)
    assert judge(whole, draft=True)["verdict"] == RIGHT
    broken = without(whole, tmp_path / "broken", f"{last}.mlp.experts.2.down_proj")
    assert judge(broken)["verdict"] == RIGHT
    assert judge(broken, draft=True)["verdict"] == WRONG


@pytest.mark.parametrize(
    ("verdict", "allowed"), [(RIGHT, [False]), (WRONG, [True]), (REFUSED, [True]), (UNJUDGED, [])]
)
def test_the_sweep_wants_just_what_fails_to_be_announced(verdict, allowed):
    passes = [said for said in (False, True) if not sweep.fault({"verdict": verdict}, said)]
    assert passes == allowed
