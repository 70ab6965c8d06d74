"""An export holds one model, whole, and nothing else."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from orchestrator import InputError, RunError, evaluate, verify
from scripts.readback import read_tensors
from workers.runtime.tensors import is_finite_or_exempt


@pytest.fixture
def source(tiny, tmp_path):
    return shutil.copytree(tiny(layers=2), tmp_path / "source")


def write(folder, names, text="{}"):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def rewrite(folder, changes):
    save_file(read_tensors(folder) | changes, folder / "model.safetensors", {"format": "pt"})


def test_an_output_inside_the_source_is_not_copied(run, source):
    write(source, "exports/notes.txt")
    for name in ("first", "second", "second"):
        job = {"data": None, "method": "rtn", "include_files": "exports/n*", "overwrite": True}
        out, report = run(source, source / "exports" / name, **job)
        assert [path.name for path in (out / "exports").iterdir()] == ["notes.txt"]
        assert f"exports/{name}" not in str(report["left_out"])


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.bin", "my.safetensors"])
def test_an_adapter_beside_the_weights_is_refused(run, source, name):
    save_file({"model.layers.0.mlp.up_proj.lora_A.weight": torch.ones(4, 64)}, source / name)
    with pytest.raises(InputError, match=rf"adapter \({name}\).*merge_and_unload"):
        run(source)


def test_unindexed_tensors_are_kept_unless_they_are_copies(run, source):
    weights = read_tensors(source)
    extra = {f"mtp.{key[6:]}": value for key, value in weights.items() if ".layers.0." in key}
    extra["mtp.fc.weight"] = torch.randn(64, 128)
    embedding = {"model.embed_tokens.weight": torch.zeros(256, 64)}
    save_file(extra | embedding, source / "mtp.safetensors")
    save_file({"_orig_mod.model.norm.weight": torch.ones(64)}, source / "ema.safetensors")
    save_file({f"{at}.w": v for at, v in enumerate(weights.values())}, source / "own.safetensors")
    out, report = run(source, data=None, method="rtn")
    written = read_tensors(out)
    index = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert {key for key in index if not key.startswith(("model.", "lm_head"))} == extra.keys()
    assert all(written[key].equal(value) for key, value in extra.items())
    assert written["model.embed_tokens.weight"].equal(weights["model.embed_tokens.weight"])
    assert "omits mtp.safetensors" in report["notices"][0]
    assert report["left_out"] == {"other weights": ["ema.safetensors", "own.safetensors"]}
    (out / "shardline-report.json").unlink()
    assert "mtp.fc.weight" in verify(out)["notices"][1]


@pytest.mark.parametrize("is_equal", [True, False])
def test_every_source_tensor_is_accounted_for(run, tiny, tmp_path, is_equal):
    source = shutil.copytree(tiny(tie_word_embeddings=True, layers=1), tmp_path / "tied")
    head = read_tensors(source)["model.embed_tokens.weight"] * (1 if is_equal else 2)
    rewrite(source, {"lm_head.weight": head, "model.layers.0.mlp.spare.weight": torch.ones(3)})
    out, report = run(source, data=None, method="rtn")
    dropped = {"equal to the tensor that it is tied to": ["lm_head.weight"]} if is_equal else {}
    assert report["source_tensors"] == {"written": 6 - is_equal, "replaced": 7, "dropped": dropped}
    assert any("vLLM" in notice for notice in verify(out)["notices"]) != is_equal


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("lm_head.weight", torch.nan),
        ("model.embed_tokens.weight", torch.inf),
        ("model.norm.weight", -torch.inf),
        ("mtp.fc.weight", torch.nan),
    ],
)
def test_nan_outside_the_blocks_stops_the_run_before_any_block(
    run, source, monkeypatch, key, value
):
    tensor = read_tensors(source).get(key, torch.ones(4, 4)).clone()
    tensor[-1] = value
    rewrite(source, {key: tensor})
    monkeypatch.delattr("orchestrator.run.run.calibrate")
    with pytest.raises(RunError, match=f"{key} holds NaN or infinity"):
        run(source)


def test_nan_in_a_blocks_buffer_stops_the_run_and_a_mask_does_not(run, tiny, tmp_path):
    source = shutil.copytree(tiny("deepseek_v3", layers=2), tmp_path / "source")
    rewrite(source, {"model.layers.0.self_attn.masked_bias": torch.tensor(-torch.inf)})
    run(source, data=None, method="rtn")
    key = "model.layers.1.mlp.gate.e_score_correction_bias"
    rewrite(source, {key: torch.full((4,), torch.nan)})
    with pytest.raises(RunError, match=f"{key} holds NaN"):
        run(source, data=None, method="rtn")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16])
def test_nan_of_either_sign_is_found_in_any_type(dtype):
    limits = torch.finfo(dtype)
    assert is_finite_or_exempt("a.weight", torch.tensor([limits.min, 0, limits.max]).to(dtype))
    for nan in (torch.nan, -torch.nan):
        assert not is_finite_or_exempt("a.causal_mask", torch.tensor([1, nan]).to(dtype))


def test_evaluation_names_the_tensor_behind_nan_logits(tiny, source, rows):
    rewrite(source, {"lm_head.weight": torch.full((256, 64), torch.nan)})
    for pair in ((source, tiny(layers=2)), (tiny(layers=2), source)):
        with pytest.raises(RunError, match=rf"{source}, lm_head\.weight holds NaN"):
            evaluate(*pair, rows[:1], threads=1, quiet=True)
