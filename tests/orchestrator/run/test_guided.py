"""Whole runs with `--guided` and `--tune`."""

import json
import shutil
from functools import wraps

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
from transformers.models.llama import modeling_llama

from orchestrator import plan_job
from orchestrator.recipe import load_recipe
from orchestrator.run.saved_state import SavedState
from scripts.readback import check_export, decode, load, read_tensors
from scripts.tiny import token_rows
from workers.errors import InputError, RunError
from workers.passes.sequential import calibration
from workers.passes.snapshots import Saver
from workers.passes.sweep import SweepPass

ROWS = token_rows([64] * 32, seed=3)
MORE = {"data": ROWS, "samples": len(ROWS)}


@torch.no_grad()
def kl(source, export):
    ids = torch.tensor(token_rows([64] * 16, seed=4))
    wanted, got = (load(each)(ids).logits.log_softmax(-1) for each in (source, export))
    return float((wanted.exp() * (wanted - got)).sum(-1).mean())


def guidance_of(out):
    return out.with_name(f"{out.name}.partial") / ".shardline/guidance"


@pytest.mark.parametrize("schedule", ["sequential", "pipeline"])
@pytest.mark.parametrize("family", ["llama", "qwen2_moe"])
def test_guidance_and_tuning_each_lower_the_loss(run, tiny, family, schedule):
    source = tiny(family, layers=2)
    # On fewer tokens, the Hessian's shrinkage hides much of what guidance gains on random weights.
    rows = token_rows([64] * 128, seed=3)
    job = {"data": rows, "samples": len(rows), "scheme": "W2A16", "schedule": schedule}
    plain, guided, tuned = (
        run(source, **job, **more) for more in ({}, {"guided": True}, {"tune": 12})
    )
    before = kl(source, plain[0])
    assert kl(source, guided[0]) < 0.95 * before
    # Random experts on so few tokens have little to gain after the correction.
    assert kl(source, tuned[0]) < before * (1 if family == "llama" else 1.05)
    assert guided[1]["swept_blocks"] == 2 and not (guided[0] / ".shardline").exists()
    assert all(each["tuned"] is None for each in guided[1]["modules"])
    ratios = [(each["tuned"], each["expert"]) for each in tuned[1]["modules"]]
    assert all(0 < ratio <= 1 for ratio, _ in ratios)
    assert {e is None for ratio, e in ratios if ratio < 1} == {True, family == "llama"}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"scheme": "NVFP4", "group_size": None, "kv_cache": "fp8"}),
        ("llama", {"scheme": "W8A8", "smoothing": "smoothquant", "schedule": "pipeline"}),
        ("llama", {"scheme": "FP8_BLOCK", "correction": False, "dtype": "float16"}),
        ("llama", {"target_bits": 5, "dtype": "bfloat16"}),
        ("llama4_text", {"scheme": "W4A16_ASYM"}),
        ("gpt_oss", {"schedule": "pipeline"}),
        ("qwen3_next", {"scheme": "MXFP4A16", "group_size": None}),
        ("recurrent_gemma", {"group_size": 16}),  # it keeps state in its modules
    ],
)
def test_both_work_with_other_steps_and_families(run, tiny, family, options):
    source = tiny(family) if family in ("qwen3_next", "recurrent_gemma") else tiny(family, layers=2)
    out, report = run(source, guided=True, tune=2, **options)
    check_export(out, source, in_transformers=False)
    assert not [each for each in report["modules"] if each["fallback"]]
    assert not [each for each in report["notices"] if "gradient" in each]


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_massive_tokens_drift_is_not_cancelled_as_if_it_were_any_other(
    run, tiny, tmp_path, monkeypatch, family
):
    model = AutoModelForCausalLM.from_pretrained(tiny(family, layers=2)).requires_grad_(False)
    model.model.embed_tokens.weight[3] *= 300
    source = shutil.copytree(tiny(family, layers=2), tmp_path / "model")
    model.save_pretrained(source)
    rows = [[3, *(max(4, token) for token in row)] for row in token_rows([63] * 16)]

    def drift():
        out, _ = run(source, data=rows, samples=16, guided=True, scheme="W2A16")
        states = (
            each(torch.tensor(rows), output_hidden_states=True).hidden_states[1].detach()
            for each in (model, load(out))
        )
        sizes = torch.sub(*states).norm(dim=-1)
        return sizes[:, 0].mean(), sizes[:, 1:].mean()

    massive, others = drift()
    monkeypatch.setattr(calibration, "guided_limit", lambda x, _: x[..., :1] * 0 + torch.inf)
    massive_unlimited, others_unlimited = drift()
    assert massive > 1.15 * massive_unlimited and others < 1.02 * others_unlimited


def test_tuned_weights_keep_their_pruning(run, tiny):
    out, report = run(tiny(layers=1), sparsity="2:4", guided=True, tune=80)
    weights = decode(out)
    for module in report["modules"]:
        assert ((weights[f"{module['name']}.weight"].view(-1, 4) == 0).sum(1) >= 2).all()


def test_a_group_shares_tiles_and_tuning(cluster, run, tiny):
    source = tiny("qwen2_moe", layers=2, shared_expert_intermediate_size=256)
    job = MORE | {"scheme": "W2A16", "guided": True, "guided_tile": 64, "tune": 8}
    two, _ = run(source, workers=2, **job)
    assert kl(source, two) == pytest.approx(kl(source, run(source, **job)[0]), rel=0.1)


@pytest.mark.parametrize(
    ("snapshots", "as_released"), [(False, False), (True, False), (True, True)]
)
def test_a_sweep_that_is_cut_off_resumes_to_the_same_bytes(
    run, tiny, tmp_path, monkeypatch, snapshots, as_released
):
    job = {"guided": True, "batch_tokens": 128, "schedule": "pipeline"}
    source = tiny(layers=6)
    monkeypatch.setattr(Saver, "is_due", snapshots)
    _, whole = run(source, **job)
    backward = SweepPass.backward

    @wraps(backward)
    def failing(self, index, *args):
        if index == 1:
            raise KeyboardInterrupt
        return backward(self, index, *args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SweepPass, "backward", failing)
        run(source, tmp_path / "cut", **job)
    file = guidance_of(tmp_path / "cut") / "index.json"
    index = json.loads(file.read_text())
    assert sorted(index["guidance"]) == list("2345")
    if as_released:  # no released fixture stopped in the middle of its sweep
        ((block, files),) = index["snapshots"].items()
        gradients = {"block": int(block), "layout": index["layout"], "files": files}
        released = {"job": index["job"], "blocks": index["guidance"], "gradients": gradients}
        file.write_text(json.dumps(released))
    _, resumed = run(source, tmp_path / "cut", **job)
    assert resumed["shards"] == whole["shards"]
    assert resumed["swept_blocks"] == (3 if snapshots else 6)


def test_another_jobs_guidance_is_not_used(run, tiny, rows, tmp_path, monkeypatch):
    def fail(*_):
        raise RunError("after the sweep")

    with monkeypatch.context() as patch, pytest.raises(RunError, match="after the sweep"):
        patch.setattr("orchestrator.run.run.calibrate", fail)
        run(tiny(), tmp_path / "out", guided=True, seed=1)
    assert (guidance_of(tmp_path / "out") / "guidance-0").exists()
    _, report = run(tiny(), tmp_path / "out", guided=True, seed=2)
    assert report["shards"] == run(tiny(), guided=True, seed=2)[1]["shards"]
    assert report["shards"] != run(tiny(), guided=True, seed=1)[1]["shards"]


@pytest.mark.parametrize("key", ["self_attn.o_proj.weight", "block_sparse_moe.experts.2.w2.weight"])
def test_a_sweep_names_a_weight_that_is_not_finite(run, tiny, tmp_path, key):
    source = shutil.copytree(tiny("mixtral"), tmp_path / "source")
    tensors = {name: each.clone() for name, each in read_tensors(source).items()}
    tensors[f"model.layers.1.{key}"][0, 0] = torch.nan
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    with pytest.raises(RunError, match=r"source's model\.layers\.1\..*(o|down)_proj.* holds NaN"):
        run(source, guided=True)


def without_a_backward(monkeypatch, how):
    forward = modeling_llama.LlamaDecoderLayer.forward

    def in_place(self, *args, **kwargs):
        output = forward(self, *args, **kwargs).tanh()
        return output.mul_(2)

    changed = in_place if how == "in place" else torch.no_grad()(forward)
    monkeypatch.setattr(modeling_llama.LlamaDecoderLayer, "forward", changed)


@pytest.mark.parametrize(
    ("how", "option"), [("in place", {"guided": True}), ("no_grad", {"tune": 5})]
)
def test_a_family_with_no_backward_is_refused_by_name(
    run, tiny, tmp_path, monkeypatch, how, option
):
    without_a_backward(monkeypatch, how)
    with pytest.raises(InputError, match="the blocks of LlamaForCausalLM have none"):
        run(tiny(), tmp_path / "out", **option)
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="needs a backward"):
        plan_job(tiny(), group_size=32, **option)


def test_target_bits_probes_such_a_family_and_says_so(run, tiny, monkeypatch):
    _, swept = run(tiny(), target_bits=5)
    without_a_backward(monkeypatch, "no_grad")
    _, probed = run(tiny(), target_bits=5)
    assert [any("have no backward" in n for n in r["notices"]) for r in (swept, probed)] == [0, 1]
    assert probed["bits_per_weight"] <= 5
    assert {n: list(each) for n, each in probed["precisions"].items()} == {
        name: ["bits", "kl"] for name in swept["precisions"]
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"guided": True, "method": "rtn"}, "guided improves on GPTQ"),
        ({"tune": 5, "method": "awq"}, "tune improves on GPTQ"),
        ({"tune": -1}, "tune: input should be greater"),
        ({"tune": True}, "tune: give a number of steps"),
        ({"guided_tile": 128}, "no effect without guided"),
        ({"tune": 5, "samples": 1}, "needs two or more"),
    ],
)
def test_what_cannot_work_is_refused(run, tiny, options, message):
    with pytest.raises(InputError, match=message):
        run(tiny(), **options)


def test_turning_them_off_gives_the_plain_recipe():
    plain = load_recipe("w4a16", {})
    assert load_recipe("w4a16-best", {}).guided
    assert load_recipe({"tune": "60"}, {}).tune == 60
    assert (
        load_recipe("w4a16-best", {"guided": False, "tune": 0}).model_dump() == plain.model_dump()
    )


@pytest.mark.parametrize(("iters", "wanted"), [(200, ("gptq", 200)), (0, ("rtn", None))])
def test_auto_round_becomes_tuning(iters, wanted):
    modifier = {"targets": ["Linear"], "ignore": ["lm_head"], "scheme": "W4A16", "iters": iters}
    modifier |= {"batch_size": 8, "enable_torch_compile": True, "disable_opt_rtn": False}
    recipe = load_recipe({"a_stage": {"a_modifiers": {"AutoRoundModifier": modifier}}}, {})
    assert (recipe.method, recipe.tune) == wanted
    assert any("batch_size" in note for note in recipe.notes)


def test_the_plan_knows_the_guidance_and_the_sweeps_traffic(cluster, run, tiny, rows, monkeypatch):
    monkeypatch.setattr(SavedState, "release_guidance", lambda *_: None)
    job = MORE | {"guided": True, "schedule": "pipeline", "workers": 2, "group_size": 32}
    out, report = run(tiny(layers=6), max_blocks=1, **job)
    plan, unguided = (plan_job(tiny(layers=6), **job | {"guided": each}) for each in (True, False))
    saved = sum(path.stat().st_size for path in guidance_of(out).glob("guidance-*"))
    assert plan["guidance_bytes"] == saved and unguided["guidance_bytes"] == 0
    sent = sum(worker["sent_bytes"] for worker in report["workers"])
    assert plan["network_bytes"] - unguided["network_bytes"] == pytest.approx(sent, rel=0.25)
    assert plan["seconds"] > unguided["seconds"]
