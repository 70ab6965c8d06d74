"""What the released version wrote must still open. `scripts/released_fixtures.py` made these."""

import hashlib
import json
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from orchestrator import evaluate, quantize, verify
from orchestrator.export.destination import Destination
from orchestrator.page import render_page
from orchestrator.planning import schemes
from orchestrator.recipe import load_recipe
from scripts.readback import check_export, read_tensors

RELEASED = Path(__file__).parents[2] / "released"
JOBS = json.loads((RELEASED / "runs/jobs.json").read_text())
REPORT = json.loads((RELEASED / "export/shardline-report.json").read_text())


def test_the_export_verifies_loads_and_evaluates_as_it_did():
    export, source = RELEASED / "export", RELEASED / "llama"
    verify(export)
    check_export(export, source)
    figures = evaluate(source, export, RELEASED / "chats.jsonl", dtype="float32", quiet=True)
    for name in ("kl", "perplexity", "original_perplexity", "tokens"):
        assert figures[name] == pytest.approx(REPORT["evaluation"][name], rel=1e-2)


def restricted(now, before):
    """`now` without the settings that were added since."""
    if isinstance(before, dict):
        return {name: restricted(now[name], before[name]) for name in before}
    if isinstance(before, list):
        return [restricted(*pair) for pair in zip(now, before, strict=True)]
    return now


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("recipe.yaml", json.loads((RELEASED / "recipe-settings.json").read_text())),
        ("export/recipe.yaml", REPORT["recipe"]),
    ],
)
def test_a_recipe_loads_to_the_same_settings(file, settings):
    loaded = load_recipe(RELEASED / file, {}).model_dump(mode="json")
    assert restricted(loaded, settings) == settings


def test_the_report_renders():
    page = render_page(REPORT)
    assert all(words in page for words in ("llama", "down_proj", "W4A16", "<svg"))


def layout(versions, shapes):
    return hashlib.sha256(json.dumps([1, versions, "torch.float32", shapes]).encode()).hexdigest()


def unfinished(name, out):
    """A copy of the run, as if it had been made with the libraries that are installed now."""
    job = JOBS[name]
    partial = shutil.copytree(RELEASED / f"runs/{name}.partial", f"{out}.partial")
    file = Path(partial, ".shardline/activations/index.json")
    index = json.loads(file.read_text())
    assert index["layout"] == layout(job["versions"], job["shapes"])
    index["layout"] = layout({each: version(each) for each in job["versions"]}, job["shapes"])
    file.write_text(json.dumps(index))
    return Path(partial)


@pytest.mark.parametrize("name", JOBS)
def test_an_unfinished_run_goes_on_from_its_snapshot(name, tmp_path):
    options = dict(JOBS[name]["options"])
    options["data"] = RELEASED / options["data"]
    # As after a checkout, the model's files have new dates.
    options["model"] = shutil.copytree(
        RELEASED / options["model"], tmp_path / "model", copy_function=shutil.copyfile
    )
    out = tmp_path / "out"
    shards = unfinished(name, out).glob("*.safetensors")
    committed = {path.name: path.read_bytes() for path in shards}
    report = quantize(out=out, **options)
    assert (report["resumed_blocks"], report["replayed_blocks"]) == (2, 0)
    assert len(committed) == 2
    if "gpt-oss" not in name:  # its form has changed
        assert {file: (out / file).read_bytes() for file in committed} == committed
    verify(out)

    # The snapshot was understood if the last block comes out as it does from a replay.
    replayed = tmp_path / "replayed"
    shutil.rmtree(unfinished(name, replayed) / ".shardline/activations")
    assert quantize(out=replayed, **options)["replayed_blocks"] == 2
    ours, expected = (load_file(each / "model-00003.safetensors") for each in (out, replayed))
    packed = [key for key in expected if key.endswith("weight_packed")]
    same = [(ours[key] == expected[key]).float().mean() for key in packed]
    assert sum(same) / len(same) > 0.9


def test_an_unfinished_gpt_oss_run_keeps_its_codes_in_the_form_that_vllm_loads(tmp_path):
    options = dict(JOBS["sequential-gpt-oss"]["options"])
    options |= {name: RELEASED / options[name] for name in ("data", "model")}
    out = tmp_path / "out"
    old = load_file(unfinished("sequential-gpt-oss", out) / "model-00001.safetensors")
    old = {key: tensor.clone() for key, tensor in old.items()}
    assert quantize(out=out, **options)["resumed_blocks"] == 2
    new = read_tensors(out)
    assert not [key for key in new if "gate_proj" in key] and not list(tmp_path.glob("out.*"))
    expert = "model.layers.0.mlp.experts.1"
    for part in ("weight_packed", "weight_scale", "bias"):
        assert torch.equal(new[f"{expert}.w13_{part}"][::2], old[f"{expert}.gate_proj.{part}"])
        assert torch.equal(new[f"{expert}.w13_{part}"][1::2], old[f"{expert}.up_proj.{part}"])
        assert torch.equal(new[f"{expert}.w2_{part}"], old[f"{expert}.down_proj.{part}"])
    assert not [notice for notice in verify(out)["notices"] if "vLLM" in notice]


@pytest.mark.parametrize("scheme", ["W6A8", "W4A8_ASYM"])
def test_blocks_with_a_byte_for_each_weight_are_packed_even_if_the_export_fails_once(
    run, tiny, tmp_path, monkeypatch, scheme
):
    source, out = tiny(layers=3), tmp_path / "resumed"
    with monkeypatch.context() as released:
        released.setattr(schemes, "_is_packed_for_vllm", lambda *_: False)
        run(source, out, scheme=scheme, max_blocks=2)
    assert not [key for key in read_tensors(tmp_path / "resumed.partial") if "packed" in key]
    with monkeypatch.context() as failing, pytest.raises(ZeroDivisionError):
        failing.setattr(Destination, "discard", lambda *_: 1 / 0)
        run(source, out, scheme=scheme)
    assert run(source, out, scheme=scheme)[1]["resumed_blocks"] == 3
    expected = read_tensors(run(source, scheme=scheme)[0])
    torch.testing.assert_close(read_tensors(out), expected, rtol=0, atol=0)
