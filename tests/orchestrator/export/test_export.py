import json
import shutil

import pytest
import torch
import yaml
from safetensors.torch import save_file

from orchestrator import InputError, RunError, verify
from scripts.readback import check_export, decode, distance, load, logits, read_tensors

UP = "model.layers.1.mlp.up_proj"


@pytest.fixture
def source(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "source")


def rewrite(folder, changes):
    save_file(read_tensors(folder) | changes, folder / "model.safetensors", {"format": "pt"})


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("method", ["gptq", "rtn"])
@pytest.mark.parametrize("scheme", ["W4A16", "W4A16_ASYM", "W8A16"])
def test_each_integer_scheme_loads_in_transformers(run, tiny, scheme, method):
    out, report = run(tiny(), scheme=scheme, method=method)
    check_export(out, tiny())
    assert len(report["modules"]) == verify(out)["quantized"] == 28
    assert {module["method"] for module in report["modules"]} == {method}


def test_fp8_loads_in_transformers_with_the_stored_values(run, tiny):
    out, _ = run(tiny(), scheme="FP8_DYNAMIC")
    check_export(out, tiny(), in_transformers=False)
    model = load(out)
    assert 0 < distance(logits(model), logits(load(tiny()))) < 0.2
    assert torch.equal(model.get_submodule(UP).weight, decode(out)[f"{UP}.weight"])


@pytest.mark.parametrize("scheme", ["W4A16", "W4A16_ASYM", "FP8_DYNAMIC"])
def test_unpacked_weights_are_the_packed_ones(run, tiny, scheme):
    packed, unpacked = (run(tiny(), scheme=scheme, compress=each)[0] for each in (True, False))
    torch.testing.assert_close(decode(unpacked), decode(packed), rtol=0, atol=0)
    assert distance(logits(load(unpacked)), logits(load(packed))) < 1e-5


def test_negative_scales_come_only_on_request(run, tiny):
    assert (read_tensors(run(tiny())[0])[f"{UP}.weight_scale"] > 0).all()
    out, report = run(tiny(), recipe={"negative_scales": True})
    assert (read_tensors(out)[f"{UP}.weight_scale"] < 0).any() and "vLLM" in report["notices"][0]
    check_export(out, tiny())


@pytest.mark.parametrize("schedule", ["pipeline", "sequential"])
@pytest.mark.parametrize(
    ("stored", "compute"), [(torch.bfloat16, "float32"), (torch.float16, "bfloat16")]
)
def test_the_sources_dtype_is_kept(run, tiny, stored, compute, schedule):
    source = tiny(dtype=stored)
    out, _ = run(source, dtype=compute, schedule=schedule)
    written, original = read_tensors(out), read_tensors(source)
    assert {each.dtype for each in written.values() if each.is_floating_point()} == {stored}
    assert all(written[key].equal(original[key]) for key in written.keys() & original.keys())
    config = config_of(out)
    del config["quantization_config"]
    assert config == config_of(source)
    check_export(out, source)


def test_tied_weights_are_stored_once_and_untied_ones_twice(run, tiny, source, tmp_path):
    tied = shutil.copytree(tiny(tie_word_embeddings=True), tmp_path / "tied")
    for folder in (tied, source):
        rewrite(folder, {"lm_head.weight": read_tensors(folder)["model.embed_tokens.weight"]})
    assert "lm_head.weight" not in read_tensors(run(tied)[0])
    assert "lm_head.weight" in read_tensors(run(source)[0])


def test_side_files_are_copied_as_real_files(run, source, tmp_path):
    (tmp_path / "blob").write_text("{{ messages }}")
    (source / "chat_template.jinja").symlink_to(tmp_path / "blob")
    (source / "notes").mkdir()
    (source / "notes/unknown.dat").write_bytes(b"\0\1")
    (source / "model.gguf").write_bytes(b"other weights")
    out, report = run(source, method="rtn", data=None, include_files="notes")
    for name in ("chat_template.jinja", "notes/unknown.dat", "generation_config.json"):
        assert (out / name).read_bytes() == (source / name).read_bytes()
        assert not (out / name).is_symlink()
    assert not (out / "model.gguf").exists() and "model.gguf" in report["notices"][0]


def test_layers_that_the_model_never_builds_are_kept_and_declared_dense(run, source):
    extra = {
        "model.layers.4.eh_proj.weight": torch.randn(64, 128).half(),
        "mtp.layers.0.mlp.up_proj.weight": torch.randn(128, 64),
    }
    rewrite(source, extra)
    out, _ = run(source)
    index = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    for key, value in extra.items():
        torch.testing.assert_close(read_tensors(out)[key], value, rtol=0, atol=0)
        assert key in index
        assert key.removesuffix(".weight") in config_of(out)["quantization_config"]["ignore"]


def test_ignored_layers_stay_dense(run, tiny):
    out, _ = run(tiny(), ignore=["model.layers.0", "re:.*down_proj"])
    assert verify(out)["quantized"] == 18
    check_export(out, tiny())


def test_the_exports_recipe_runs_again(run, tiny):
    first, _ = run(tiny(), scheme="W4A16_ASYM", ignore=["*.o_proj"], damping=0.05)
    assert yaml.safe_load((first / "recipe.yaml").read_text())["damping"] == 0.05
    again, _ = run(tiny(), recipe=first / "recipe.yaml", group_size=None)
    torch.testing.assert_close(read_tensors(again), read_tensors(first), rtol=0, atol=0)


def flip_a_bit(out):
    data = bytearray((out / "model-00002.safetensors").read_bytes())
    data[-1] ^= 1
    (out / "model-00002.safetensors").write_bytes(data)


def set_in_config(out, **changes):
    config = config_of(out)
    config["quantization_config"] |= changes
    (out / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_bit, "checksum of model-00002"),
        (lambda out: (out / "model-00003.safetensors").unlink(), "missing"),
        (lambda out: (out / "model-00001.safetensors").write_bytes(b"cut"), "cut off"),
        (lambda out: set_in_config(out, ignore=["re:.*up_proj"]), "ignores quantized"),
        (lambda out: set_in_config(out, ignore=[]), "missing from the config's ignore"),
    ],
)
def test_verify_finds_damage(run, tiny, damage, message):
    out, _ = run(tiny(), method="rtn", ignore=["*.o_proj"])
    damage(out)
    with pytest.raises(RunError, match=message):
        verify(out)


@pytest.mark.parametrize("schedule", ["pipeline", "sequential"])
def test_numerical_faults_stop_the_run_and_name_the_place(run, source, tmp_path, schedule):
    sound, norm = read_tensors(source), "model.layers.1.post_attention_layernorm.weight"
    for changes, options, message in (
        ({norm: torch.full((64,), 6e4)}, {"dtype": "float16"}, r"float16 .* model\.layers\.1"),
        ({f"{UP}.weight": torch.full((128, 64), torch.nan)}, {}, f"{UP}.weight holds NaN"),
        ({"model.embed_tokens.weight": torch.zeros(256, 64)}, {}, "input was always zero"),
    ):
        rewrite(source, sound | changes)
        with pytest.raises(RunError, match=message):
            run(source, tmp_path / "out", schedule=schedule, overwrite=True, **options)
        assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("schedule", ["pipeline", "sequential"])
def test_a_run_whose_factorizations_fail_is_never_called_gptq(run, tiny, monkeypatch, schedule):
    factor = torch.linalg.cholesky_ex
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda matrix: factor(-matrix))
    with pytest.raises(RunError, match=r"GPTQ failed on 7 of 28.*could not be factored"):
        run(tiny(), schedule=schedule)


def test_a_fallback_is_reported_for_its_module(run, source):
    rewrite(source, {"model.layers.1.post_attention_layernorm.weight": torch.zeros(64)})
    _, report = run(source)
    (record,) = (module for module in report["modules"] if module["name"] == UP)
    assert record["method"] == "rtn" and "always zero" in record["fallback"]
    assert UP in report["notices"][0]


def test_an_unfinished_run_of_another_job_is_not_touched(run, tiny, rows, tmp_path):
    out = tmp_path / "out"
    run(tiny(), out, max_blocks=1)
    with pytest.raises(InputError, match=r"different data and group_size \(32, now 16\)"):
        run(tiny(), out, data=rows[:3], group_size=16)
    assert run(tiny(), out)[1]["resumed_blocks"] == 1


@pytest.mark.parametrize(("tied", "scheme"), [(True, "W4A16"), (False, "W8A16")])
def test_a_targeted_head_is_quantized_and_untied_openly(run, tiny, rows, tied, scheme):
    source = tiny(tie_word_embeddings=tied, layers=1)
    recipe = {"groups": [{"targets": ["re:.*lm_head"], "scheme": scheme}]}
    out, report = run(source, recipe=recipe, eval_data=rows)
    config, stored = json.loads((out / "config.json").read_text()), read_tensors(out)
    groups = config["quantization_config"]["config_groups"].values()
    assert not config["tie_word_embeddings"] and any("lm_head" in g["targets"] for g in groups)
    assert "lm_head.weight_packed" in stored and "lm_head.weight" not in stored
    assert any("untied" in notice for notice in report["notices"]) == tied
    assert report["modules"][-1]["name"] == "lm_head" and 0 < report["evaluation"]["kl"] < 0.05
    original, loaded = load(source), load(out)
    logits(loaded)  # which unpacks it
    assert 0 < distance(loaded.lm_head.weight, original.lm_head.weight) < 0.12
    assert torch.equal(loaded.model.embed_tokens.weight, original.model.embed_tokens.weight)
