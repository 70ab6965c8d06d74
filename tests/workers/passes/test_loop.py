"""What is committed when a block, its write or its commit fails while the loop has gone on."""

import errno
import json
import threading

import pytest

from orchestrator import RunError
from orchestrator.run.journal import Journal
from workers.formats import shards
from workers.passes.snapshots import Saver
from workers.steps.block import BlockState

JOBS = pytest.mark.parametrize(
    "job", [{"schedule": "sequential"}, {"schedule": "pipeline"}, {"method": "rtn", "data": None}]
)


def committed(out):
    lines = (out.with_suffix(".partial") / ".shardline/journal.jsonl").read_text().splitlines()
    return [line["index"] for line in map(json.loads, lines) if "index" in line]


@pytest.fixture
def third_block(monkeypatch):
    """`third_block(action)` acts as it begins. Only then is the second block's shard saved."""

    def arm(action):
        began = threading.Event()
        begin, save = BlockState.__post_init__, shards.save_file

        def begin_block(block):
            begin(block)
            if block.plan.index == 2:
                began.set()
                action()

        def save_late(tensors, path, **options):
            assert not path.name.startswith("model-00002") or began.wait(60)
            save(tensors, path, **options)

        monkeypatch.setattr(BlockState, "__post_init__", begin_block)
        monkeypatch.setattr(shards, "save_file", save_late)

    return arm


@JOBS
@pytest.mark.parametrize("error", [RunError, KeyboardInterrupt])
def test_a_block_that_is_being_saved_outlives_the_next(
    run, tiny, tmp_path, third_block, job, error
):
    def fail():
        raise error

    third_block(fail)
    with pytest.raises(error):
        run(tiny(), tmp_path / "out", **job)
    assert committed(tmp_path / "out") == [0, 1]


@JOBS
def test_nothing_is_recorded_after_a_commit_that_failed(
    run, tiny, tmp_path, monkeypatch, third_block, job
):
    commit = Journal.commit

    def fail_once(journal, result):
        if result.index == 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        commit(journal, result)

    third_block(lambda: None)
    monkeypatch.setattr(Journal, "commit", fail_once)
    monkeypatch.setattr(Saver, "is_due", True)
    (tmp_path / "spill").mkdir()
    with pytest.raises(RunError, match="No space left") as caught:
        run(tiny(), tmp_path / "out", scratch_dir=tmp_path / "spill", **job)
    assert "spill" not in str(caught.value)  # it is the driver's disk that is full
    assert committed(tmp_path / "out") == [0]
    snapshots = tmp_path.glob("out.partial/.shardline/activations/activations-*")
    assert {path.name.split("-")[1] for path in snapshots} == (set() if "data" in job else {"1"})
