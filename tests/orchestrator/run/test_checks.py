"""A source that changes during or between runs, and the same job over its finished export."""

import json
import os
import shutil
import threading
from pathlib import Path

import pytest

from orchestrator import InputError, RunError, ShardedModel, quantize
from orchestrator.run import source_files
from orchestrator.run.checks import Checks
from orchestrator.run.journal import Journal
from workers.storage.hashing import Hasher

RELEASED = Path(__file__).parents[2] / "released"
OPTIONS = {"group_size": 32, "threads": 1, "quiet": True, "no_shuffle": True, "batch_tokens": 256}
WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def expected(tiny, rows, tmp_path_factory):
    out = tmp_path_factory.mktemp("expected") / "out"
    return quantize(tiny(layers=3), out, rows[:2], **OPTIONS)["shards"]


@pytest.fixture
def model(tiny, tmp_path):
    folder = shutil.copytree(tiny(layers=3), tmp_path / "model")
    (folder / "merges.txt").write_text("a b\n" * 10)
    return folder


@pytest.fixture
def job(model, rows, tmp_path):
    def call(data=rows[:2], **options):
        return quantize(model, tmp_path / "out", data, **OPTIONS | options)

    return call


@pytest.fixture
def large(monkeypatch):
    """Nothing but side files is read before the run, as with a real model."""
    monkeypatch.setattr(source_files, "AT_ONCE_BYTES", 0)


@pytest.fixture
def slow(large, monkeypatch):
    """`slow()`: the next run gets no checksum until it has nothing else to do."""

    def arm():
        idle = threading.Event()
        checksum, wait = Hasher._checksum, Checks._wait
        monkeypatch.setattr(Hasher, "_checksum", lambda *a: idle.wait(60) and checksum(*a))
        monkeypatch.setattr(Checks, "_wait", lambda *a: (idle.set(), wait(*a)))
        return idle

    return arm


def rewrite(path, data):
    """In place, with the same date."""
    before = path.stat()
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def alter(path):
    """The same size and date, and a model that still runs. Returns the bytes that it had."""
    intact = path.read_bytes()
    data = bytearray(intact)
    if path.suffix == ".safetensors":
        signs = slice(3 - len(data) // 8 * 4, None, 4)  # of the last half of its floats
        data[signs] = bytes(each ^ 128 for each in data[signs])
    else:
        data[-1:] = b" "
    rewrite(path, data)
    return intact


def after_first_commit(monkeypatch, action):
    commit, actions = Journal.commit, [action]
    monkeypatch.setattr(Journal, "commit", lambda *a: (commit(*a), actions and actions.pop()()))


@pytest.mark.parametrize("name", [WEIGHTS, "config.json", "merges.txt"])
def test_a_change_in_mid_run_stops_it_until_the_file_is_back(
    job, model, expected, monkeypatch, name
):
    intact = (model / name).read_bytes()
    after_first_commit(monkeypatch, lambda: alter(model / name))
    with pytest.raises(RunError, match=f"{name} has changed"):
        job()
    with pytest.raises(InputError, match=f"{name} has changed"):
        job()
    rewrite(model / name, intact)
    report = job()
    assert report["resumed_blocks"] == 1 and report["shards"] == expected


def test_the_same_bytes_again_or_a_new_card_is_no_change(job, model, expected, large, monkeypatch):
    def touch():
        os.replace(shutil.copyfile(model / WEIGHTS, model / "copy"), model / WEIGHTS)
        (model / "README.md").write_text("# A card")

    job(max_blocks=1)
    after_first_commit(monkeypatch, touch)
    report = job()
    assert WEIGHTS in report["restarts"][0] and report["shards"] == expected


def test_a_resumed_run_does_not_wait_for_its_checks_but_its_export_does(
    job, model, expected, slow, tmp_path
):
    job(max_blocks=1)
    intact = alter(model / WEIGHTS)
    slow()
    with pytest.raises(RunError, match=f"{WEIGHTS} has changed"):
        job()
    assert len(list(tmp_path.glob("out.partial/*.safetensors"))) == 3
    assert not (tmp_path / "out").exists()
    with pytest.raises(InputError, match=f"{WEIGHTS} has changed"):
        job()
    rewrite(model / WEIGHTS, intact)
    report = job()
    assert report["resumed_blocks"] == 1 and report["shards"] == expected
    assert "blocks [1, 2] are done again" in report["notices"][0]


def test_blocks_of_a_run_that_died_before_its_checks_count_only_for_the_same_files(
    job, model, expected, slow, monkeypatch
):
    job(max_blocks=1)
    intact = alter(model / WEIGHTS)
    idle = slow()
    after_first_commit(monkeypatch, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        job()
    idle.set()
    rewrite(model / WEIGHTS, intact)
    report = job()
    assert report["resumed_blocks"] == 1 and report["shards"] == expected


def test_overwrite_begins_again_once_the_source_turns_out_to_differ(
    job, model, rows, slow, tmp_path
):
    job(max_blocks=1)
    alter(model / WEIGHTS)
    slow()
    report = job(overwrite=True)
    said = f"discarded an unfinished run with a different model ({WEIGHTS}"
    assert any(said in notice for notice in report["notices"])
    assert report["shards"] == quantize(model, tmp_path / "fresh", rows[:2], **OPTIONS)["shards"]


@pytest.mark.parametrize("damage", ["values", "header"])
def test_a_damaged_shard_that_was_replayed_spoils_no_later_block(
    job, expected, slow, tmp_path, damage
):
    job(max_blocks=2)
    shutil.rmtree(tmp_path / "out.partial/.shardline/activations")
    shard = tmp_path / "out.partial/model-00001.safetensors"
    alter(shard) if damage == "values" else rewrite(shard, bytes(shard.stat().st_size))
    idle = slow()
    report = job()
    idle.set()
    assert report["resumed_blocks"] == 1 and report["shards"] == expected
    assert "damaged shards: blocks [0] are done again" in report["notices"]


def test_a_released_run_is_checked_by_its_one_digest(large, tmp_path):
    options = json.loads((RELEASED / "runs/jobs.json").read_text())["pipeline"]["options"]
    model = shutil.copytree(RELEASED / options["model"], tmp_path / "model")
    options |= {"model": model, "data": RELEASED / options["data"], "out": tmp_path / "out"}
    shutil.copytree(RELEASED / "runs/pipeline.partial", tmp_path / "out.partial")
    intact = alter(model / WEIGHTS)
    with pytest.raises(RunError, match=f"different model .*{WEIGHTS}"):
        quantize(**options)
    rewrite(model / WEIGHTS, intact)
    assert quantize(**options)["resumed_blocks"] == 2


def test_workers_take_the_checksums(cluster, job, model, large, monkeypatch):
    job(max_blocks=1, schedule="pipeline")
    alter(model / WEIGHTS)
    read_here = []
    monkeypatch.setattr(Hasher, "_checksum", lambda _, path, __: read_here.append(path))
    with pytest.raises(RunError, match=f"{WEIGHTS} has changed"):
        job(workers=2, schedule="pipeline")
    assert read_here == []


def test_a_sharded_model_does_not_mix_two_sources(model, tmp_path):
    with ShardedModel.from_pretrained(model, threads=1) as sharded:
        alter(model / WEIGHTS)
        for call in (
            lambda: sharded.save_pretrained(tmp_path / "out"),
            lambda: sharded.weights_map["lm_head.weight"],
            sharded.state_dict,
        ):
            with pytest.raises(RunError, match=f"{WEIGHTS} changed"):
                call()


def test_a_retry_checks_its_export_and_another_job_is_refused(job, model, rows, large, tmp_path):
    job(max_blocks=1)
    first = job()
    assert job() == first
    intact = alter(model / WEIGHTS)
    with pytest.raises(InputError, match=f"finished export .*{WEIGHTS} has changed"):
        job()
    rewrite(model / WEIGHTS, intact)
    assert job(workers=3) == first
    for options, message in (
        ({"data": rows[:3]}, "different data"),
        ({"group_size": 16}, r"different group_size \(32, now 16\)"),
        ({"eval_data": rows}, "different --eval-data"),
    ):
        with pytest.raises(InputError, match=message):
            job(**options)
    alter(tmp_path / "out/model-00002.safetensors")
    with pytest.raises(RunError, match=r"model-00002.*--overwrite"):
        job()
    assert sorted(os.listdir(tmp_path)) == ["model", "out"]
