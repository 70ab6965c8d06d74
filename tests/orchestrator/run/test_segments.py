"""`sequential` in segments, each of which starts from the original model's activations."""

import itertools
import json
import random

import pytest
import torch

from orchestrator import InputError, plan_job
from orchestrator.page import render_page
from orchestrator.run.schedules import Sequential, balanced, default_count, form_groups
from scripts.readback import check_export, decode, load
from scripts.tiny import token_rows
from workers.compress.grids import IntGrid
from workers.compress.problem import SolverSettings
from workers.compress.solver import solve
from workers.errors import WorkerLost
from workers.steps.writer import BlockWriter

SMALL = {"batch_tokens": 64}


def shards(folder):
    return {path.name: path.read_bytes() for path in sorted(folder.glob("*.safetensors"))}


def matches_the_original_inputs(out, source, block, rows):
    """Whether a block's first projection is as if solved on stock transformers' inputs."""
    name = f"model.layers.{block}.self_attn.q_proj"
    model = load(source)
    inputs = []
    module = model.get_submodule(name)
    module.register_forward_pre_hook(lambda _, args: inputs.append(args[0][0]))
    with torch.no_grad():
        for row in rows:
            model(torch.tensor([row]), use_cache=False)
        x = torch.cat(inputs)
        settings = SolverSettings(grid=IntGrid(bits=4, group_size=32))
        (solution,) = solve(module.weight[None], (x.T @ x)[None], settings, torch.float32)
    close = torch.isclose(decode(out)[f"{name}.weight"], solution.quantized.dense(), atol=1e-6)
    return close.all(1).float().mean() > 0.9


@pytest.mark.parametrize(
    ("blocks", "nodes", "corrects", "count"),
    [(80, 1, True, 1), (80, 4, False, 1), (80, 4, True, 8), (61, 16, True, 16), (8, 4, True, 2)],
)
def test_the_default_number_of_segments(blocks, nodes, corrects, count):
    assert default_count(blocks, nodes, corrects) == count


def test_groups_are_even_and_divide_no_node():
    assert sorted(map(len, form_groups("aaaaa", 2))) == [2, 3]
    assert form_groups("aa", 5) == [[0], [1]]
    assert form_groups("aabbcc", 6) == [[0, 1], [2, 3], [4, 5]]
    assert form_groups("aabbccdd", 2) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_cuts_are_the_most_even_that_there_are():
    draw = random.Random(0)
    for _ in range(50):
        costs = [draw.choice([1, 1, 7]) for _ in range(draw.randint(1, 9))]
        count = draw.randint(1, len(costs))
        runs = balanced(costs, count)
        assert all(runs) and list(itertools.chain(*runs)) == list(range(len(costs)))
        least = min(
            sum(sum(costs[a:b]) ** 2 for a, b in itertools.pairwise([0, *cuts, len(costs)]))
            for cuts in itertools.combinations(range(1, len(costs)), count - 1)
        )
        assert sum(sum(costs[at] for at in run) ** 2 for run in runs) == least


@pytest.mark.parametrize("family", ["llama", "gemma3n_text", "qwen2_moe"])
def test_a_segment_starts_from_the_original_model(run, tiny, rows, family):
    source = tiny(family)
    out, report = run(source, segments=2, correction=False, **SMALL)
    whole, _ = run(source, correction=False, **SMALL)
    cut = report["cuts"][1]
    assert matches_the_original_inputs(out, source, cut, rows)
    assert not matches_the_original_inputs(whole, source, cut, rows)
    assert list(shards(out).items())[:cut] == list(shards(whole).items())[:cut]


@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "W8A8", "smoothing": "smoothquant", "group_size": None},
        {"scheme": "FP8", "kv_cache": "fp8", "group_size": None},
        {"sparsity": "2:4"},
        {"target_bits": 5},
    ],
    ids=lambda options: "-".join(options),
)
def test_other_steps_work_in_segments(run, tiny, options):
    out, report = run(tiny(), segments=2, **options)
    whole, _ = run(tiny(), **options)
    same = [ours == shards(whole)[name] for name, ours in shards(out).items()]
    assert report["cuts"] == [0, 2] and same[:4] == [True, True, False, False]


def test_the_bytes_do_not_depend_on_who_took_a_segment(cluster, run, tiny, rows):
    source = tiny("mixtral", layers=6)
    alone, _ = run(source, segments=3, **SMALL)
    out, report = run(source, segments=3, workers=2, **SMALL)
    assert shards(out) == shards(alone)
    assert [worker["segments"] for worker in report["workers"]] == [[1, 3], [2]]
    assert "segment 1, 3" in render_page(report)
    assert "by segment 2/2 2/2 2/2" in (out / "shardline.log").read_text()
    sent = sum(worker["sent_bytes"] for worker in report["workers"])
    plan = plan_job(source, rows, segments=3, workers=2, group_size=32, **SMALL)
    assert sent == pytest.approx(plan["network_bytes"], rel=0.25)
    assert plan["cuts"] == report["cuts"]


def test_groups_of_several_workers_share_experts_in_the_first_forward(cluster, run, tiny, rows):
    source = tiny("mixtral")
    out, report = run(source, segments=2, workers=4, correction=False, **SMALL)
    assert [worker["segments"] for worker in report["workers"]] == [[1], [1], [2], [2]]
    assert matches_the_original_inputs(out, source, 2, rows)
    check_export(out, source)


def test_after_a_loss_the_saved_boundary_spares_the_first_forward(run, tiny, monkeypatch):
    source = tiny(layers=6)
    whole, _ = run(source, segments=3, **SMALL)
    finish = BlockWriter.finish
    calls = itertools.count(1)

    def failing(self):
        if next(calls) == 5:
            raise WorkerLost("gone")
        return finish(self)

    monkeypatch.setattr(BlockWriter, "finish", failing)
    out, report = run(source, segments=3, **SMALL)
    (worker,) = report["workers"]
    assert shards(out) == shards(whole) and report["restarts"] == ["gone"]
    assert [each["block"] for each in worker["traffic"]] == [4, 5]


def test_a_journal_without_cuts_resumes_as_one_segment(run, tiny, tmp_path):
    run(tiny(), tmp_path / "old", max_blocks=1)
    journal = tmp_path / "old.partial/.shardline/journal.jsonl"
    lines = list(map(json.loads, journal.read_text().splitlines()))
    lines[0]["notes"]["cuts"] = [0, 9]
    journal.write_text("".join(json.dumps(line) + "\n" for line in lines))
    with pytest.raises(InputError, match=r"the cuts \[0, 9\] do not fit"):
        run(tiny(), tmp_path / "old")
    del lines[0]["notes"]["cuts"]
    journal.write_text("".join(json.dumps(line) + "\n" for line in lines))
    out, report = run(tiny(), tmp_path / "old", segments=2)
    assert report["cuts"] == [0] and shards(out) == shards(run(tiny())[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"segments": 5}, "more than the model's 4 blocks"),
        ({"segments": 2, "schedule": "pipeline"}, "use --schedule sequential"),
        ({"segments": 2, "method": "rtn"}, "this recipe calibrates none"),
        ({"segments": 0}, "segments: input should be greater than 0"),
    ],
)
def test_segments_that_cannot_be_had_are_refused(run, tiny, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        run(tiny(), **options)
    assert not list(tmp_path.iterdir())


def test_an_attention_sink_is_rounded_more_exactly_before_a_cut(run, tiny, tmp_path):
    model = load(tiny(layers=2))
    rows = [[3, *(max(4, token) for token in row)] for row in token_rows([255] * 8)]
    embedding = model.model.embed_tokens.weight.data
    block = model.model.layers[0]
    # One channel of the first block fires for token 3 alone, as in trained models.
    embedding[:, 0] = block.self_attn.o_proj.weight.data[0] = 0
    embedding[3, 0] = 4 * embedding[3].norm()
    for projection in (block.mlp.gate_proj, block.mlp.up_proj):
        projection.weight.data[0] = 6 * torch.eye(embedding.shape[1])[0]
    model.save_pretrained(source := tmp_path / "model")

    def sinks_error(segments):
        out, _ = run(source, data=rows, segments=segments)
        states = (
            each(torch.tensor([[3]]), output_hidden_states=True).hidden_states[1].detach()
            for each in (model, load(out))
        )
        return float(torch.sub(*states).norm())

    assert sinks_error(2) < 0.7 * sinks_error(1)


def test_the_schedule_knows_which_workers_will_load_each_block(cluster, run, tiny):
    _, report = run(tiny(layers=6), workers=2, segments=3, **SMALL)
    owners = Sequential(tuple(report["cuts"])).owners(6, "aa")
    taken = {each["block"]: w["rank"] for w in report["workers"] for each in w["traffic"]}
    assert owners == [taken[block] for block in range(6)] == [0, 0, 1, 1, 0, 0]
