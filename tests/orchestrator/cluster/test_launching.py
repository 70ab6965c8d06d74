"""The launcher's configs, and the script that they run."""

import os
import re
import shlex
import shutil
import signal
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from orchestrator import verify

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

    from orchestrator.cli import app

    job, calls = yaml.safe_load((CONFIGS / "rayjob.yaml").read_text()), []
    monkeypatch.setattr("orchestrator.api.quantize", lambda **options: calls.append(options))
    assert CliRunner().invoke(app, shlex.split(job["spec"]["entrypoint"])[2:]).exit_code == 0
    (group,) = job["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    gpus = group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    assert (job["kind"], calls[0]["workers"]) == ("RayJob", group["replicas"] * int(gpus))


def test_the_script_alone_outlives_its_terminal(python, tiny, tmp_path):
    script = shutil.copy(ROOT / "scripts/submit.py", tmp_path)
    flags = ("--out", tmp_path / "out", "--method", "rtn", "--group-size", 32)
    process = python(script, "--", tiny(layers=40), *flags, env={"RAY_ADDRESS": "local"})
    assert "matrices" in process.stderr.readline()
    process.stderr.close()
    os.killpg(process.pid, signal.SIGHUP)  # the group is the script's own
    assert process.wait() == 0 and verify(tmp_path / "out")["quantized"] == 280
    assert python(script, "verify", tmp_path / "nowhere").wait() == 2
