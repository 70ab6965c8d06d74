"""`assistant_only`: every token is run, and only the marked ones are in the statistics."""

import dataclasses

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from orchestrator import InputError, evaluate, plan_job
from orchestrator.source import model_info
from scripts.readback import load
from scripts.tiny import token_rows
from workers.compress.hessian import Hessian

ROWS = token_rows([48, 48, 44, 40])
HALF = 24
SCHEDULES = [{"schedule": "pipeline"}, {"schedule": "sequential"}]


def marked(counts):
    return [{"input_ids": r, "loss_mask": [int(counts(at)) for at in range(len(r))]} for r in ROWS]


def tensors_of(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"method": "awq", "sparsity": "2:4", "pruning": "wanda"}),
        ("qwen3_moe", {"scheme": "FP8", "group_size": None, "smoothing": "smoothquant"}),
        ("qwen3_moe", {}),
        ("llama4_text", {}),
    ],
)
def test_tokens_that_no_counted_one_reads_change_nothing(run, tiny, family, options, schedule):
    """They come last, so any statistic that took them would differ."""
    data = marked(lambda at: at < HALF)
    other = [
        row | {"input_ids": row["input_ids"][:HALF] + row["input_ids"][: HALF - 1 : -1]}
        for row in data
    ]
    other = [row | {"input_ids": [*row["input_ids"][:-1], 7]} for row in other]
    source = tiny(family, layers=2)
    (a, report), (b, _) = (
        run(source, data=each, assistant_only=True, **options, **schedule) for each in (data, other)
    )
    assert max(module["tokens"] for module in report["modules"]) == 4 * HALF
    ours = tensors_of(a)
    for key, tensor in tensors_of(b).items():
        close = torch.isclose(tensor.double(), ours[key].double(), rtol=1e-4, atol=0)
        assert close.float().mean() > 0.98, key


@pytest.mark.parametrize("options", [*SCHEDULES, {"segments": 2}, {"max_blocks": 1}])
def test_the_answers_statistics_are_those_after_the_whole_prompt(run, tiny, monkeypatch, options):
    """The prompt must pass the experts too, or later attention would read other keys."""
    source = tiny("qwen3_moe", layers=2)
    seen = []
    matrix = Hessian.matrix
    monkeypatch.setattr(Hessian, "matrix", lambda self: seen.append(matrix(self)) or matrix(self))
    settings = {"assistant_only": True, "correction": False, "data": marked(lambda at: at >= HALF)}
    settings["ignore"] = [r"re:(?!.*layers\.1\.self_attn\.o_proj).*"]
    out, _ = run(source, **settings, **options)
    if "max_blocks" in options:
        assert run(source, out, **settings)[1]["resumed_blocks"] == 1

    model = load(source)
    inputs = []
    layer = model.model.layers[1].self_attn.o_proj
    layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0][0, HALF:].detach()))
    for row in ROWS:
        model(torch.tensor([row]))
    x = torch.cat(inputs)
    torch.testing.assert_close(seen[-1], x.T @ x, rtol=1e-3, atol=1e-3)


def test_a_mask_of_all_tokens_changes_no_byte(run, tiny):
    source = tiny("qwen3_moe", layers=2)
    data = marked(lambda _: True)
    plain, masked = (run(source, data=data, assistant_only=each)[1] for each in (False, True))
    assert plain["shards"] == masked["shards"]


def test_the_caches_scales_span_the_prompt_too(run, tiny):
    data = marked(lambda at: at == HALF)
    options = {"data": data, "kv_cache": "fp8", "schedule": "pipeline", "samples": len(data)}
    whole, masked = (
        tensors_of(run(tiny(layers=2), assistant_only=each, **options)[0]) for each in (False, True)
    )
    keys = [key for key in whole if key.endswith(("k_scale", "v_scale"))]
    assert len(keys) == 4 and all(torch.equal(whole[key], masked[key]) for key in keys)


def test_evaluation_scores_only_the_marked_tokens(tiny):
    source = tiny(layers=2)
    data = marked(lambda at: at >= HALF)
    figures = evaluate(source, source, data, assistant_only=True, quiet=True, threads=1)
    model = load(source)
    losses = [
        F.cross_entropy(model(ids[None]).logits[0, HALF - 1 : -1], ids[HALF:], reduction="none")
        for ids in map(torch.tensor, ROWS)
    ]
    assert figures["tokens"] == sum(map(len, losses))
    assert figures["perplexity"] == pytest.approx(torch.cat(losses).mean().exp().item(), rel=1e-4)


def test_an_input_that_is_not_by_token_is_refused_by_name(run, tiny, monkeypatch):
    observe = model_info.observe
    name = "model.layers.1.mlp.down_proj"

    def without(*args):
        traits = observe(*args)
        return dataclasses.replace(traits, by_token=traits.by_token - {name})

    monkeypatch.setattr(model_info, "observe", without)
    options = {"data": marked(bool), "assistant_only": True, "group_size": 32, "quiet": True}
    for call in (run, plan_job):
        with pytest.raises(InputError, match=f"which tokens reach {name},"):
            call(tiny(layers=2), **options)
    assert run(tiny(layers=2), ignore=[name], **options)[1]["data"]["counted_tokens"] == 176
