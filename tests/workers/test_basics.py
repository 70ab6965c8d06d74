import subprocess
import sys
from pathlib import Path

import pytest

from workers.errors import InputError
from workers.runtime import machine
from workers.runtime.machine import free_host_bytes, parse_size


def test_workers_import_neither_the_driver_nor_ray():
    code = """
import importlib, pkgutil, sys, workers
for module in pkgutil.walk_packages(workers.__path__, "workers."):
    importlib.import_module(module.name)
print(sorted({"ray", "orchestrator", "workers"} & sys.modules.keys()))
"""
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root) == b"['workers']\n"


@pytest.mark.parametrize(
    ("text", "nbytes"), [("20GB", 20 * 10**9), ("20 GiB", 20 << 30), ("1.5kib", 1536), (7, 7)]
)
def test_sizes(text, nbytes):
    assert parse_size(text) == nbytes


@pytest.mark.parametrize("text", ["", "-1GB", "1,5GB", "lots"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(InputError, match="not a size"):
        parse_size(text)


def test_a_containers_limit_bounds_the_free_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    files = {"max": "1000", "current": "700", "stat": "anon 500\ninactive_file 200\n"}
    for name, text in files.items():
        (tmp_path / f"memory.{name}").write_text(text)
    assert free_host_bytes() == 500


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/slurm/job_7/step_0",
            {"slurm/job_7/memory.max": "1000", "slurm/job_7/step_0/memory.max": "max"}
            | {"slurm/cpu.max": "max 100000", "slurm/job_7/cpu.max": "300000 100000"},
        ),
        (
            "4:memory:/slurm/job_7/step_0\n3:cpu,cpuacct:/slurm/job_7",
            {"memory/slurm/job_7/memory.limit_in_bytes": "1000"}
            | {"cpu/cpu.cfs_quota_us": "-1", "cpu/slurm/job_7/cpu.cfs_quota_us": "300000"}
            | {"cpu/cpu.cfs_period_us": "100000", "cpu/slurm/job_7/cpu.cfs_period_us": "100000"},
        ),
    ],
)
def test_a_slurm_jobs_limits_are_found_above_its_own_group(
    tmp_path, monkeypatch, membership, files
):
    for name, text in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    assert (machine.total_host_bytes(), machine.usable_cores()) == (1000, 3)


@pytest.mark.parametrize(("variable", "threads"), [("3", 3), ("3,1", 3), ("99", 8), ("", 8)])
def test_a_worker_keeps_to_the_users_limit_on_threads(run, tiny, monkeypatch, variable, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr("workers.worker.usable_cores", lambda: 8)
    report = run(tiny(), data=None, method="rtn", threads=None)[1]
    assert report["workers"][0]["threads"] == threads
