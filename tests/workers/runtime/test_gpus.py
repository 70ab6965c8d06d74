"""Machines whose GPUs torch cannot use."""

import os

import pytest
import torch

from orchestrator import InputError
from orchestrator.base.settings import Resources
from orchestrator.cluster import launch
from workers.runtime import machine

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12040)."
# Ray is told of two GPUs, and the workers' torch has none, as it is a CPU build or sees no device.
ON_RAY = """
import sys
from orchestrator import InputError, quantize
from orchestrator.cluster import ray_session
import ray

start = ray.init
ray.init = lambda num_gpus, **more: start(num_gpus=2 if num_gpus is None else num_gpus, **more)
ray_session.machine_has_gpus = lambda: True
ray_session.built_for_gpus = lambda: sys.argv[1] == "cuda"
try:
    report = quantize(*sys.argv[2:], workers=2, group_size=32, threads=1, quiet=True)
    print(*(each["device"] for each in report["workers"]))
except InputError as error:
    print(error)
"""


@pytest.fixture
def broken_gpus(monkeypatch):
    """`broken_gpus(build)` has two GPUs, and a torch for CPUs or for a newer driver than theirs."""

    def too_old():
        raise RuntimeError(TOO_OLD)

    def make(build):
        def count():
            return 2 if build == "cuda" and os.environ.get("CUDA_VISIBLE_DEVICES") != "" else 0

        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
        for module in (machine, launch):
            monkeypatch.setattr(module, "machine_has_gpus", lambda: True)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: build == "cuda")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", count)
        monkeypatch.setattr(torch.cuda, "init", too_old)

    return make


@pytest.mark.parametrize("workers", [None, 1])
def test_too_old_a_driver_stops_the_job(broken_gpus, run, tiny, workers):
    source = tiny(layers=1)
    broken_gpus("cuda")
    with pytest.raises(InputError, match=r"2 GPUs.*too old.*Update the driver.*CUDA_VISIBLE_DEV"):
        run(source, workers=workers)


@pytest.mark.parametrize(("build", "hidden"), [("cuda", True), ("cpu", True), ("cpu", False)])
def test_the_cpu_is_taken_if_asked_for_or_with_a_notice(broken_gpus, run, tiny, build, hidden):
    broken_gpus(build)
    if hidden:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    _, report = run(tiny(layers=1))
    assert [each["device"] for each in report["workers"]] == ["cpu"]
    assert ("built without CUDA" in str(report["notices"])) == (not hidden)


def test_an_actor_stops_only_if_it_was_given_the_gpu(broken_gpus):
    broken_gpus("cuda")
    with pytest.raises(InputError, match=r"on node-7 was given a GPU.*too old.*--num-gpus=0"):
        machine.require_gpu("node-7")
    machine.hide_unusable_gpus()
    assert machine.local_device().type == "cpu"


def test_the_drivers_gpus_do_not_stop_a_job_for_a_cluster(broken_gpus, monkeypatch):
    def connect(*_):
        raise ConnectionError

    broken_gpus("cuda")
    monkeypatch.setattr("orchestrator.cluster.ray_session.ray_pool", connect)
    with pytest.raises(ConnectionError), launch.open_pool(Resources(address="127.0.0.1:1")):
        pass


@pytest.mark.skipif(torch.cuda.is_available(), reason="the workers would find a GPU")
@pytest.mark.parametrize(("build", "said"), [("cuda", "was given a GPU"), ("cpu", "cpu cpu")])
def test_actors_on_the_jobs_own_cluster(python, tiny, rows_file, tmp_path, build, said):
    words = (build, tiny(layers=2), tmp_path / "out", rows_file)
    printed, errors = python("-c", ON_RAY, *words, env={"CUDA_VISIBLE_DEVICES": None}).communicate()
    assert said in printed, printed + errors
