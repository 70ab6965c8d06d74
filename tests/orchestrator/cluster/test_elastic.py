"""Real Ray nodes that are drained, signalled and added in mid-run, and a head that is lost."""

import json
import os
import shutil
import sys

import pytest

from scripts.testbed import machines as testbed
from scripts.testbed.machines import ROOT
from scripts.testbed.pretend_gpu import build

pytestmark = pytest.mark.slow

MISHAPS = ROOT / "tests/support/mishaps"
# `steps` maps a number of committed blocks to what is then done to the cluster.
PREAMBLE = """
import json, os, signal, sys, time
from pathlib import Path
import psutil, ray
from orchestrator import quantize
from orchestrator.cluster import nodes
from orchestrator.run import calibration
from orchestrator.run.journal import Journal
from scripts.testbed.loopback import two_nodes

model, data, out, options = sys.argv[1:]
folder = Path(os.environ["MISHAPS_FOLDER"])
steps, commit, commits = {}, Journal.commit, []

def commit_and_step(journal, result):
    commit(journal, result)
    commits.append(result.index)
    steps.pop(len(commits), lambda: None)()

def run(bed):
    report = quantize(model, out, data, address=bed.address, **json.loads(options))
    assert not steps and len(commits) == len(set(commits))
    return report

Journal.commit = commit_and_step
"""
# Each set of workers meets one event, at its first commit, and is held until it is replaced. So no
# two events share a restart, and work is left for the last, however fast the machine is.
LEAVING_AND_JOINING = """
from orchestrator.cluster.ray_pool import RayPool

def until(is_seen):
    while not is_seen():
        time.sleep(0.05)

def drain(cluster):
    client = ray._private.worker.global_worker.gcs_client
    assert client.drain_node(bed.second.node_id, 2, "spot", int(time.time() + 90) * 1000)[0]
    until(lambda: bed.second.node_id in cluster.leaving)

def join(cluster):
    bed.second = bed.add()
    until(lambda: bed.second.node_id in [node.id for node in cluster.nodes])

def terminate(cluster):
    for process in bed.processes(bed.second):
        if "raylet" in process.name():
            process.terminate()
    until(lambda: bed.second.node_id in cluster.leaving)

events, launch = [drain, join, terminate], RayPool._launch

def launch_and_plan(pool, placement):
    def step():
        (folder / "hold").touch()
        events.pop(0)(pool._membership)

    (folder / "hold").unlink(missing_ok=True)
    launch(pool, placement)
    if events:
        steps[len(commits) + 1] = step

RayPool._launch = launch_and_plan
with two_nodes() as bed:
    print(json.dumps(run(bed)))
"""
GIVING_BACK = """
calibration.RESTART_S = 0
free = []

def watch():
    free.append(ray.available_resources().get("CPU", 0))

with two_nodes() as bed:
    steps.update(dict.fromkeys(range(1, 13), watch))
    print(json.dumps(run(bed) | {"free": free}))
"""
FAILING_GPU = """
(folder / "failing").write_text("1")
with two_nodes(num_cpus=2, num_gpus=0) as bed:
    bed.add(num_cpus=2, num_gpus=2)
    print(json.dumps(run(bed)))
"""
LOST_HEAD = """
nodes._SILENT_POLLS = 3

def freeze():
    (gcs,) = (each for each in bed.processes(bed.head) if "gcs_server" in each.name())
    print(*(one.pid for node in (bed.head, bed.second) for one in bed.processes(node)), flush=True)
    gcs.send_signal(signal.SIGSTOP)

with two_nodes() as bed:
    steps[1] = freeze
    run(bed)
"""
JOB = {"group_size": 32, "no_shuffle": True, "batch_tokens": 128, "samples": 8, "threads": 1}


@pytest.fixture
def scenario(python, rows_file, tmp_path):
    def start(code, model, pause=0.0, env=None, **options):
        (tmp_path / "pause").write_text(str(pause))
        env = {"MISHAPS_FOLDER": str(tmp_path), **(env or {})}
        env["PYTHONPATH"] = os.pathsep.join([str(MISHAPS), env.get("PYTHONPATH", str(ROOT))])
        words = (model, rows_file, tmp_path / "out", json.dumps(JOB | options))
        return python("-c", PREAMBLE + code, *words, env=env)

    return start


def report_of(process):
    printed, said = process.communicate()
    assert process.returncode == 0, printed + said
    return json.loads(printed.splitlines()[-1]), said


def test_nodes_leave_with_notice_and_join_at_no_cost(scenario, run, tiny):
    model = tiny(layers=24)
    options = {"segments": 4, "max_restarts": 0}
    report, _ = report_of(scenario(LEAVING_AND_JOINING, model, 0.04, workers=2, **options))
    kinds = [change.partition(") ")[2].split()[:2] for change in report["worker_changes"]]
    assert kinds == [["is", "being"], ["has", "joined,"], ["is", "being"]]
    assert report["restarts"] == [] and len(report["workers"]) == 1
    assert report["shards"] == run(model, batch_tokens=128, **options)[1]["shards"]


def test_a_group_with_no_work_left_is_given_back(scenario, run, tiny, rows_file):
    model = tiny(layers=12)
    options = {"segments": 3, "eval_data": str(rows_file)}
    report, said = report_of(scenario(GIVING_BACK, model, 0.12, workers=2, **options))
    assert "workers 1 have no work left" in said
    assert (report["free"][0], report["free"][-1], report["restarts"]) == (0, 1, [])
    assert [each["segments"] for each in report["workers"]] == [[1, 3], [2]]
    expected = run(model, batch_tokens=128, **options)[1]
    assert (report["shards"], report["evaluation"]) == (expected["shards"], expected["evaluation"])


def test_a_gpu_that_always_fails_is_left_out_by_name(scenario, tiny):
    if reason := build.unavailable():
        pytest.skip(reason)
    process = scenario(FAILING_GPU, tiny(), env=build.environment(), schedule="pipeline")
    report, _ = report_of(process)
    assert len(report["restarts"]) == 2 and "uncorrectable ECC" in report["restarts"][0]
    (notice,) = (each for each in report["notices"] if "left out" in each)
    assert notice.startswith("GPU 1 of the node 127.0.0.1 (")
    assert [each["device"] != "cpu" for each in report["workers"]] == [True]


def test_a_driver_that_loses_the_head_stops_with_a_message(scenario, tiny, run, tmp_path):
    process = scenario(LOST_HEAD, tiny(layers=12), 1.0, workers=2, schedule="pipeline")
    started = list(map(int, process.stdout.readline().split()))
    try:
        assert process.wait(45) == 1
    finally:
        for pid in filter(lambda pid: os.path.exists(f"/proc/{pid}"), started):
            os.kill(pid, 9)
    assert "(its GCS) no longer answers" in process.communicate()[1]
    assert run(tiny(layers=12), tmp_path / "out", schedule="pipeline")[1]["resumed_blocks"] >= 1


@pytest.fixture(scope="module")
def autoscaling(tmp_path_factory):
    """A head without GPUs, whose real autoscaler starts nodes of pretend ones on its machine."""
    if reason := testbed.unavailable() or build.unavailable():
        pytest.skip(reason)
    from ray.autoscaler._private.fake_multi_node.node_provider import (
        FAKE_HEAD_NODE_ID,
        FakeMultiNodeProvider,
    )

    small = {"TPU": 0, "object_store_memory": 100 << 20}  # counting TPUs asks a metadata address
    kinds = {"ray.head.default": ({"CPU": 2}, 0), "gpu": ({"CPU": 2, "GPU": 2, **small}, 1)}
    config = {
        "cluster_name": "test",
        "max_workers": 1,
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "idle_timeout_minutes": 0.1,
        "head_node_type": "ray.head.default",
        "provider": {
            "type": "external",  # the type fake_multinode reads a file that Ray's wheel lacks
            "module": f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider",
            "head_node_id": FAKE_HEAD_NODE_ID,
            "gcs_address": "127.0.0.1:6379",
            "launch_multiple": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "available_node_types": {
            name: {"resources": resources, "node_config": {}, "max_workers": most}
            for name, (resources, most) in kinds.items()
        },
    }
    steps = "initialization setup head_setup worker_setup head_start_ray worker_start_ray"
    config |= {f"{step}_commands": [] for step in steps.split()}
    (file := tmp_path_factory.mktemp("autoscaler") / "config.yaml").write_text(json.dumps(config))
    with testbed.machines(1, hidden=[]) as (machine,):
        machine.address = "127.0.0.1"
        machine.environment |= build.environment() | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        plain = dict(machine.environment)
        machine.environment |= {
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
        }
        flags = ("--include-dashboard", "false", "--disable-usage-stats")
        machine.start_ray("--head", "--port", 6379, "--autoscaling-config", file, *flags)
        machine.environment = plain
        yield machine


HIDDEN = """
from orchestrator.cluster import nodes
from orchestrator.cluster.ray_session import on_ray

with on_ray("127.0.0.1:6379", 0):
    print("adds GPUs:", nodes.adds_gpus_when_asked(print))
"""


def test_the_real_autoscaler_is_asked_for_the_gpus(autoscaling, tiny, rows_file, tmp_path):
    def quantize(out, *flags):
        job = (tiny(), "--data", rows_file, "--out", tmp_path / out, "--group-size", 32)
        command = ("python", "-m", "orchestrator", "quantize", *job, "--address", "auto")
        status, said = autoscaling.run(*command, *flags)
        report = tmp_path / out / "shardline-report.json"
        return said, [] if status else json.loads(report.read_text())["workers"]

    said, workers = quantize("cpu", "--device", "cpu", "--method", "rtn")
    assert [each["device"] for each in workers] == ["cpu"] and "waiting" not in said, said
    said, workers = quantize("auto", "--wait", 60)
    assert "for the autoscaler: 1 workers need 1 GPUs" in said and "2 x " in said, said
    assert len(workers) == 2 and "cpu" not in {each["device"] for each in workers}
    said, workers = quantize("many", "--device", "cuda", "--workers", 4, "--wait", 0)
    assert "error: 4 workers need 4 GPUs" in said and not workers
    assert "adds GPUs: True" in autoscaling.run("python", "-c", HIDDEN)[1]


SRUN = """#!/bin/bash
while [[ $1 == --* ]]; do shift; done
exec "$@"
"""


def test_the_slurm_script_runs_a_job_within_its_share(tiny, tmp_path):
    """`srun` is a stand-in that starts one task; all else is the script's own."""
    if reason := testbed.unavailable():
        pytest.skip(reason)
    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "srun").chmod(0o755)
    model = shutil.copytree(tiny(), tmp_path / "my model")
    counts = {"JOB_ID": "7", "JOB_NUM_NODES": "1", "CPUS_ON_NODE": "1", "CPUS_PER_TASK": "1"}
    env = {f"SLURM_{name}": value for name, value in counts.items()} | {"SLURMD_NODENAME": "node1"}
    env["PATH"] = f"{tmp_path}:{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    job = (model, "--out", tmp_path / "out", "--method", "rtn", "--group-size", 32)
    with testbed.machines(1, hidden=[]) as (machine,):
        status, said = machine.run("configs/cluster/slurm.sbatch", "quantize", *job, **env)
    assert status == 0, said
    (worker,) = json.loads((tmp_path / "out/shardline-report.json").read_text())["workers"]
    assert worker["threads"] == 1 and worker["node"] != "driver"
