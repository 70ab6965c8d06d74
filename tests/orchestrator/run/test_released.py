"""What released versions wrote must still open. `tests/support/released_fixtures.py` made these."""

import hashlib
import json
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from orchestrator import evaluate, quantize, verify
from orchestrator.export.folder_output import FolderOutput
from orchestrator.page import render_page
from orchestrator.plan import schemes
from orchestrator.recipe import load_recipe
from orchestrator.run.source_files import SourceFiles
from orchestrator.source.model_info import ModelInfo
from scripts.readback import check_export, read_tensors

RELEASED = Path(__file__).parents[2] / "released"
JOBS = json.loads((RELEASED / "runs/jobs.json").read_text())
REPORT = json.loads((RELEASED / "export/shardline-report.json").read_text())
SECOND = RELEASED / "second"
SECOND_JOBS = json.loads((SECOND / "jobs.json").read_text())


def report_of(export):
    return json.loads((export / "shardline-report.json").read_text())


@pytest.mark.parametrize("export", [RELEASED / "export", SECOND / "export"], ids=["1st", "2nd"])
def test_the_export_verifies_loads_and_evaluates_as_it_did(export):
    source = RELEASED / "llama"
    verify(export)
    check_export(export, source)
    figures = evaluate(source, export, RELEASED / "chats.jsonl", dtype="float32", quiet=True)
    for name in ("kl", "perplexity", "original_perplexity", "tokens"):
        assert figures[name] == pytest.approx(report_of(export)["evaluation"][name], rel=1e-2)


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
        ("second/export/recipe.yaml", report_of(SECOND / "export")["recipe"]),
    ],
)
def test_a_recipe_loads_to_the_same_settings(file, settings):
    loaded = load_recipe(RELEASED / file, {}).model_dump(mode="json")
    assert restricted(loaded, settings) == settings


@pytest.mark.parametrize("report", [REPORT, report_of(SECOND / "export")], ids=["1st", "2nd"])
def test_the_report_renders(report):
    page = render_page(report)
    assert all(words in page for words in ("llama", "down_proj", "W4A16", "<svg"))


def layout(versions, shapes):
    return hashlib.sha256(json.dumps([1, versions, "torch.float32", shapes]).encode()).hexdigest()


def unfinished(name, out):
    return with_installed_libraries(RELEASED / f"runs/{name}.partial", JOBS[name], out)


def with_installed_libraries(run, job, out):
    """A copy of the run, as if it had been made with the libraries that are installed now."""
    partial = shutil.copytree(run, f"{out}.partial")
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
    assert same_codes_in_last_block(out, replayed) > 0.9


def same_codes_in_last_block(*exports):
    ours, expected = (load_file(*each.glob("model-00003*")) for each in exports)
    packed = [key for key in expected if key.endswith("weight_packed")]
    return sum((ours[key] == expected[key]).float().mean() for key in packed) / len(packed)


def second_run(name, out):
    """Its rows, micro-batches and libraries are those of the first release's `pipeline` run."""
    return with_installed_libraries(SECOND / name, JOBS["pipeline"], out)


def move_guidance(partial, model):
    """Guidance holds only for the very files that were swept, and a checkout gives new dates."""
    header = json.loads((partial / ".shardline/journal.jsonl").read_text().splitlines()[0])
    files = SourceFiles(ModelInfo(model, False), {})
    job = json.dumps(
        [header["fingerprint"] | {"model": files.quick}, files.version], sort_keys=True
    )
    file = partial / ".shardline/guidance/index.json"
    index = json.loads(file.read_text()) | {"job": hashlib.sha256(job.encode()).hexdigest()}
    file.write_text(json.dumps(index))


@pytest.mark.parametrize("name", ["segments", "guided", "bucket"])
def test_a_run_of_the_second_release_goes_on_with_nothing_done_again(
    name, tmp_path, request, bfloat16_units
):
    bfloat16_units(True)  # a new run would now compute in bfloat16
    options = SECOND_JOBS[name] | {"data": RELEASED / "rows.jsonl", "max_blocks": None}
    model = RELEASED / "llama"
    bucket = request.getfixturevalue("bucket") if name == "bucket" else None

    def finish(partial):
        out = partial.with_suffix("")
        if bucket is None:
            return out, quantize(model, out, **options)
        url = bucket.upload(partial, out.name)
        report = quantize(bucket.upload(model, "llama"), url, **options)
        return bucket.download(out.name, out), report

    run = "bucket" if bucket else f"{name}.partial"
    partial = second_run(run, tmp_path / "out")
    if name == "guided":
        move_guidance(partial, model)
    committed = {path.name: path.read_bytes() for path in partial.glob("*.safetensors")}
    out, report = finish(partial)
    assert report["resumed_blocks"] == len(committed) == SECOND_JOBS[name]["max_blocks"]
    assert (report["replayed_blocks"], report["swept_blocks"], report["restarts"]) == (0, 0, [])
    assert report["dtype"] == "float32"
    assert report["cuts"] == ([0, 1] if name == "segments" else [0])
    assert {file: (out / file).read_bytes() for file in committed} == committed
    assert verify(out)["checksums"] == len(report["shards"])
    check_export(out, model)

    # What was saved was understood if the last block comes out as it does with nothing saved.
    partial = second_run(run, tmp_path / "replayed")
    for saved in ("activations", "guidance"):
        shutil.rmtree(partial / ".shardline" / saved, ignore_errors=True)
    replayed, report = finish(partial)
    assert report["replayed_blocks"] and bool(report["swept_blocks"]) == (name != "segments")
    assert same_codes_in_last_block(out, replayed) > 0.9


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_a_retry_over_the_second_releases_export_is_accepted(tmp_path, bfloat16_units, dtype):
    bfloat16_units(True)
    out = shutil.copytree(SECOND / "export", tmp_path / "out")
    options = SECOND_JOBS["export"] | {"eval_data": RELEASED / "chats.jsonl", "dtype": dtype}
    before = {path: path.read_bytes() for path in out.iterdir()}
    report = quantize(RELEASED / "llama", out, RELEASED / "rows.jsonl", **options)
    assert report == report_of(SECOND / "export")
    assert {path: path.read_bytes() for path in out.iterdir()} == before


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


def test_a_damaged_shard_is_not_rewritten_in_the_newer_form(tmp_path):
    options = dict(JOBS["sequential-gpt-oss"]["options"])
    options |= {name: RELEASED / options[name] for name in ("data", "model")}
    shard = unfinished("sequential-gpt-oss", tmp_path / "out") / "model-00001.safetensors"
    data = shard.read_bytes()
    shard.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    report = quantize(out=tmp_path / "out", **options)
    assert report["resumed_blocks"] == 1
    assert "damaged shards: blocks [0] are done again" in report["notices"]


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
        failing.setattr(FolderOutput, "discard", lambda *_: 1 / 0)
        run(source, out, scheme=scheme)
    assert run(source, out, scheme=scheme)[1]["resumed_blocks"] == 3
    expected = read_tensors(run(source, scheme=scheme)[0])
    torch.testing.assert_close(read_tensors(out), expected, rtol=0, atol=0)
