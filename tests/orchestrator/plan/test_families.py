"""Exports of the families that people shard, read by stock transformers and by vLLM's rules."""

import json
import re
from collections import defaultdict

import pytest
import torch

from orchestrator import InputError
from scripts.readback import check_export, distance, load, logits, read_tensors

IN_TRANSFORMERS = ["llama", "qwen3", "qwen3_moe", "qwen3_next", "mixtral", "deepseek_v3"]
IN_TRANSFORMERS += ["glm4_moe", "gemma3_text", "gemma3", "phi3", "llava", "qwen3_vl"]
IN_TRANSFORMERS += ["llama4_text", "llama4"]
# transformers has no reader for these families' quantized experts.
BY_DECODE = ["gpt_oss", "granitemoe"]
SUFFIXES = ("weight_packed", "weight_scale", "weight_shape", "weight_zero_point")
FUSED = (
    {"q_proj", "k_proj", "v_proj"},
    {"gate_proj", "up_proj"},
    {"w1", "w3"},
    {"q_a_proj", "kv_a_proj_with_mqa"},
)
EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)")


def assert_vllm_can_load(export, source):
    # gpt-oss's interleaved experts have tests of their own.
    tensors = {k: v for k, v in read_tensors(export).items() if not re.search(r"\.w(13|2)_", k)}
    original = read_tensors(source)
    config = json.loads((export / "config.json").read_text())["quantization_config"]
    (group,) = config["config_groups"].values()
    assert (config["quant_method"], group["targets"]) == ("compressed-tensors", ["Linear"])
    assert group["weights"].get("actorder") != "group" and not config.get("sparsity_config")

    def is_ignored(name):
        return any(
            re.match(each[3:], name) if each.startswith("re:") else each == name
            for each in config["ignore"]
        )

    packed = {key.removesuffix(".weight_packed") for key in tensors if key.endswith("_packed")}
    dense = {
        key.removesuffix(".weight")
        for key, value in tensors.items()
        if key.endswith(".weight") and value.ndim == 2 and "embed" not in key
    }
    assert not any(map(is_ignored, packed)) and all(map(is_ignored, dense))
    assert not [
        name for name in packed if re.search(r"(router|\.gate|lm_head)$|vis(ion|ual)", name)
    ]
    for name in packed:
        parent, _, leaf = name.rpartition(".")
        partners = next((leaves for leaves in FUSED if leaf in leaves), ())
        assert not dense & {f"{parent}.{each}" for each in partners}
        rows, columns = tensors[f"{name}.weight_shape"].tolist()
        assert tensors[f"{name}.weight_packed"].shape == (rows, columns // 8)
        assert tensors[f"{name}.weight_scale"].shape == (rows, columns // 32)
        assert (tensors[f"{name}.weight_scale"] > 0).all()

    experts = defaultdict(lambda: defaultdict(set))
    for found in filter(None, map(EXPERT.fullmatch, packed)):
        experts[found[1]][int(found[2])].add(found[3])
    for layer in experts.values():
        assert sorted(layer) == list(range(4))
        for leaves in layer.values():
            assert leaves in ({"gate_proj", "up_proj", "down_proj"}, {"w1", "w2", "w3"})
    assert not [key for key, value in tensors.items() if "experts" in key and value.ndim > 2]
    for key in tensors.keys() - original.keys():
        stem, _, suffix = key.rpartition(".")
        assert EXPERT.fullmatch(stem) or (suffix in SUFFIXES and f"{stem}.weight" in original)


@pytest.mark.parametrize("schedule", ["pipeline", "sequential"])
@pytest.mark.parametrize("family", IN_TRANSFORMERS + BY_DECODE)
def test_the_export_is_right(run, tiny, family, schedule):
    out, report = run(tiny(family), schedule=schedule)
    assert report["loads_in_transformers"] == (family in IN_TRANSFORMERS)
    assert family in IN_TRANSFORMERS or "load_offloaded" in report["notices"][0]
    assert {module["method"] for module in report["modules"]} == {"gptq"}
    check_export(out, tiny(family), report["loads_in_transformers"])
    assert_vllm_can_load(out, tiny(family))


@pytest.mark.parametrize(
    ("family", "message"), [("gpt2", "Conv1D"), ("xlm", "outside its blocks|no repeated stack")]
)
def test_a_family_that_would_come_out_wrong_is_refused(run, tiny, family, message):
    with pytest.raises(InputError, match=message):
        run(tiny(family))


@pytest.mark.parametrize("family", ["falcon", "olmo_hybrid", "qwen3_moe"])
@pytest.mark.parametrize("options", [{"no_compress": True}, {"scheme": "FP8_DYNAMIC"}])
def test_transformers_reads_the_other_forms_of_those_families(run, tiny, family, options):
    out, report = run(tiny(family), method="rtn", **options)
    assert report["loads_in_transformers"]
    if "scheme" in options:  # its activations are rounded too, which the decode does not do
        assert distance(logits(load(out)), logits(load(tiny(family)))) < 0.6
    else:
        check_export(out, tiny(family))


def test_a_config_that_still_asks_for_router_logits_changes_nothing(tiny, run):
    trained, _ = run(tiny("mixtral", layers=2, output_router_logits=True))
    plain, _ = run(tiny("mixtral", layers=2))
    torch.testing.assert_close(read_tensors(trained), read_tensors(plain), rtol=0, atol=0)
    assert json.loads((trained / "config.json").read_text())["output_router_logits"]
