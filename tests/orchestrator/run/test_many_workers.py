"""Four and five workers. They are slow to start, so each job runs once for all of these tests."""

import functools
from pathlib import Path
from typing import NamedTuple

import pytest

from orchestrator import evaluate, plan_job, quantize
from scripts.readback import check_export
from scripts.tiny import token_rows

ROWS = token_rows([64] * 48, seed=3)
HELD_OUT = token_rows([64] * 8, seed=4)
# The model, the workers, the schedule, and the tokens of a micro-batch.
JOBS = {
    "pipeline": ({"family": "llama", "layers": 7}, 5, "pipeline", 512),
    "dense": ({"family": "llama", "layers": 5, "intermediate_size": 256}, 4, "sequential", 512),
    "mixture": ({"family": "mixtral", "num_local_experts": 8}, 5, "sequential", 1024),
}


class Outcome(NamedTuple):
    source: Path
    alone: Path
    together: Path
    report: dict
    plan: dict


@pytest.fixture(scope="module")
def outcome(cluster, tiny, tmp_path_factory):
    """`outcome(name)` is that job's export by one worker and by many, with the latter's figures."""

    @functools.cache
    def run(name):
        model, workers, schedule, tokens = JOBS[name]
        source, folder = tiny(**model), tmp_path_factory.mktemp(name)
        options = {"schedule": schedule, "batch_tokens": tokens, "group_size": 32}
        options |= {"threads": 1, "quiet": True, "no_shuffle": True}
        quantize(source, folder / "alone", ROWS, workers=1, **options)
        report = quantize(source, folder / "together", ROWS, workers=workers, **options)
        assert len(report["workers"]) == workers and not report["restarts"]
        # Without `nodes`, more workers than this machine has cores would describe GPUs.
        plan = plan_job(source, ROWS, workers=workers, nodes=1, **options)
        return Outcome(source, folder / "alone", folder / "together", report, plan)

    return run


def shard_bytes(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


def test_pipeline_on_five_workers_writes_the_bytes_of_one(outcome):
    job = outcome("pipeline")
    expected = shard_bytes(job.alone)
    assert len(expected) > 7 and shard_bytes(job.together) == expected


@pytest.mark.parametrize("name", ["dense", "mixture"])
def test_sequential_on_many_workers_loses_as_little_as_one(outcome, name):
    job = outcome(name)
    alone, together = (
        evaluate(job.source, out, HELD_OUT, threads=1, quiet=True)["kl"]
        for out in (job.alone, job.together)
    )
    assert together == pytest.approx(alone, rel=0.1)
    assert all(each["seconds"]["solve"] and each["sent_bytes"] for each in job.report["workers"])
    check_export(job.together, job.source)


def test_the_mixture_has_workers_without_rows_and_still_counts_every_token(outcome):
    report = outcome("mixture").report
    tokens = sum(map(len, ROWS))
    assert tokens / report["batch_tokens"] < len(report["workers"])
    counts = report["tokens_per_expert"].values()
    assert [(len(each), sum(each)) for each in counts] == [(8, 2 * tokens)] * 4  # two to a token


@pytest.mark.parametrize("name", ["pipeline", "dense", "mixture"])
def test_the_planned_network_bytes_are_those_sent(outcome, name):
    job = outcome(name)
    sent = sum(worker["sent_bytes"] for worker in job.report["workers"])
    assert job.plan["network_bytes"] == pytest.approx(sent, rel=0.15)


def test_under_pipeline_each_worker_takes_the_planned_number_of_blocks(outcome):
    job = outcome("pipeline")
    taken = [[each["block"] for each in worker["traffic"]] for worker in job.report["workers"]]
    assert sorted(block for blocks in taken for block in blocks) == list(range(7))
    assert job.plan["blocks_per_worker"] == [len(blocks) for blocks in taken]


def test_five_workers_small_results_make_one_shard_a_block(outcome):
    job = outcome("mixture")
    assert shard_bytes(job.together).keys() == shard_bytes(job.alone).keys()
    assert job.plan["blocks_per_worker"] == [1, 1, 1, 1, 0]
