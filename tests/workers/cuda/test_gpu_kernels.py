"""Models whose files bind GPU-only packages as they are imported, here stubs of those."""

import torch

from scripts.readback import read_tensors

FAMILIES = ["qwen3_next", "mamba", "mamba2"]
JOBS = """
import sys, types
from importlib.machinery import ModuleSpec
from pathlib import Path

import torch

class Reached(Exception):
    pass

class Package(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name in "ops triton ssd_combined gated_delta_rule selective_scan_interface".split():
            return self

        def kernel(x, *args, **kwargs):
            if not x.is_cuda:
                raise RuntimeError("Expected x.is_cuda() to be true")
            raise Reached

        return kernel

for name in ("causal_conv1d", "fla", "mamba_ssm"):
    sys.modules[name] = Package(name)
    sys.modules[name].__spec__ = ModuleSpec(name, None)

from orchestrator import quantize
from scripts.readback import load
from workers import worker

def outcome(model):
    try:
        model(torch.tensor([[5, 6, 7]], device=model.device), use_cache=False)
    except Reached:
        return "kernel"
    except RuntimeError as error:
        return "fails" if "x.is_cuda" in str(error) else repr(error)
    return "torch"

worker.local_device = lambda: torch.device("cpu")
data, *folders = sys.argv[1:]
for source, out in zip(folders[::2], folders[1::2]):
    before = outcome(model := load(Path(source)))
    options = dict(group_size=32, method="awq", threads=1, quiet=True, no_shuffle=True)
    quantize(source, out, data, workers=1, **options)
    print(before, outcome(model), outcome(model.cuda()))
"""


def test_a_cpu_takes_the_torch_code_and_a_gpu_the_kernels(
    on_a_gpu, run, tiny, rows_file, tmp_path, monkeypatch
):
    folders = [each for family in FAMILIES for each in (tiny(family), tmp_path / family)]
    printed = on_a_gpu(JOBS, rows_file, *folders, cold=True)  # its packages precede transformers
    assert printed.splitlines() == ["fails torch kernel"] * len(FAMILIES)
    monkeypatch.setattr("workers.worker.local_device", lambda: torch.device("cpu"))
    without, _ = run(tiny(FAMILIES[0]), data=rows_file, method="awq", workers=1)
    expected = read_tensors(without)
    torch.testing.assert_close(read_tensors(tmp_path / FAMILIES[0]), expected, rtol=0, atol=0)
