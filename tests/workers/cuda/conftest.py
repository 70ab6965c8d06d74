import pytest
import torch

from scripts.testbed.pretend_gpu import build


@pytest.fixture
def on_a_gpu(python):
    """`on_a_gpu(code, *args)` runs it on a GPU, or else the pretend one, and gives its output."""
    real = torch.cuda.is_available()
    if not real and (reason := build.unavailable()):
        pytest.skip(reason)

    def call(code, *args, cold=False):
        env = {"OMP_NUM_THREADS": "1", "PRETEND_GPU_ATOMICS": "1"}
        env |= {} if real else build.environment()
        process = python("-c", code, *args, env=env, cold=cold or real)
        printed, said = process.communicate()
        assert process.returncode == 0, printed + said
        return printed

    return call
