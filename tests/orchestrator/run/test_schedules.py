import threading
import time

import pytest
import torch

from orchestrator import ShardedModel, evaluate
from orchestrator.cluster.pool import WorkerPool
from orchestrator.run.journal import Journal
from scripts.readback import check_export, decode, distance, load, read_tensors
from scripts.tiny import token_rows
from workers.compress.grids import IntGrid
from workers.compress.hessian import Hessian
from workers.compress.problem import SolverSettings
from workers.compress.solver import solve
from workers.formats import shards
from workers.passes.sequential import stages
from workers.steps.block import BlockState

SCHEDULES = pytest.mark.parametrize("schedule", ["pipeline", "sequential"])
MANY = token_rows([64] * 48, seed=3)
HELD_OUT = token_rows([64] * 8, seed=4)


def shard_bytes(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


def kl(source, out):
    return evaluate(source, out, HELD_OUT, threads=1, quiet=True)["kl"]


def agreement(first, second):
    """The share of packed words that are equal. Sums in another order flip a few codes."""
    a, b = read_tensors(first), read_tensors(second)
    words = [(a[key] == b[key]).flatten() for key in a if key.endswith("_packed")]
    return float(torch.cat(words).float().mean())


def by_whole_model(source, name, rows, rounded=None):
    """One projection solved from the inputs that stock transformers gives it, row by row."""
    model, inputs = load(source), []
    weight = model.get_submodule(name).weight.detach().clone()
    model.load_state_dict(rounded or {}, strict=False)
    model.get_submodule(name).register_forward_pre_hook(lambda _, args: inputs.append(args[0][0]))
    with torch.no_grad():
        for row in rows:
            model(torch.tensor([row]), use_cache=False)
    x, settings = torch.cat(inputs), SolverSettings(grid=IntGrid(bits=4, group_size=32))
    return solve(weight[None], (x.T @ x)[None], settings, torch.float32)[0].quantized.dense()


def rows_alike(a, b):
    return float(torch.isclose(a, b, atol=1e-6).all(1).float().mean())


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gemma3n_text"])
def test_replay_across_two_workers_equals_the_ordinary_forward(cluster, tiny, family):
    ids = torch.tensor(token_rows([24] * 3))
    mask = (torch.arange(24) < torch.tensor([[24], [13], [3]])).long()
    with torch.no_grad():
        expected = load(tiny(family))(input_ids=ids, attention_mask=mask, use_cache=False).logits
    with ShardedModel.from_pretrained(tiny(family), workers=2, threads=1) as model:
        ours = model(input_ids=ids, attention_mask=mask).logits
    assert distance(ours[mask.bool()], expected[mask.bool()]) < 1e-6


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gemma3n_text"])
def test_pipeline_solves_on_the_ordinary_forwards_inputs_without_padding(run, tiny, rows, family):
    out, report = run(tiny(family), schedule="pipeline", correction=False)
    for leaf in ("self_attn.q_proj", "mlp.up_proj", "mlp.down_proj"):
        name = f"model.layers.3.{leaf}"
        expected = by_whole_model(tiny(family), name, rows)
        assert rows_alike(decode(out)[f"{name}.weight"], expected) > 0.9
        (record,) = (module for module in report["modules"] if module["name"] == name)
        assert (record["method"], record["tokens"]) == ("gptq", sum(map(len, rows)))


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_without_the_correction_sequential_is_classic_gptq(run, tiny, rows, family):
    out, report = run(tiny(family), recipe={"correction": False})
    rounded = decode(out)
    for name in ("model.layers.2.self_attn.o_proj", "model.layers.3.mlp.down_proj"):
        expected = by_whole_model(tiny(family), name, rows, rounded)
        assert rows_alike(rounded[f"{name}.weight"], expected) > 0.9
    assert {module["correction"] for module in report["modules"]} == {None}


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_pipeline_writes_the_same_bytes_on_any_ring_with_no_room_to_queue(
    cluster, run, tiny, family
):
    options = {"schedule": "pipeline", "batch_tokens": 64}
    alone, _ = run(tiny(family), **options)
    ring, report = run(tiny(family), workers=2, host_memory=1, **options)
    assert shard_bytes(ring) == shard_bytes(alone)
    for worker in report["workers"]:
        assert worker["peak_activation_bytes"] == 0 < worker["spilled_bytes"]
        assert worker["prefetched"] and worker["sent_bytes"]


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_sequential_on_two_workers_repeats_itself_and_loses_as_little_as_one(
    cluster, run, tiny, family
):
    source = tiny(family, intermediate_size=256)  # wide enough to be split by rows
    options = {"data": MANY, "batch_tokens": 512}
    alone, _ = run(source, **options)
    first, report = run(source, workers=2, **options)
    spilled, _ = run(source, workers=2, host_memory=1, **options)
    assert shard_bytes(first) == shard_bytes(spilled)
    assert kl(source, first) == pytest.approx(kl(source, alone), rel=0.1)
    assert all(worker["seconds"]["solve"] and worker["sent_bytes"] for worker in report["workers"])
    check_export(first, source)


@SCHEDULES
def test_more_workers_than_rows_blocks_or_experts_finish(cluster, run, tiny, rows, schedule):
    source = tiny("mixtral", layers=2, num_local_experts=2, num_experts_per_tok=1)
    out, report = run(source, data=rows[:2], workers=3, batch_tokens=64, schedule=schedule)
    check_export(out, source)
    assert [sum(tokens) for tokens in report["tokens_per_expert"].values()] == [128, 128]


@SCHEDULES
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_padding_counts_for_nothing(run, tiny, rows, family, schedule):
    source = tiny(family, layers=1)
    padded, together = run(source, schedule=schedule)
    apart, alone = run(source, schedule=schedule, batch_tokens=1)
    assert agreement(padded, apart) > 0.9
    assert [m["tokens"] for m in together["modules"]] == [m["tokens"] for m in alone["modules"]]


# Gemma 2 normalizes each branch before adding it, and Granite scales it.
@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {}), ("gemma2", {}), ("granite", {"residual_multiplier": 0.22}), ("mixtral", {})],
)
def test_the_correction_lowers_the_loss_on_other_rows(run, tiny, family, settings):
    source = tiny(family, **settings)
    corrected, _ = run(source, data=MANY)
    classic, _ = run(source, data=MANY, recipe={"correction": False})
    assert kl(source, corrected) < 0.95 * kl(source, classic)


def test_the_correction_does_not_overfit_a_few_short_rows(run, tiny):
    few = token_rows([12] * 8)
    corrected, _ = run(tiny(), data=few)
    classic, _ = run(tiny(), data=few, recipe={"correction": False})
    assert kl(tiny(), corrected) < 1.05 * kl(tiny(), classic)


@SCHEDULES
def test_what_is_held_does_not_follow_the_number_of_blocks(run, tiny, rows, schedule):
    def held(blocks):
        _, report = run(tiny(layers=blocks), data=rows[:4], schedule=schedule)
        (worker,) = report["workers"]
        largest = max(shard["nbytes"] for shard in report["shards"])
        return worker["peak_onloaded_bytes"], worker["peak_activation_bytes"], largest

    assert held(40) == pytest.approx(held(4), rel=0.05)


def test_a_slow_writer_is_waited_for(cluster, run, tiny, monkeypatch, tmp_path):
    def slow_down(context, group):
        save = shards.save_file

        def slowly(*args, **kwargs):
            time.sleep(1.2)
            (tmp_path / "slept").touch()
            save(*args, **kwargs)

        shards.save_file = slowly

    start = WorkerPool.start
    monkeypatch.setattr(
        WorkerPool, "start", lambda c, *a: (start(c, *a), c.assign(slow_down, rank=1)())
    )
    out, report = run(tiny(), workers=2, schedule="pipeline", batch_tokens=64)
    assert (tmp_path / "slept").exists() and not report["restarts"]
    check_export(out, tiny())


@SCHEDULES
def test_a_block_is_saved_beside_the_next_and_committed_before_that_ends(
    run, tiny, monkeypatch, schedule
):
    events = []
    began = [threading.Event() for _ in range(4)]
    begin, save, commit = BlockState.__init__, shards.save_file, Journal.commit

    def begin_block(block, *args, **kwargs):
        begin(block, *args, **kwargs)
        began[block.plan.index].set()

    def save_once_the_next_began(tensors, path, **kwargs):
        following = path.name.removeprefix("model-")[:5]  # shards count from 1
        if following.isdigit() and int(following) < 4:
            assert began[int(following)].wait(60), "the next block waits for this shard"
        save(tensors, path, **kwargs)

    def finish_block(block, finish=BlockState.finish):
        events.append(f"solved {block.plan.index}")
        return finish(block)

    def slowly(hessian, x, add=Hessian.add):
        time.sleep(0.02)
        add(hessian, x)

    monkeypatch.setattr(BlockState, "__init__", begin_block)
    monkeypatch.setattr(BlockState, "finish", finish_block)
    monkeypatch.setattr(shards, "save_file", save_once_the_next_began)
    monkeypatch.setattr(Hessian, "add", slowly)
    monkeypatch.setattr(Journal, "commit", lambda j, r: (events.append(r.index), commit(j, r)))
    run(tiny(), schedule=schedule, batch_tokens=64)
    assert events == [each for index in range(4) for each in (f"solved {index}", index)]


# Cohere's one norm feeds both branches, and OLMo 2's come after them.
@pytest.mark.parametrize(
    ("family", "skips"), [("llama", True), ("cohere", False), ("olmo2", False)]
)
def test_a_norm_that_only_feeds_a_finished_stage_is_skipped_to_no_effect(
    run, tiny, monkeypatch, family, skips
):
    skipped, answers = set(), stages.Shortcut.answers

    def noting(shortcut, output):
        skipped.add(shortcut.feeder)
        return answers(shortcut, output)

    monkeypatch.setattr(stages.Shortcut, "answers", noting)
    out, _ = run(tiny(family, layers=2))
    leaves = {name.rpartition(".")[2] for name in skipped if name}
    assert leaves == ({"input_layernorm", "post_attention_layernorm"} if skips else set())
    monkeypatch.setattr(stages, "_feeder", lambda *_: None)
    assert shard_bytes(run(tiny(family, layers=2))[0]) == shard_bytes(out)
