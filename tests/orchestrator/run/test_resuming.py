"""Resuming from records that are damaged, or that another version of Shardline wrote."""

import dataclasses
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator import InputError, quantize
from orchestrator.run import fingerprint
from orchestrator.run.fingerprint import Fix
from workers.model.replay import Replay

ROOT = Path(__file__).parents[3]
OPTIONS = {"group_size": 32, "threads": 1, "quiet": True, "no_shuffle": True, "batch_tokens": 256}


@pytest.fixture(scope="module")
def paused(tiny, rows, tmp_path_factory):
    out = tmp_path_factory.mktemp("paused") / "out"
    quantize(tiny(layers=3), out, rows, max_blocks=2, **OPTIONS)
    return out.with_suffix(".partial")


@pytest.fixture
def partial(paused, tmp_path):
    """A run with two of its three blocks committed."""
    return shutil.copytree(paused, tmp_path / "out.partial")


@pytest.fixture
def resume(partial, tiny, rows):
    def call(data=rows, **options):
        return quantize(tiny(layers=3), partial.with_suffix(""), data, **OPTIONS | options)

    return call


def read_journal(partial):
    return list(map(json.loads, (partial / ".shardline/journal.jsonl").read_text().splitlines()))


def write_journal(partial, lines, tail=""):
    text = "".join(json.dumps(line) + "\n" for line in lines)
    (partial / ".shardline/journal.jsonl").write_text(text + tail)


def work_in(partial):
    files = [*partial.glob("*.safetensors"), *partial.glob(".shardline/journal*")]
    return {path: path.read_bytes() for path in [*files, *partial.rglob("activations-*")]}


def test_unknown_keys_are_read_past_and_kept(partial, resume):
    header, first, second = read_journal(partial)
    for each in (header, header["notes"], first, first["shards"][0], first["modules"][0]):
        each["later"] = 1
    write_journal(partial, [header, {"cuts": [2]}, first], tail=json.dumps(second)[:50])
    assert resume(max_blocks=1)["resumed_blocks"] == 1
    assert read_journal(partial)[:3] == [header, {"cuts": [2]}, first]
    assert resume()["resumed_blocks"] == 2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda lines: lines[1].pop("shards"), r"line 2 \(shards: field required"),
        (lambda lines: lines[2].update(index="one"), r"line 3 \(index: .*integer"),
        (lambda lines: lines[1]["modules"][3].pop("error"), r"line 2 \(modules.3.error"),
        (lambda lines: lines[1]["shards"][0].update(file="../a"), "not in the run's folder"),
        (lambda lines: lines.append([1]), r"line 4 \(it is not a JSON object"),
        (lambda lines: lines.append({"notes": {"contents": 1}}), r"line 4 \(notes.contents"),
        (lambda lines: lines.pop(0), r"line 1 \(it is not a header"),
        (lambda lines: lines[0].update(fixes=["unheard-of"]), "later version .* unheard-of"),
    ],
)
def test_a_journal_that_cannot_be_read_is_refused_and_left(partial, resume, damage, message):
    damage(lines := read_journal(partial))
    write_journal(partial, lines)
    before = work_in(partial)
    with pytest.raises(InputError, match=message):
        resume()
    assert work_in(partial) == before


@pytest.mark.parametrize(
    "damage",
    [
        lambda files, outside: files["0"].update(file=str(outside)),
        lambda files, outside: files["0"].update(file=f"../../../{outside.name}"),
        lambda files, outside: files["0"].update(nbytes=1 << 60),
        lambda files, outside: files["0"].update(crc="none"),
        lambda files, outside: files.pop("-1"),
        None,
    ],
    ids=["absolute", "relative", "size", "crc", "incomplete", "torn"],
)
def test_a_damaged_snapshot_index_costs_a_replay_and_a_notice(partial, resume, tmp_path, damage):
    file = partial / ".shardline/activations/index.json"
    outside = Path(shutil.copy(file.with_name("activations-2-0"), tmp_path))
    index = json.loads(file.read_text())
    if damage:
        damage(index["snapshots"]["2"], outside)
    file.write_text(json.dumps(index)[: None if damage else 40])
    report = resume()
    assert (report["resumed_blocks"], report["replayed_blocks"]) == (2, 2)
    assert sum("activations are computed again" in each for each in report["notices"]) == 1
    assert outside.exists()


LATER_VERSION = """
import json, sys
from orchestrator import InputError, quantize

model, out, data, options = json.loads(sys.argv[1])
group = options["recipe"]["groups"][0]
for change in ({"novel": 4}, {"groups": [group | {"novel": 4}]}, {}):
    try:
        report = quantize(model, out, data, **options | {"recipe": options["recipe"] | change})
        print("resumed", report["resumed_blocks"], report["recipe"]["groups"][0]["novel"])
    except InputError as error:
        print(error)
"""


def test_a_new_setting_at_its_default_is_no_difference(tiny, rows, tmp_path):
    options = OPTIONS | {"recipe": {"groups": [{"targets": "re:.*down_proj", "scheme": "W8A16"}]}}
    job = [str(tiny(layers=3)), str(tmp_path / "out"), rows]
    quantize(*job, max_blocks=2, **options)
    for package in ("orchestrator", "workers"):
        shutil.copytree(ROOT / package, tmp_path / package)
    (schema,) = (p for p in tmp_path.rglob("*.py") if "\nclass Group(Precision)" in p.read_text())
    before, base, after = schema.read_text().partition("\nclass Precision(Settings):\n")
    assert base  # recipes and their groups both inherit from it
    schema.write_text(f"{before}{base}    novel: int = 3\n{after}")
    command = [sys.executable, "-c", LATER_VERSION, json.dumps([*job, options])]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    on_top, in_a_group, at_default = done.stdout.splitlines()
    assert "different novel (None, now 4)" in on_top and "different groups" in in_a_group
    assert at_default == "resumed 2 3"


def test_blocks_from_before_a_fix_are_done_again_once(partial, resume, tiny, rows, monkeypatch):
    fix = Fix("one-start", "rows have one start token", lambda job: bool(job.rows), ("data",))
    monkeypatch.setattr(fingerprint, "FIXES", [fix])
    fixed_rows = [row[1:] for row in rows]
    before = work_in(partial)
    with pytest.raises(InputError, match=r"a different damping \(0.01, now 0.1\);"):
        resume(fixed_rows, damping=0.1)
    assert work_in(partial) == before

    report = resume(fixed_rows, max_blocks=1)
    assert report["resumed_blocks"] == 0 and len(list(partial.glob("*.safetensors"))) == 1
    assert any("one-start: rows have one start token" in each for each in report["notices"])
    with pytest.raises(InputError, match="different data"):
        resume(rows)
    report = resume(fixed_rows)
    assert report["resumed_blocks"] == 1 and "one-start" not in str(report["notices"])
    fresh = quantize(tiny(layers=3), partial.with_name("fresh"), fixed_rows, **OPTIONS)
    assert report["shards"] == fresh["shards"]


def test_a_fix_for_other_jobs_costs_nothing(resume, monkeypatch):
    fix = Fix("ring", "the ring is exact", lambda job: job.schedule == "pipeline")
    monkeypatch.setattr(fingerprint, "FIXES", [fix])
    report = resume()
    assert (report["resumed_blocks"], report["replayed_blocks"]) == (2, 0)


def test_a_model_whose_blocks_share_other_objects_runs_without_snapshots(tiny, run, monkeypatch):
    advance = Replay.advance

    def with_a_set(*args):
        activations = advance(*args)
        return dataclasses.replace(
            activations, shared=activations.shared | {"unused": {"seen": {1}}}
        )

    monkeypatch.setattr(Replay, "advance", with_a_set)
    out, report = run(tiny(layers=3), max_blocks=2)
    assert "no longer saved for resuming: a builtins.set" in report["notices"][-1]
    assert run(tiny(layers=3), out)[1]["replayed_blocks"] == 2
