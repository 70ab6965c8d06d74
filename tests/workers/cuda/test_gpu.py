"""The GPU check, and the sizing of micro-batches that only a GPU turns on."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from scripts.testbed.pretend_gpu import build
from workers.passes import scoring

WITHOUT = """
import runpy, sys
sys.modules.update(dict.fromkeys(["ray", "datasets"]))
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
MISTAKES = """
import torch
here, there = torch.ones(2), torch.ones(2, device="cuda")
for mistake in ("here + there", "torch.cat([there, here])", "here[there.long()]", "there.numpy()",
                "there.index_add_(0, here.long(), there)"):
    try:
        eval(mistake)
    except (RuntimeError, TypeError):
        print("refused")
print((there[here.long()] + here[0]).tolist())
"""
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NO_GPU)])
def test_the_check_runs_without_ray_or_datasets(python, device):
    words = ("scripts/gpu_check.py", "--device", device, "--tiny")
    env = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    process = python("-c", WITHOUT, *words, env=env, cold=True)
    printed, said = process.communicate()
    assert process.returncode == 0, printed + said
    assert printed.count("right:") >= 5 and "WRONG" not in printed
    for topic in ("the device waited", "statistics", "ceiling", "cpu_offload", "times as fast"):
        assert topic in printed
    assert "A3B, sequential" in printed and printed.count("block 1 moved") == 4


@pytest.fixture(scope="module")
def pretending():
    if reason := build.unavailable():
        pytest.skip(reason)
    return build.environment()


def test_the_pretend_gpu_refuses_what_a_real_one_does(python, pretending):
    process = python("-c", MISTAKES, env=pretending)
    printed, said = process.communicate()
    assert printed.split() == ["refused"] * 5 + ["[2.0,", "2.0]"], printed + said


@pytest.mark.slow
@pytest.mark.parametrize("file", ["test_on_device.py", "test_decoding.py", "test_traffic.py"])
def test_the_gpu_tests_pass_on_the_pretend_gpu(python, pretending, file):
    words = ("-m", "pytest", "-q", "-p", "no:cacheprovider", f"tests/workers/cuda/{file}")
    process = python(*words, env=pretending | {"OMP_NUM_THREADS": "1"})
    printed, said = process.communicate()
    assert process.returncode == 0 and "skipped" not in printed, printed + said


def peak_on_a_cpu(_, call):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as seen:
        call()
    events = [each for each in seen.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


def test_the_micro_batch_follows_the_measured_peak(run, tiny, monkeypatch):
    monkeypatch.setattr(scoring, "peak_bytes", peak_on_a_cpu)
    monkeypatch.setattr("orchestrator.run.choices.is_measured", lambda _: True)

    def tokens(budget, **settings):
        source = tiny(layers=1, **settings)
        return run(source, schedule="pipeline", device_memory=budget)[1]["batch_tokens"]

    usual = tokens("16MiB")
    assert 64 < usual < tokens("64MiB") <= 8 * usual
    assert tokens("16MiB", intermediate_size=512) < usual
