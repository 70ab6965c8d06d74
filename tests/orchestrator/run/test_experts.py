import pytest
import torch

from orchestrator import InputError
from orchestrator.plan.plan import Plan
from scripts.readback import check_export, load, read_tensors
from scripts.tiny import token_rows
from workers.offload.weights_map import Prefetcher
from workers.steps import statistics
from workers.steps.experts import solver, tokens

SCHEDULES = pytest.mark.parametrize("schedule", ["pipeline", "sequential"])


def test_each_expert_is_calibrated_on_the_tokens_routed_to_it(run, tiny, rows):
    model, counts = load(tiny("qwen3_moe")), torch.zeros(4, 4, dtype=torch.long)
    for row in rows:
        with torch.no_grad():
            routers = model(torch.tensor([row]), output_router_logits=True).router_logits
        counts += torch.stack([r.topk(2).indices.flatten().bincount(minlength=4) for r in routers])
    _, report = run(tiny("qwen3_moe"), schedule="pipeline")
    assert list(report["tokens_per_expert"].values()) == counts.tolist()


@SCHEDULES
def test_an_expert_with_no_token_gets_valid_scales_and_a_warning(run, tiny, schedule):
    source = tiny("mixtral", num_local_experts=16, layers=2)
    out, report = run(source, data=[[5, 6, 7]], samples=1, schedule=schedule)
    assert all(0 in counts for counts in report["tokens_per_expert"].values())
    assert "starved" in " ".join(report["notices"])
    check_export(out, source)


@SCHEDULES
def test_memory_does_not_follow_the_number_of_experts(run, tiny, monkeypatch, schedule):
    alive, peak = set(), [0]

    class Counted(statistics.Hessian):
        def __init__(self, *args):
            super().__init__(*args)
            alive.add(id(self))
            peak[-1] = max(peak[-1], len(alive))

        def __del__(self):
            alive.remove(id(self))

    monkeypatch.setattr(statistics, "Hessian", Counted)
    budget = 2 << 20  # the weights of 64 experts are 6 MiB a block
    for count in (8, 64):
        source = tiny("mixtral", num_local_experts=count, layers=2)
        out, report = run(source, device_memory=budget, schedule=schedule)
        assert report["workers"][0]["peak_onloaded_bytes"] < 0.6 * budget
        peak.append(0)
    assert 0 < peak[1] <= peak[0] + 1
    check_export(out, source)


def test_the_budget_does_not_change_the_result(run, tiny):
    whole, _ = run(tiny("deepseek_v3"), schedule="pipeline")
    batched, report = run(tiny("deepseek_v3"), schedule="pipeline", device_memory="200KB")
    assert "more than the budget of 195.3 KiB" in " ".join(report["notices"])
    a, b = read_tensors(whole), read_tensors(batched)
    same = [(a[key] == b[key]).flatten() for key in a if key.endswith("_packed")]
    assert torch.cat(same).float().mean() > 0.99


def test_under_sequential_no_worker_holds_a_whole_block_of_experts(cluster, run, tiny):
    source = tiny("mixtral", num_local_experts=32, layers=1)
    out, report = run(source, workers=2)
    experts = sum(value.nbytes for key, value in read_tensors(source).items() if "experts" in key)
    assert all(worker["peak_onloaded_bytes"] < 0.6 * experts for worker in report["workers"])
    check_export(out, source)


def test_some_experts_cannot_be_ignored_without_the_others(run, tiny):
    with pytest.raises(InputError, match="all or none"):
        run(tiny("qwen3_moe"), ignore=["*.experts.0"])


@SCHEDULES
def test_an_experts_tokens_make_one_product_whatever_the_micro_batch(
    run, tiny, monkeypatch, schedule
):
    sizes = []
    add = statistics.Hessian.add

    def counted(hessian, x):
        if hessian.columns == 128:  # only the experts' down projections are this wide
            sizes.append(len(x))
        add(hessian, x)

    monkeypatch.setattr(statistics.Hessian, "add", counted)
    monkeypatch.setattr(tokens, "TOKENS_AT_ONCE", 1000)
    monkeypatch.setattr(solver, "TOKENS_AT_ONCE", 1000)
    many = token_rows([64] * 40)
    _, report = run(tiny("mixtral", layers=1), data=many, batch_tokens=64, schedule=schedule)
    (counts,) = report["tokens_per_expert"].values()
    assert sizes == [min(1000, n - at) for n in counts for at in range(0, n, 1000)]
    assert max(counts) > 1000


@pytest.mark.parametrize(("schedule", "loads"), [("pipeline", 2), ("sequential", 1)])
def test_batches_of_experts_are_prefetched_and_not_loaded_for_each_micro_batch(
    run, tiny, monkeypatch, schedule, loads
):
    taken = []
    take = Prefetcher.take

    def noted(prefetcher, unit, keys, device):
        if "experts" in keys[0]:
            taken.append(unit in prefetcher)
        return take(prefetcher, unit, keys, device)

    monkeypatch.setattr(Prefetcher, "take", noted)
    source = tiny("mixtral", num_local_experts=16, layers=2)
    run(source, device_memory="2MiB", batch_tokens=64, schedule=schedule)
    assert taken == [True] * (2 * 16 * loads)


def test_a_run_that_began_without_padding_keeps_its_snapshots(run, tiny, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Plan, "pads", False)
        whole, _ = run(tiny("deepseek_v3"))
        out, _ = run(tiny("deepseek_v3"), max_blocks=2)
    assert run(tiny("deepseek_v3"), out)[1]["replayed_blocks"] == 0
    torch.testing.assert_close(read_tensors(out), read_tensors(whole), rtol=0, atol=0)
