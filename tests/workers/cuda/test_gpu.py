"""The GPU check, and the sizing of micro-batches that only a GPU turns on."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from workers.passes import sizing

WITHOUT = """
import runpy, sys
sys.modules.update(dict.fromkeys(["ray", "datasets"]))
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NO_GPU)])
def test_the_check_runs_without_ray_or_datasets(python, device):
    words = ("scripts/gpu_check.py", "--device", device, "--tiny")
    process = python("-c", WITHOUT, *words, env={"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"})
    printed, said = process.communicate()
    assert process.returncode == 0, printed + said
    assert printed.count("right:") >= 5 and "WRONG" not in printed
    for topic in ("waiting for weights", "statistics", "ceiling", "cpu_offload", "times as fast"):
        assert topic in printed


def peak_on_a_cpu(_, call):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as seen:
        call()
    events = [each for each in seen.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


def test_the_micro_batch_follows_the_measured_peak(run, tiny, monkeypatch):
    monkeypatch.setattr(sizing, "peak_bytes", peak_on_a_cpu)
    monkeypatch.setattr("orchestrator.sizing.is_measured", lambda _: True)

    def tokens(budget, **settings):
        source = tiny(layers=1, **settings)
        return run(source, schedule="pipeline", device_memory=budget)[1]["batch_tokens"]

    usual = tokens("16MiB")
    assert 64 < usual < tokens("64MiB") <= 8 * usual
    assert tokens("16MiB", intermediate_size=512) < usual
