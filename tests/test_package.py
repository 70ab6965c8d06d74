"""Shardline as its users install it, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# Building then needs no index, as setuptools is here already. For pip, 0 turns this flag on.
OFFLINE = os.environ | {
    "PIP_NO_BUILD_ISOLATION": "0",
    "PIP_NO_INDEX": "1",
    "PYTHON": sys.executable,
}
OFFLINE.pop("PYTHONPATH", None)


def call(*command, cwd):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=OFFLINE, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def as_wheel(work):
    call(ROOT / "scripts/build_wheel.sh", work / "dist", cwd=work)
    return next((work / "dist").glob("*.whl"))


def as_git_url(work):
    (repository := work / "repository").mkdir()
    for name in ("orchestrator", "workers", "configs"):
        shutil.copytree(ROOT / name, repository / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for words in (("init",), ("add", "."), ("commit", "--message", "All", "--no-gpg-sign")):
        call("git", *identity, *words, cwd=repository)
    return f"git+{repository.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("packaged", [as_wheel, as_git_url])
def test_an_installed_copy_runs_a_ready_recipe_on_two_workers(tiny, rows_file, tmp_path, packaged):
    venv.create(home := tmp_path / "venv")
    # This environment's libraries are borrowed, but not its link to the checkout.
    libraries = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (libraries / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    install = ("-m", "pip", "install", "--no-deps", "--ignore-installed", packaged(tmp_path))
    call(home / "bin/python", *install, cwd=tmp_path)
    job = (tiny(), "--data", rows_file, "--out", "out", "--recipe", "w4a16-classic", "--workers", 2)
    call(home / "bin/shardline", "quantize", *job, "--group-size", 32, cwd=tmp_path)
    report = json.loads((tmp_path / "out/shardline-report.json").read_text())
    assert len(report["workers"]) == 2 and report["recipe"]["correction"] is False
    where = call(home / "bin/python", "-c", "import workers; print(workers.__file__)", cwd=tmp_path)
    assert Path(where.stdout).is_relative_to(home)


def test_help_imports_nothing_heavy():
    command = (sys.executable, "-X", "importtime", "-m", "orchestrator", "quantize", "--help")
    done = call(*command, cwd=ROOT)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--serve-tp" in done.stdout and "typer" in imported
    assert not imported & {
        "torch",
        "ray",
        "transformers",
        "datasets",
        "pyarrow",
        "numpy",
    }
