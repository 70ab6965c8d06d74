"""Damage an export at random: `verify` must fail and name the cause."""

import functools
import hashlib
import json
import random
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from orchestrator import RunError, ShardedModel, quantize, verify
from scripts.readback import check_export, decode
from scripts.tiny import token_rows
from workers.formats.checkpoint import Checkpoint

REPORT = "shardline-report.json"
INDEX = "model.safetensors.index.json"
RELEASED = Path(__file__).parents[2] / "released"
MIXED = {"groups": [{"targets": ["re:.*down_proj"], "scheme": "W8A16"}]}
JOBS = {
    "packed": ("llama", {"attention_bias": True}, {"group_size": 32, "ignore": ["*.o_proj"]}),
    "mixed": ("llama", {"tie_word_embeddings": True}, {"group_size": 32, "recipe": MIXED}),
    "experts": ("deepseek_v3", {}, {"group_size": 16, "scheme": "W4A16_ASYM"}),
    "stacked": ("gpt_oss", {}, {"scheme": "MXFP4A16"}),
    "interleaved": ("gpt_oss", {}, {"group_size": 32}),
    "static": ("qwen3", {}, {"scheme": "FP8", "kv_cache": "fp8", "data": token_rows([32])}),
}
SIDE_FILES = {
    "tokenizer.json": (RELEASED / "llama/tokenizer.json").read_text(),
    "chat_template.jinja": "{{ messages }}",
    "1_Pooling/config.json": "{}",
    "README.md": "A model.",
}
SIZES = """num_hidden_layers hidden_size intermediate_size vocab_size num_attention_heads
    moe_intermediate_size n_routed_experts num_local_experts kv_lora_rank""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def export(tiny, tmp_path_factory):
    @functools.cache
    def make(name):
        family, settings, options = JOBS[name]
        folder = tmp_path_factory.mktemp(name)
        source = shutil.copytree(tiny(family, layers=3, **settings), folder / "source")
        for file, text in SIDE_FILES.items() if name == "packed" else ():
            (source / file).parent.mkdir(exist_ok=True)
            (source / file).write_text(text)
        quantize(source, folder / "out", method="rtn", threads=1, quiet=True, **options)
        return folder / "out"

    return make


def read(path):
    return json.loads(path.read_text())


def edit(path, change):
    value = read(path)
    result = change(value)
    path.write_text(json.dumps(value))
    return result


def forge_checksums(out):
    def update(report):
        for entry in report["shards"] + report["files"]:
            entry["sha256"] = hashlib.sha256((out / entry["file"]).read_bytes()).hexdigest()

    edit(out / REPORT, update)


def damage_a_file(out, rng):
    report = read(out / REPORT)
    names = [each["file"] for each in report["shards"] + report["files"]]
    name = rng.choice([name for name in names if not name.startswith("README")])
    data = bytearray((out / name).read_bytes())
    kind = rng.choice(["remove", "cut", "flip", "add"])
    if kind == "add":
        added = "adapter_config.json vocab.json model.safetensors hf_quant_config.json params.json"
        name = rng.choice([*added.split(), "chat_template.json", "pytorch_model.bin"])
        data = (out / "model-00001.safetensors").read_bytes() if "model" in name else b"{}"
    elif kind == "cut":
        data = data[: rng.randrange(len(data))]
    else:
        data[-1] ^= 1
    (out / name).write_bytes(data)
    if kind == "remove":
        (out / name).unlink()
    return "no weights" if (kind, name) == ("remove", INDEX) else re.escape(name)


def damage_the_config(out, rng):
    def change(config):
        settings = config["quantization_config"]
        group = rng.choice(list(settings["config_groups"].values()))
        weights = group["weights"]
        fp8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
        formats = {"pack-quantized", "float-quantized", "int-quantized", "dense"}
        shapes = "shape|missing|no place|cannot build"
        choices = [
            (weights, "num_bits", 12 - weights["num_bits"], "bits"),
            (weights, "symmetric", not weights["symmetric"], "zero_point|symmetric"),
            (weights, "type", "int" if weights["type"] == "float" else "float", "cannot hold"),
            (group, "format", rng.choice(sorted(formats - {group["format"]})), "format"),
            (settings, "format", rng.choice(sorted(formats - {group["format"]})), "format"),
            (group, "targets", ["re:.*q_proj"], "targets|bits"),
            (
                group,
                "input_activations",
                None if group["input_activations"] else fp8,
                "input_scale",
            ),
            (settings, "kv_cache_scheme", None if settings["kv_cache_scheme"] else fp8, "k_scale"),
            (settings, "ignore", [*settings["ignore"], "re:.*1.*down_proj"], "ignores"),
            (settings, "quantization_status", "frozen", "quantization_status"),
            (settings, "quant_method", "fp8", "quant_method"),
            (config, "quantization_config", None, "quantization_config"),
            (config, "tie_word_embeddings", not config["tie_word_embeddings"], "lm_head"),
            (config, "attention_bias", not config["attention_bias"], r"\.bias"),
            (config, "model_type", "unheard_of", "unheard_of"),
        ]
        if group["targets"] == ["Linear"]:
            choices.append((settings, "ignore", settings["ignore"][1:], "ignore"))
        if size := weights.get("group_size"):
            choices.append((weights, "group_size", size // 2, f"group {size // 2}"))
        for key in [key for key in SIZES if key in config]:
            choices.append((config, key, config[key] + rng.choice([-1, 1, config[key]]), shapes))
        place, key, value, cause = rng.choice(choices)
        place[key] = value
        return cause

    return edit(out / "config.json", change)


def damage_a_tensor(out, rng):
    files = read(out / INDEX)["weight_map"]
    key = rng.choice(sorted(files))
    file = out / files[key]
    tensors = {name: value.clone() for name, value in load_file(file).items()}
    value = tensors.pop(key)
    wrong_type = torch.int16 if value.is_floating_point() else torch.float32
    tensors |= rng.choice(
        [
            {},
            {f"{key}s": value},
            {re.sub(r"\.\d+\.|_(?=[a-z]+\.weight$)|\.(?=weight$)", ".77.", key, count=1): value},
            {key: torch.cat([value, value[:1]])},
            {key: value[None]},
            {key: value.float().to(wrong_type)},
            {key: value.double()},
        ]
    )
    save_file(tensors, file)
    del files[key]
    edit(
        out / INDEX,
        lambda index: index.update(weight_map=files | dict.fromkeys(tensors, file.name)),
    )
    # An expert is named as the stack that it is part of.
    stem = re.sub(r"(?<=\.experts)\..*", "", key.rpartition(".")[0])
    return rf"{re.escape(stem)}|\.77\.|float64"


@pytest.mark.parametrize("name", JOBS)
def test_random_damage_fails_with_its_cause(export, tmp_path, name):
    rng = random.Random(name)
    for number in range(30):
        out = shutil.copytree(export(name), tmp_path / str(number))
        damage = rng.choice([damage_a_file, *[damage_the_config, damage_a_tensor] * 2])
        cause = damage(out, rng)
        if damage is not damage_a_file:
            rng.choice([forge_checksums, lambda folder: (folder / REPORT).unlink()])(out)
        with pytest.raises(RunError, match=cause):
            print(number, damage.__name__, cause)
            verify(out)


@pytest.mark.parametrize("name", JOBS)
def test_a_sound_export_passes_with_no_report_and_warns_as_its_run_did(export, tmp_path, name):
    out = shutil.copytree(export(name), tmp_path / "out")
    report = read(out / REPORT)
    loads = report["loads_in_transformers"]
    warnings = verify(out)["notices"]
    of_vllm = [each for each in report["notices"] if each.startswith("vLLM cannot")]
    assert warnings[int(not loads) :] == of_vllm
    assert [each.split(":")[0] for each in warnings if each not in of_vllm] == (
        [] if loads else ["transformers cannot load this export"]
    )
    (out / REPORT).write_text("{")
    first, *others = verify(out)["notices"]
    assert "no file could be checked" in first and others == warnings


@pytest.fixture
def out(export, tmp_path):
    return shutil.copytree(export("packed"), tmp_path / "out")


def test_the_report_lists_every_file_and_what_no_loader_reads_may_change(out):
    report = read(out / REPORT)
    listed = {each["file"]: each for each in report["files"]}
    own = {REPORT, "shardline-report.html", "shardline.log"}
    present = {path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file()}
    assert listed.keys() == present - own - {each["file"] for each in report["shards"]}
    assert listed["README.source.md"]["bytes"] == len(SIDE_FILES["README.md"])
    for name in ("README.md", "shardline-report.html", "shardline.log", ".gitattributes", "a.txt"):
        (out / name).write_text("changed")
    assert verify(out)["notices"] == ["not part of the export, and not checked: a.txt"]


@pytest.mark.parametrize("has_own_code", [False, True])
def test_with_no_report_a_missing_block_and_a_cut_tokenizer_are_seen(out, has_own_code):
    (out / REPORT).unlink()
    if has_own_code:
        (out / "own.py").write_text("raise SystemExit('it was run')")
        own = {"model_type": "own", "auto_map": {"AutoConfig": "own.A", "AutoModel": "own.B"}}
        edit(out / "config.json", lambda config: config.update(own))
        assert "never run" in verify(out)["notices"][1]
    (out / "model-00002.safetensors").unlink()
    kept = {k: v for k, v in read(out / INDEX)["weight_map"].items() if ".layers.1." not in k}
    edit(out / INDEX, lambda index: index.update(weight_map=kept))
    with pytest.raises(RunError, match=r"calls for model\.layers\.1.*missing"):
        verify(out)
    (out / "tokenizer.json").write_text(SIDE_FILES["tokenizer.json"][:100])
    with pytest.raises(RunError, match=r"tokenizer\.json is not valid"):
        verify(out)


@pytest.mark.parametrize(("scheme", "bits"), [("W4A16", 8), ("W8A16", 4)])
def test_wrong_bits_show_in_the_values_of_unpacked_weights(run, tiny, scheme, bits):
    out, _ = run(tiny(layers=1), data=None, method="rtn", scheme=scheme, no_compress=True)
    config = out / "config.json"
    config.write_text(re.sub(r'"num_bits": \d', f'"num_bits": {bits}', config.read_text()))
    forge_checksums(out)
    with pytest.raises(RunError, match=f"do not fit the config's {bits} bits"):
        verify(out)


def test_a_released_export_passes_with_a_line_on_what_has_no_checksum(tmp_path):
    (notice,) = verify(RELEASED / "export")["notices"]
    assert "only for the shards" in notice and "tokenizer.json" in notice
    out = shutil.copytree(RELEASED / "export", tmp_path / "out")
    edit(out / "config.json", lambda config: config.update(num_hidden_layers=2))
    with pytest.raises(RunError, match=r"no place for model\.layers\.2"):
        verify(out)


def test_a_sharded_models_export_is_checked_and_its_edits_are_named(tiny, tmp_path, caplog):
    def narrow(block, index):
        block.mlp.up_proj.weight = torch.nn.Parameter(block.mlp.up_proj.weight[:8].clone())

    source = shutil.copytree(tiny(layers=1), tmp_path / "source")
    (source / ".env").write_text("A=b")
    out = source / "out"
    with ShardedModel.from_pretrained(source, threads=1) as model:
        with pytest.raises(RunError, match=r"model\.norm\.weight holds NaN"):
            model.save_pretrained(out, state_dict={"model.norm.weight": torch.zeros(64) / 0})
        model.map_blocks(narrow)
        model.save_pretrained(out)
    assert ".env" in caplog.text and "up_proj.weight has shape (8, 64)" in caplog.text
    assert [path for path in out.iterdir() if path.is_dir() or path.name == ".env"] == []
    (out / "generation_config.json").write_text("{}")
    with pytest.raises(RunError, match=r"checksum of generation_config\.json"):
        verify(out)


def test_a_readers_fault_on_a_narrow_matrix_is_a_warning_and_no_damage(run, tiny):
    source = tiny(layers=1, head_dim=4)
    out, report = run(source, data=None, method="rtn", scheme="W4A16_ASYM", group_size=16)
    (warning,) = verify(out)["notices"]
    assert re.match("transformers cannot load.*k_proj", warning)
    assert not report["loads_in_transformers"]
    key = "model.layers.0.self_attn.k_proj.weight"
    torch.testing.assert_close(Checkpoint(out).read(key), decode(out)[key])
    with pytest.raises(ValueError, match="load_offloaded"):
        check_export(out, source)
