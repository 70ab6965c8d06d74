"""Memory that torch has only cached is a worker's to use."""

import json

JOBS = """
import functools, json, sys, torch
from orchestrator import plan_job, quantize
from scripts.tiny import token_rows
from workers.passes.sequential.role import SequentialPass

model, out = sys.argv[1:]
rows = token_rows([64] * 4)
options = dict(samples=4, group_size=32, workers=1, quiet=True)

def job(name):
    report = quantize(model, f"{out}/{name}", rows, **options)
    return report["workers"][0]["device_budget_bytes"], report["notices"]

def fill_the_cache():
    torch.empty(256 << 20, dtype=torch.uint8, device="cuda")

@functools.wraps(calibrate := SequentialPass.calibrate)
def run_out_of_memory(*_, **__):
    SequentialPass.calibrate = calibrate
    held = [torch.empty(256 << 20, dtype=torch.uint8, device="cuda")]
    held.append(held)  # a cycle, as hooks and modules make
    torch.empty(1 << 50, dtype=torch.uint8, device="cuda")

found = {"first": job("first")}
fill_the_cache()
found["hidden"] = torch.cuda.memory_reserved()
kept = torch.empty(2 << 20, dtype=torch.uint8, device="cuda")  # its whole segment has to stay
found["second"] = job("second")
fill_the_cache()
found["planned"] = plan_job(model, rows, **options)["device_budget_bytes"]
SequentialPass.calibrate = run_out_of_memory
found["restarted"] = job("restarted")
print(json.dumps(found))
"""


def test_a_second_run_and_a_restart_get_the_budget_of_the_first(on_a_gpu, tiny, tmp_path):
    found = json.loads(on_a_gpu(JOBS, tiny(layers=1), tmp_path).splitlines()[-1])
    first, _ = found["first"]
    assert found["hidden"] >= 256 << 20
    assert any("ran out of memory" in notice for notice in found["restarted"][1])
    # A real GPU keeps its kernels' code and cuBLAS's workspace, which the first run loaded.
    for budget in (found["second"][0], found["planned"], found["restarted"][0]):
        assert 0 <= first - budget < first // 100
