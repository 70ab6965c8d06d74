"""Failures inside one process: what is tried again, what is saved, and what is refused."""

import json
import os
import shutil
from collections import Counter

import pytest
import torch

from orchestrator import InputError, RunError
from orchestrator.cluster.pool import WorkerPool
from orchestrator.export.folder_output import FolderOutput
from orchestrator.run.journal import Journal
from workers.compress.hessian import Hessian
from workers.errors import WorkerCrashed, WorkerLost
from workers.formats import shards
from workers.formats.shards import ShardUploader
from workers.passes import snapshots
from workers.runtime.scratch import Scratch
from workers.steps.writer import BlockWriter

SCHEDULES = pytest.mark.parametrize("schedule", ["pipeline", "sequential"])


def weights(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


@pytest.fixture
def fail_at(monkeypatch):
    """`fail_at(calls, error)`: these ends of a block's visit, counted from 1, raise."""

    def arm(calls, error):
        finish, seen = BlockWriter.finish, []

        def failing(self):
            seen.append(len(seen) + 1)
            if seen[-1] in calls:
                raise error
            return finish(self)

        monkeypatch.setattr(BlockWriter, "finish", failing)
        return seen

    return arm


@SCHEDULES
def test_a_restart_goes_on_from_the_last_snapshot(run, tiny, fail_at, monkeypatch, schedule):
    source = tiny("gemma3n_text")  # whose blocks share keys and values
    whole, _ = run(source, schedule=schedule, batch_tokens=128)
    monkeypatch.setattr(snapshots, "TIME_SHARE", 10)
    fail_at({4}, WorkerLost("gone"))
    out, report = run(source, schedule=schedule, batch_tokens=128)
    assert (report["restarts"], report["replayed_blocks"]) == (["gone"], 0)
    assert weights(out) == weights(whole) and not (out / ".shardline").exists()


def test_snapshots_keep_within_their_share_of_the_time(monkeypatch):
    from types import SimpleNamespace

    from workers.runtime.timeline import Timeline

    now, spent = [0.0], []

    def put(*_):
        now[0] += 2
        spent.append(2)

    context = SimpleNamespace(
        timeline=Timeline(), uploader=SimpleNamespace(put=put), moved=Counter()
    )
    monkeypatch.setattr(snapshots, "monotonic", lambda: now[0])
    saver = snapshots.Saver(context, snapshots.Pace(0, 0.1))
    for block in range(100):
        now[0] += 10
        if saver.is_due:
            saver.save(block, [(0, block)])
    assert 0.02 < sum(spent) / now[0] < 0.035


@pytest.mark.parametrize(
    ("error", "calls", "options", "tried", "message"),
    [
        (WorkerLost("gone"), range(2, 99), {}, 3, "gone\nThe run stops, as it failed 3 times"),
        (WorkerCrashed("odd"), range(2, 99), {}, 2, "odd\nThe run stops, as it failed 2 times"),
        (WorkerLost("gone"), {2, 4}, {"max_restarts": 1}, 2, "--max-restarts allows 1"),
        (RunError("NaN"), {2}, {}, 1, "^NaN$"),
    ],
)
def test_retries_are_bounded(run, tiny, tmp_path, fail_at, error, calls, options, tried, message):
    seen, out = fail_at(calls, error), tmp_path / "out"
    with pytest.raises(RunError, match=message):
        run(tiny(), out, schedule="pipeline", **options)
    assert sum(call in calls for call in seen) == tried
    assert f"error: {error}" in (tmp_path / "out.partial/shardline.log").read_text()


@SCHEDULES
@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA"), RuntimeError("DefaultCPUAllocator: can't allocate memory")],
)
def test_running_out_of_memory_shrinks_the_micro_batch(run, tiny, monkeypatch, schedule, error):
    expected, _ = run(tiny(), schedule=schedule, batch_tokens=96)
    add, most = Hessian.add, [100]

    def limited(self, x):
        if len(x) > most[0]:
            raise error
        add(self, x)

    monkeypatch.setattr(Hessian, "add", limited)
    out, report = run(tiny(), schedule=schedule)
    assert report["batch_tokens"] == 96 and weights(out) == weights(expected)
    most[0] = 10
    with pytest.raises(RunError, match="down to one row"):
        run(tiny(), schedule=schedule)


def test_a_full_disk_stops_the_run_and_loses_no_block(run, tiny, tmp_path, monkeypatch):
    whole, _ = run(tiny())
    save = shards.save_file
    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):

        def filling(tensors, path, metadata):
            if "rest" in path.name:
                path.write_bytes(b"cut")
                raise OSError(28, "No space left on device")
            save(tensors, path, metadata)

        patch.setattr(shards, "save_file", filling)
        run(tiny(), tmp_path / "out")
    _, report = run(tiny(), tmp_path / "out")
    assert report["resumed_blocks"] == 4 and weights(tmp_path / "out") == weights(whole)


def test_a_snapshot_that_finds_no_room_costs_only_a_warning(run, tiny, monkeypatch):
    put, left = ShardUploader.put, []

    def filling(self, name, pieces, folder):
        put(self, name, pieces, folder)
        if name.endswith("-1"):
            raise OSError(28, "No space left on device")
        return name

    def publish(self, real=FolderOutput.publish):
        left.extend(self.partial.rglob("activations-*"))
        real(self)

    monkeypatch.setattr(snapshots, "TIME_SHARE", 10)
    monkeypatch.setattr(ShardUploader, "put", filling)
    monkeypatch.setattr(FolderOutput, "publish", publish)
    _, report = run(tiny(), batch_tokens=128)
    assert "no longer saved for resuming: No space" in report["notices"][-1] and not left


def test_a_worker_of_the_jobs_own_cluster_is_replaced(cluster, run, tiny, monkeypatch):
    import ray

    options = {"schedule": "pipeline", "batch_tokens": 64}
    alone, _ = run(tiny(layers=12), **options)
    start, commit, pools = WorkerPool.start, Journal.commit, []
    monkeypatch.setattr(
        WorkerPool, "start", lambda pool, *args: (pools.append(pool), start(pool, *args))
    )

    def commit_and_kill(journal, result):
        commit(journal, result)
        if len(journal.blocks) == 1:
            ray.kill(pools[0].actors[1])

    monkeypatch.setattr(Journal, "commit", commit_and_kill)
    out, report = run(tiny(layers=12), workers=2, **options)
    assert len(report["workers"]) == 2 and "worker 1 on 127.0.0.1 died" in report["restarts"][0]
    assert weights(out) == weights(alone)


def test_a_copied_model_resumes_and_a_changed_job_is_named(run, tiny, rows, tmp_path):
    source = shutil.copytree(tiny(), tmp_path / "model")
    out, file = tmp_path / "out", source / "model.safetensors"
    run(source, out, max_blocks=1)
    with pytest.raises(InputError, match=r"different data and .*group_size \(32, now 64\)"):
        run(source, out, rows[1:], group_size=64)
    intact = file.read_bytes()
    file.write_bytes(intact[:-3] + bytes([intact[-3] ^ 1]) + intact[-2:])
    with pytest.raises(InputError, match="different model"):
        run(source, out)
    file.write_bytes(intact)
    assert run(source, out)[1]["resumed_blocks"] == 1


def test_the_journals_format_is_checked_and_notes_are_optional(run, tiny, tmp_path):
    out, _ = run(tiny(), max_blocks=2)
    journal = out.with_suffix(".partial") / ".shardline/journal.jsonl"
    header, *entries = map(json.loads, journal.read_text().splitlines())

    def rewrite(format_):
        lines = [{"format": format_, "fingerprint": header["fingerprint"]}]
        lines += [entry for entry in entries if "notes" not in entry]
        journal.write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"index": 2, "sh')

    rewrite(2)
    with pytest.raises(InputError, match="has format 2"):
        run(tiny(), out)
    rewrite(1)
    assert run(tiny(), out)[1]["resumed_blocks"] == 2


def test_a_worker_that_wakes_late_has_nowhere_to_write(tmp_path):
    destination = FolderOutput(tmp_path / "out", False, [])
    with destination.claimed():
        old, new = destination.open_inbox(), destination.open_inbox()
        assert not old.exists() and new.is_dir()


def test_only_a_dead_workers_scratch_is_swept(tmp_path):
    living, dead = Scratch(tmp_path), Scratch(tmp_path)
    (tmp_path / "shardline-worker-notes").mkdir()
    dead._lock.close()  # as its process's end would
    Scratch(tmp_path).remove()
    assert sorted(os.listdir(tmp_path)) == sorted([living.folder.name, "shardline-worker-notes"])
