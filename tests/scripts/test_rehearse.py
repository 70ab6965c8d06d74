"""What one H100 would launch, wait for and reserve at real shapes."""

import json

import pytest

from orchestrator import plan_job
from scripts.shaped import SHAPES, save_shaped
from scripts.testbed.pretend_gpu import build

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(build.unavailable()), reason=str(build.unavailable())),
]
GIB = 1 << 30
WITHOUT_TRITON = """
import runpy, sys
sys.modules["triton"] = None
runpy.run_module("scripts.rehearse", run_name="__main__")
"""
PANELS_70B = (3 * 8192 + 28672) // 128


@pytest.fixture
def rehearsal(python):
    """`rehearsal(words)` gives the finished process, its output and its errors."""

    def call(words, cold=False):
        env = {"OMP_NUM_THREADS": "1"}
        process = python("-c", WITHOUT_TRITON, *words.split(), env=env, cold=cold)
        return process, *process.communicate()

    return call


@pytest.fixture
def rehearse(rehearsal):
    """`rehearse(words)` gives the figures of a job that never ran out of memory."""

    def call(words, cold=False):
        process, printed, said = rehearsal(words, cold)
        assert process.returncode == 0, printed + said
        figures = json.loads(printed.splitlines()[-1])
        assert figures["restarts"] == 0, said
        assert figures["allocated_bytes"] <= figures["reserved_bytes"] < 79 * GIB
        return figures | {"printed": printed}

    return call


# The least counts are those of the solver's panels alone, at one product and one kernel each.
@pytest.mark.parametrize(
    ("shape", "flags", "options", "least", "most"),
    [
        ("Llama-3-70B", "", {}, 2 * PANELS_70B, 10_000),
        ("Llama-3-70B", "--scheme NVFP4", {"scheme": "NVFP4"}, 4 * PANELS_70B, 20_000),
        ("Llama-3-70B", "--guided", {"guided": True}, 64 * PANELS_70B, 80_000),
        ("DeepSeek-V3", "", {}, 2 * 4 * (7168 + 2048) // 128, 30_000),
    ],
    ids=["70B", "NVFP4", "guided", "DeepSeek-V3"],
)
def test_a_block_is_within_its_limits_and_the_plan_foresees_its_launches(
    rehearse, tmp_path, shape, flags, options, least, most
):
    figures = rehearse(f"{shape} --max-blocks 1 {flags}")
    assert least < figures["launches"] <= most
    assert 0 < figures["syncs"] <= 1000
    model = save_shaped(tmp_path, placeholders=True, **SHAPES[shape] | {"num_hidden_layers": 4})
    plan = plan_job(model, gpu="h100", batch_tokens=16384, **options)
    assert plan["launches"] == pytest.approx(figures["launches"], rel=0.15)


def test_without_fusion_every_column_is_launched_and_the_profile_says_where(rehearse):
    figures = rehearse("Llama-3-8B --samples 8 --max-blocks 1 --no-fusion --profile")
    lines = [line.split(maxsplit=2) for line in figures["printed"].splitlines()]
    by_place = {line[2]: line[0] for line in lines if len(line) == 3}
    assert 3 * (3 * 4096 + 14336) < int(by_place["solve"].replace(",", "")) < figures["launches"]
    assert any(place.startswith("compress/panels.py:") for place in by_place)
    assert not any(place.startswith("compress/kernels/") for place in by_place)


def test_405b_fits_and_no_block_leaves_memory_behind(rehearse):
    figures = rehearse("Llama-3-405B --max-blocks 4", cold=True)  # so Triton is never imported
    peaks = [part["allocated_bytes"] for part in figures["parts"].values()]
    assert len(peaks) == 4 and min(peaks) > 2 * 4 * 53248**2  # the Hessian and its factor
    assert peaks[3] < peaks[1] + GIB


@pytest.mark.parametrize("workers", [1, 8])
def test_70b_calibrates_on_rows_of_32768_tokens(rehearse, workers):
    figures = rehearse(f"Llama-3-70B --seq-len 32768 --samples 32 --workers {workers}")
    assert figures["allocated_bytes"] > 3 * 2 * 32768 * 28672  # one row in the MLP


@pytest.mark.parametrize("workers", [1, 8])
def test_70b_is_evaluated_on_rows_of_32768_tokens(rehearse, workers):
    figures = rehearse(f"Llama-3-70B --eval --seq-len 32768 --samples 2 --workers {workers}")
    assert 3 * 2 * 32768 * 28672 < figures["reserved_bytes"] < 40 * GIB
    # A row's logits come in a few large runs of positions, each of which waits several times.
    assert 0 < figures["parts"]["evaluation of the head"]["syncs"] < 200


def test_a_job_that_does_not_fit_is_refused(rehearsal):
    process, printed, said = rehearsal("Llama-3-405B --samples 8 --device-memory 4GiB")
    assert process.returncode == 1 and not printed
    assert "of weights on the device at once" in said and "Traceback" not in said
