"""The launcher's configs, and the script that they run."""

import os
import re
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.scripts.scripts import drain_node

from orchestrator import verify
from orchestrator.cli import app
from scripts.submit import COMMANDS, lost_with_the_job, rejoined
from scripts.testbed.gateway import gateway_to

ROOT = Path(__file__).parents[3]
CONFIGS = ROOT / "configs/cluster"


@pytest.mark.parametrize("name", ["own-machines", "aws"])
def test_rays_validator_takes_the_config(name):
    config = prepare_config(yaml.safe_load((CONFIGS / f"{name}.yaml").read_text()))
    validate_config(config)
    # These include whatever Ray has filled in from its defaults.
    commands = [each for key in config if key.endswith("_commands") for each in config[key]]
    assert not [each for each in commands if re.search(r"ray stop|pkill|killall", each)]
    installs = [each.partition("pip install")[2] for each in commands if "pip install" in each]
    assert any("./*.whl" in each for each in installs)
    assert not [each for each in installs if re.search(r"\sshardline\b", each)]


def test_the_kuberay_job_runs_a_command_that_parses(monkeypatch):
    from typer.testing import CliRunner

    job, calls = yaml.safe_load((CONFIGS / "rayjob.yaml").read_text()), []
    monkeypatch.setattr("orchestrator.api.quantize", lambda _, **options: calls.append(options))
    assert CliRunner().invoke(app, shlex.split(job["spec"]["entrypoint"])[2:]).exit_code == 0
    (group,) = job["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    gpus = group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    assert (job["kind"], int(calls[0]["workers"])) == ("RayJob", group["replicas"] * int(gpus))


def test_no_config_leaves_out_what_its_cluster_needs_to_start():
    aws = yaml.safe_load((CONFIGS / "aws.yaml").read_text())
    assert all(kind["node_config"]["ImageId"] for kind in aws["available_node_types"].values())
    cluster = yaml.safe_load((CONFIGS / "rayjob.yaml").read_text())["spec"]["rayClusterSpec"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert cluster["rayVersion"].rpartition(".")[0] in (ROOT / "constraints.txt").read_text()
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        mounts = {each["mountPath"]: each["name"] for each in pod["containers"][0]["volumeMounts"]}
        volumes = {each["name"]: each["emptyDir"] for each in pod["volumes"]}
        memory = volumes[mounts["/dev/shm"]]
        store = int(group["rayStartParams"]["object-store-memory"])
        assert memory["medium"] == "Memory" and int(memory["sizeLimit"][:-2]) << 30 > store


@pytest.mark.parametrize(
    "words",
    [
        ["quantize", "my model", "--data", "a b c.csv,column=the body", "--pack", "--out=x y"],
        ["quantize", "m", "--group-size", "-1", "--ignore", "a", "--out", "w4 - final"],
        ["quantize", "--out", "out", "model", "--quiet"],
        ["eval", "model", "export", "--data", "held out.jsonl"],
        ["verify", "my export"],
    ],
)
def test_values_with_spaces_survive_ray_submit(words):
    assert rejoined(shlex.split(" ".join(words))) == words == rejoined(words)


def test_submit_passes_on_every_command():
    assert {each.name for each in app.registered_commands} <= set(COMMANDS)
    words = ["push", "exports/w4", "owner/name", "--overwrite"]
    assert rejoined(words) == words


def test_a_bucket_is_not_in_the_jobs_working_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "runtime_resources").mkdir()
    monkeypatch.chdir(folder)
    assert lost_with_the_job(["--out", "here"]) and not lost_with_the_job(["--out=s3://b/x"])


def test_a_spot_notice_drains_the_node(tmp_path):
    if not shutil.which("curl"):
        pytest.skip("curl is not installed")
    for name, code in (("ray", 'echo "$@"'), ("sleep", "")):
        (tmp_path / name).write_text(f"#!/bin/sh\n{code}\n")
        (tmp_path / name).chmod(0o755)
    notices = [(200, b"{}"), (404, b""), (404, b"")]
    with gateway_to(0) as metadata:
        metadata.before = lambda request: (200, b"t") if request.method == "PUT" else notices.pop()
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        env["AWS_EC2_METADATA_SERVICE_ENDPOINT"] = metadata.url
        printed = subprocess.check_output([ROOT / "scripts/spot_notice.sh", "head:1"], env=env)
    words = printed.decode().removeprefix("{}").split()
    assert not notices and words[:3] == ["drain-node", "--address", "head:1"]
    assert {each for each in words if each.startswith("--")} < {
        flag for option in drain_node.params for flag in option.opts
    }


@pytest.mark.slow
def test_the_script_alone_outlives_its_terminal(python, tiny, tmp_path):
    script = shutil.copy(ROOT / "scripts/submit.py", tmp_path)
    flags = ("--out", tmp_path / "out", "--method", "rtn", "--group-size", 32)
    process = python(script, "--", tiny(layers=40), *flags, env={"RAY_ADDRESS": "local"}, cold=True)
    assert "matrices" in process.stderr.readline()
    process.stderr.close()
    os.killpg(process.pid, signal.SIGHUP)  # the group is the script's own
    assert process.wait() == 0 and verify(tmp_path / "out")["quantized"] == 280
    assert python(script, "verify", tmp_path / "nowhere").wait() == 2
