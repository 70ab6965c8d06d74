"""Damaged and oversized sources are refused by name, and sound ones with many zeros are not."""

import json
import random
import shutil
import struct

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from orchestrator import InputError, RunError, evaluate, plan_job, verify
from scripts.readback import read_tensors
from scripts.tiny import tiny_model
from workers.formats.headers import INDEX, read_header, read_json, refuse_zero_tails
from workers.model.pretrained import load_offloaded

DEEP = '{"a":' * 100_000 + "1" + "}" * 100_000
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def source(tiny, tmp_path):
    return shutil.copytree(tiny(layers=2), tmp_path / "source")


def configure(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def parts_of(path):
    whole = path.read_bytes()
    start = 8 + struct.unpack("<Q", whole[:8])[0]
    return json.loads(whole[8:start]), whole[start:]


def write_shard(path, header, data):
    text = header.encode() if isinstance(header, str) else json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def with_entry(header, **changes):
    return header | {UP: header[UP] | changes}


def moved(header, distance):
    return with_entry(header, data_offsets=[at + distance for at in header[UP]["data_offsets"]])


DAMAGES = {
    "accounts for": lambda header, data: (header, data[:4000] + data[2000:]),
    "cut off": lambda header, data: (header, data[:-4]),
    "overlaps": lambda header, data: (moved(header, -4), data),
    "gap": lambda header, data: ({k: v for k, v in header.items() if k != UP}, data),
    "does not match its shape": lambda header, data: (with_entry(header, shape=[3, 64]), data),
    "shape or the offsets": lambda header, data: (moved(header, -(1 << 30)), data),
    "negative": lambda header, data: (
        with_entry(header, shape=[-each for each in header[UP]["shape"]]),
        data,
    ),
    "nested deeper": lambda header, data: (DEEP, data),
}


@pytest.mark.parametrize("words", DAMAGES)
def test_what_safetensors_refuses_is_refused_by_every_reader(source, tiny, run, rows, words):
    shard = source / "model.safetensors"
    write_shard(shard, *DAMAGES[words](*parts_of(shard)))
    with pytest.raises(SafetensorError):
        load_file(shard)
    for read in (
        lambda: run(source),
        lambda: plan_job(source, group_size=32),
        lambda: evaluate(tiny(layers=2), source, rows, quiet=True),
        lambda: load_offloaded(source, "cpu"),
        lambda: verify(source),
    ):
        with pytest.raises((InputError, RunError), match=rf"model\.safetensors.*{words}"):
            read()


def zero_the_end(path, count):
    whole = path.read_bytes()
    path.write_bytes(whole[:-count] + bytes(count))


def test_a_download_that_stopped_in_a_full_length_file_is_refused(source, tiny, run, rows):
    zero_the_end(source / "model.safetensors", 4096)
    for read in (
        lambda: run(source),
        lambda: evaluate(tiny(layers=2), source, rows, quiet=True),
        lambda: load_offloaded(source, "cpu"),
        lambda: verify(source),
    ):
        with pytest.raises((InputError, RunError), match=r"model\.safetensors.*ends in zeros"):
            read()


def check_shards(folder):
    refuse_zero_tails([t for f in folder.glob("*.safetensors") for t in read_header(f).values()])


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss", "gemma3_text"])
def test_zeros_from_a_random_place_in_any_shard_are_found(tmp_path, family):
    tiny_model(family).save_pretrained(tmp_path, max_shard_size="200KB")
    check_shards(tmp_path)
    draw = random.Random(0)
    found = []
    for shard in sorted(tmp_path.glob("*.safetensors")) * 4:
        whole = shard.read_bytes()
        data = len(parts_of(shard)[1])
        zero_the_end(shard, draw.randrange(data // 4, data))
        try:
            check_shards(tmp_path)
            found.append(False)
        except InputError as error:
            found.append(shard.name in str(error))
        shard.write_bytes(whole)
    # In rows of 64 values, a stop often falls so near a row's end that it looks like padding.
    assert sum(found) >= 0.85 * len(found)


def ending_in(zeros, rows=64, columns=256):
    matrix = torch.randn(rows, columns)
    matrix[zeros] = 0
    return matrix


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"z.bias": torch.zeros(4096), "z.experts.down_proj_bias": torch.zeros(8, 512)},
        lambda: {"z.lm_head.weight": ending_in(slice(30, None))},
        lambda: {"z.o_proj.weight": torch.zeros(64, 256), "z.o_proj.bias": torch.zeros(64)},
        lambda: {"z.weight": torch.randn(64, 256) * torch.tensor([1, 1, 0, 0]).repeat(64) + 0},
        lambda: {"z.weight": ending_in(torch.rand(64, 256) < 0.97)},
        lambda: {"z.down_proj.weight": ending_in((slice(None), slice(200, None)))},
        lambda: {f"z.{at}.up_proj.weight": ending_in(slice(50, None)) for at in range(2)},
        lambda: {f"{at}.norm.weight": torch.zeros(256) for at in "bz"},
    ],
    ids=["bias", "vocabulary", "new", "2:4", "sparse", "columns", "rows", "norms"],
)
def test_zeros_that_models_have_are_accepted(tmp_path, make):
    torch.manual_seed(0)
    save_file({"a.weight": torch.randn(64, 256)} | make(), shard := tmp_path / "m.safetensors")
    assert shard.read_bytes().endswith(bytes(8))
    check_shards(tmp_path)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"num_hidden_layers": 10**6}, "config.json sets num_hidden_layers to 1,000,000"),
        ({"text_config": {"n_layer": 10**6}}, "config.json sets text_config.n_layer"),
        ({"num_labels": 10**7}, "config.json sets num_labels"),
        ({"num_local_experts": 10**6}, "config.json sets num_local_experts"),
        ({"num_hidden_layers": 1000}, "config.json calls for more than"),
        ({"intermediate_size": 10**7}, "config.json calls for a weight of shape"),
        ({"head_dim": 10**10}, "config.json calls for a weight of shape"),
        ({"notes": [0] * 10**6}, "config.json holds more than the limit"),
        ({"notes": "a" * (33 << 20)}, "config.json has 33.0 MiB"),
    ],
)
def test_a_config_that_asks_for_too_much_is_refused(source, run, settings, words):
    configure(source, **settings)
    with pytest.raises(InputError, match=words):
        run(source)


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "tokenizer_config.json", INDEX]
)
def test_deep_json_is_refused_by_its_name(source, run, name):
    (source / name).write_text(DEEP)
    with pytest.raises(InputError, match=f"/{name} is nested deeper"):
        run(source)
    with pytest.raises(RunError, match=f"/{name} is nested deeper"):
        verify(source)


def test_brackets_and_quotes_in_strings_are_no_nesting(tmp_path):
    value = {"a\\": '\\"' + "[{" * 100, "b": ['"', "[" * 100]}
    (tmp_path / "a.json").write_text(json.dumps(value))
    assert read_json(tmp_path / "a.json") == value


def test_tensors_that_are_never_loaded_are_named(source, run, caplog):
    old = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    save_file(read_tensors(source) | old, source / "model.safetensors")
    assert run(source, data=None, method="rtn")[1]["notices"] == []
    configure(source, num_hidden_layers=1)
    words = "never loads 9 of the checkpoint's tensors"
    (notice,) = run(source, data=None, method="rtn")[1]["notices"]
    assert words in notice and "in model.layers.1)" in notice
    caplog.clear()
    load_offloaded(source, "cpu")
    assert words in caplog.text


def test_own_code_that_is_not_run_is_named_and_refused_if_it_has_more_tensors(source, run):
    configure(source, auto_map={"AutoModelForCausalLM": "modeling_x.X"})
    (source / "modeling_x.py").write_text("raise SystemExit\n")
    (notice,) = run(source, data=None, method="rtn")[1]["notices"]
    assert "own code (modeling_x.X) is not run" in notice
    extra = {"model.layers.0.gate": torch.ones(8)}
    save_file(read_tensors(source) | extra, source / "model.safetensors")
    with pytest.raises(InputError, match=r"does not fit the tensors model\.layers\.0\.gate"):
        run(source)
