"""A job that is paused, perhaps damaged, and run again writes the bytes of an unbroken run."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch

from scripts.tiny import token_rows


@dataclass
class Case:
    model: dict  # the arguments of `tiny`
    job: dict
    stop: int  # the blocks that are done before the pause
    damage: Callable = lambda partial: None
    report: dict = field(default_factory=dict)  # what the resumed run must report
    check: Callable = lambda report: True
    changed: dict = field(default_factory=dict)  # options that only the resumed run has


def tear_a_shard(partial):
    torn = partial / "model-00002.safetensors"
    torn.write_bytes(torn.read_bytes()[:-4] + b"torn")


def empty_the_snapshots(partial):
    """The committed blocks must then be run again from their shards."""
    for saved in (partial / ".shardline").glob("activations/**/*"):
        if saved.is_file():
            saved.unlink()


def remove_the_snapshots(partial):
    shutil.rmtree(partial / ".shardline/activations", ignore_errors=True)


def last_snapshot(partial):
    saved = sorted(partial.glob(".shardline/activations/activations-*"))
    assert {path.name.split("-")[1] for path in saved} == {"3"}
    return saved[-1]


def change_a_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-9])


def guidance(partial, name):
    assert not (partial / ".shardline/guidance/guidance-0").exists()  # its block is committed
    return partial / ".shardline/guidance" / name


SPARSE = {"sparsity": "2:4", "sparse_format": "sparse-24-bitmask"}
SMOOTHED_FP8 = {"scheme": "FP8", "group_size": None, "smoothing": "smoothquant"}
TORN = {
    "llama": ("llama", {}),
    "uncompressed": ("llama", {"no_compress": True}),
    "mixtral": ("mixtral", {}),
    "gpt_oss": ("gpt_oss", {}),
}
REPLAYED = {
    "every-step": ("llama", SMOOTHED_FP8 | SPARSE | {"kv_cache": "fp8"}),
    "awq": (
        "gemma2",
        {"scheme": "NVFP4", "group_size": None, "method": "awq", "no_compress": True},
    ),
    "sparse-experts": ("mixtral", SMOOTHED_FP8 | {"sparsity": 0.3}),
    "target-bits": ("llama", {"target_bits": 4.4}),
}
SWEPT_AGAIN = {
    "changed": lambda partial: change_a_byte(guidance(partial, "guidance-2")),
    "cut": lambda partial: cut_short(guidance(partial, "guidance-2")),
    "missing": lambda partial: guidance(partial, "guidance-2").unlink(),
    "index": lambda partial: cut_short(guidance(partial, "index.json")),
}

CASES = {}
for schedule in ("pipeline", "sequential"):
    for name, (family, options) in TORN.items():
        CASES[f"torn-shard-{name}-{schedule}"] = Case(
            {"family": family, "dtype": torch.bfloat16},
            {"schedule": schedule, **options},
            stop=3,
            damage=tear_a_shard,
            report={"resumed_blocks": 2},
            check=lambda report: "damaged" in " ".join(report["notices"]),
        )
    for name, (family, options) in REPLAYED.items():
        CASES[f"replayed-{name}-{schedule}"] = Case(
            {"family": family, "layers": 2, "dtype": torch.bfloat16},
            {"schedule": schedule, **options},
            stop=1,
            damage=empty_the_snapshots,
            report={"resumed_blocks": 1, "replayed_blocks": 1},
            check=lambda report: "measure" not in report["workers"][0]["seconds"],
        )
    for name, damage, replayed in (
        ("sound", last_snapshot, 0),
        ("damaged", lambda partial: change_a_byte(last_snapshot(partial)), 3),
    ):
        CASES[f"snapshot-{name}-{schedule}"] = Case(
            {},
            {"schedule": schedule, "batch_tokens": 128},
            stop=3,
            damage=damage,
            changed={"batch_tokens": None},  # the micro-batch is the journal's
            report={"replayed_blocks": replayed, "batch_tokens": 128},
        )
for stop, replayed in ((1, 1), (2, 0), (3, 1), (5, 1)):
    for name, damage in (("kept", Case.damage), ("lost", remove_the_snapshots)):
        CASES[f"segments-after-{stop}-snapshots-{name}"] = Case(
            {"family": "mixtral", "layers": 6},
            {"segments": 3, "batch_tokens": 64},
            stop=stop,
            damage=damage,
            changed={"segments": 2},
            report={
                "cuts": [0, 2, 4],
                "resumed_blocks": stop,
                "replayed_blocks": replayed if name == "lost" else 0,
            },
            check=lambda report: "--segments 2 is not used" in report["notices"][0],
        )
for name, damage in SWEPT_AGAIN.items():
    CASES[f"guidance-{name}"] = Case(
        {}, {"guided": True}, stop=1, damage=damage, check=lambda report: report["swept_blocks"] > 0
    )
CASES["guided-and-tuned-on-two-workers"] = Case(
    {"family": "qwen2_moe", "layers": 2, "shared_expert_intermediate_size": 256},
    {"data": token_rows([64] * 32, seed=3), "samples": 32, "workers": 2}
    | {"scheme": "W2A16", "guided": True, "guided_tile": 64, "tune": 8},
    stop=1,
    report={"swept_blocks": 0},
)


def shard_bytes(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


@pytest.fixture(scope="module")
def unbroken():
    """The folder and report of each job's unbroken run, which several cases share."""
    return {}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_resumed_run_writes_the_same_bytes(request, run, tiny, unbroken, tmp_path, case):
    if "workers" in case.job:
        request.getfixturevalue("cluster")
    source, out = tiny(**case.model), tmp_path / "resumed"
    if (job := repr((case.model, case.job))) not in unbroken:
        unbroken[job] = run(source, **case.job)
    whole, expected = unbroken[job]

    _, paused = run(source, out, max_blocks=case.stop, **case.job)
    assert paused["status"] == "partial" and not out.exists()
    case.damage(tmp_path / "resumed.partial")
    _, report = run(source, out, **case.job | case.changed)

    assert {key: report[key] for key in case.report} == case.report
    assert case.check(report), report["notices"]
    assert (report["shards"], report["cuts"]) == (expected["shards"], expected["cuts"])
    assert shard_bytes(out) == shard_bytes(whole) != {}
