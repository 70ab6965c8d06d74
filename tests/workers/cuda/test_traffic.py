"""The bytes that a block moves. Without a GPU, test_gpu.py runs these on a pretend one.

The unit is one 16-bit hidden state of all the rows. Copies are counted as torch dispatches them,
so the report's own counts are checked too.
"""

import threading
from collections import Counter

import psutil
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from orchestrator import plan_job
from scripts.readback import read_tensors
from scripts.tiny import token_rows
from workers.passes import snapshots

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
WIDTH = 64
ROWS = token_rows([64] * 64)
UNIT = 2 * WIDTH * 64 * 64
DENSE = ("llama", {"intermediate_size": 224})
EXPERTS = ("qwen3_moe", {"num_experts": 16, "num_experts_per_tok": 8})
ROOMY = {"device_memory": "1GiB"}


@pytest.fixture
def job(run, tiny, monkeypatch):
    """`job(model, **options)` runs three blocks. It gives the middle one's traffic, in units."""
    monkeypatch.setattr(snapshots, "TIME_SHARE", 0)

    def call(model, **options):
        source = tiny(model[0], layers=3, dtype=torch.bfloat16, **model[1])
        _, report = run(source, data=ROWS, workers=1, batch_tokens=128, **options)
        (worker,) = report["workers"]
        own = [key for key in read_tensors(source) if ".layers.1." in key]
        weights = sum(read_tensors(source)[key].nbytes for key in own)
        results = report["shards"][1]["nbytes"]
        moved = worker["traffic"][1]
        bus = (moved["to_device"] + moved["to_host"] - weights - results) / UNIT
        return bus, (moved["to_disk"] - results) / UNIT, report

    return call


@pytest.mark.parametrize("schedule", ["pipeline", "sequential"])
@pytest.mark.parametrize("model", [DENSE, EXPERTS], ids=["dense", "experts"])
def test_what_fits_stays_on_the_device(job, model, schedule):
    bus, disk, report = job(model, schedule=schedule, **ROOMY)
    assert bus < 0.1 and disk < 0.1
    assert report["workers"][0]["peak_device_activation_bytes"] >= UNIT


def test_only_the_blocks_outputs_spill_and_the_result_is_the_same(job):
    bus, disk, spilled = job(DENSE, device_memory="1MiB", host_memory=1)
    assert 1.9 < disk < 2.2 and bus < 14
    assert spilled["workers"][0]["recomputed_bytes"]
    assert spilled["shards"] == job(DENSE, **ROOMY)[2]["shards"]


def test_memory_for_two_streams_is_enough_to_keep_off_the_disk(job, tiny):
    budgets = {"device_memory": "4MiB", "host_memory": 2 * UNIT}
    _, disk, report = job(DENSE, **budgets)
    (worker,) = report["workers"]
    assert disk < 0.1 and not worker["spilled_bytes"] and worker["recomputed_bytes"]
    source = tiny(DENSE[0], layers=3, dtype=torch.bfloat16, **DENSE[1])
    plan = plan_job(source, ROWS, group_size=32, batch_tokens=128, workers=1, **budgets)
    assert plan["disk_activation_bytes"] == 0
    for planned, measured in {
        "device_activation_bytes": "peak_device_activation_bytes",
        "host_activation_bytes": "peak_activation_bytes",
    }.items():
        assert worker[measured] == pytest.approx(plan[planned], rel=0.25)


@pytest.mark.parametrize(("schedule", "most"), [("pipeline", 45), ("sequential", 90)])
def test_experts_in_batches_move_only_their_own_tokens_and_stay_pinned(job, schedule, most):
    budget = "3MiB" if schedule == "sequential" else "400KiB"
    bus, _, report = job(EXPERTS, schedule=schedule, device_memory=budget)
    (worker,) = report["workers"]
    assert 8 < bus < most
    assert worker["pageable_bytes"] == 0 and worker["pinned_bytes"] > UNIT


class Copies(TorchDispatchMode):
    def __init__(self, moved):
        super().__init__()
        self.moved = moved

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        source = {torch.ops.aten.copy_.default: 1, torch.ops.aten._to_copy.default: 0}.get(op)
        if source is not None and args[source].is_cuda != out.is_cuda:
            self.moved["to_device" if out.is_cuda else "to_host"] += out.nbytes
        return out


def test_the_report_counts_what_torch_copies(job, monkeypatch):
    moved = Counter()
    thread_run = threading.Thread.run

    def counted(thread):
        with Copies(moved):
            thread_run(thread)

    monkeypatch.setattr(threading.Thread, "run", counted)
    with Copies(moved):
        (worker,) = job(DENSE, device_memory="1MiB")[2]["workers"]
    for way, nbytes in moved.items():
        assert sum(each[way] for each in worker["traffic"]) == pytest.approx(nbytes, rel=0.1)
    assert len(moved) == 2 and 0 < worker["device_waited_share"] < 1


def test_activations_leave_the_device_when_it_runs_out_of_memory(job, monkeypatch):
    from workers.runtime.activations import ActivationStore

    expected = job(DENSE, device_memory="6MiB")[2]
    put = ActivationStore.put

    def crowded(store, *args, **kwargs):
        put(store, *args, **kwargs)
        if store.peak_bytes["device"] > 3 * UNIT:
            raise torch.OutOfMemoryError("CUDA")

    monkeypatch.setattr(ActivationStore, "put", crowded)
    report = job(DENSE, device_memory="6MiB")[2]
    assert "of activations stay on the device" in " ".join(report["notices"])
    assert (report["batch_tokens"], report["shards"]) == (128, expected["shards"])


@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("qwen2", {"intermediate_size": 1024}, ROOMY),
        ("qwen2", {"intermediate_size": 160}, {"device_memory": "1MiB", "host_memory": 1}),
        ("gemma2", {}, {"device_memory": "1MiB", "correction": False}),
        ("qwen2", {"intermediate_size": 160}, {"device_memory": "1MiB", "schedule": "pipeline"}),
        ("qwen2", {"intermediate_size": 512}, {**ROOMY, "segments": 3}),
        ("olmoe", {"num_experts": 12, "num_experts_per_tok": 4}, {"device_memory": "2MiB"}),
    ],
    ids=["fits", "spilled", "uncorrected", "pipeline", "segments", "experts"],
)
def test_the_plan_counts_what_torch_copies_and_the_system_writes(
    run, tiny, monkeypatch, family, settings, options
):
    moved = Counter()
    thread_run = threading.Thread.run

    def counted(thread):
        with Copies(moved):
            thread_run(thread)

    source = tiny(family, layers=6, dtype=torch.bfloat16, **settings)
    options = {"workers": 1, "batch_tokens": 256, "group_size": 32, **options}
    plan = plan_job(source, ROWS, **options)
    monkeypatch.setattr(snapshots, "TIME_SHARE", 0)
    monkeypatch.setattr(threading.Thread, "run", counted)
    before = psutil.Process().io_counters().write_chars
    with Copies(moved):
        out, _ = run(source, data=ROWS, **options)
    written = psutil.Process().io_counters().write_chars - before
    written -= sum(path.stat().st_size for path in out.iterdir() if path.suffix != ".safetensors")
    ratios = [plan["bus_bytes"] / moved.total(), plan["disk_write_bytes"] / written]
    print("planned over counted, bus and disk:", ratios)
    assert ratios == pytest.approx([1, 1], rel=0.25)
