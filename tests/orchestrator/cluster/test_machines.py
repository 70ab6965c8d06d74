"""Two Ray nodes in namespaces of their own. The second sees neither the model nor the output."""

import json
import shutil
import time

import pytest

from scripts.readback import check_export
from scripts.testbed import machines as testbed
from scripts.testbed.machines import ROOT, unavailable

pytestmark = pytest.mark.slow
ADDRESS = "10.99.0.1:6379"
SMALL = ("--group-size", 32, "--no-shuffle", "--batch-tokens", 128, "--workers", 2)


@pytest.fixture(scope="module")
def private(tiny, rows_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    shutil.copytree(tiny("mixtral"), folder / "model")
    shutil.copy(rows_file, folder / "rows.jsonl")
    return folder


@pytest.fixture(scope="module")
def machines(private):
    if reason := unavailable():
        pytest.skip(reason)
    with testbed.machines(2, hidden=[private]) as (first, second):
        first.start_ray("--head", "--port", 6379, "--disable-usage-stats")
        second.start_ray("--address", ADDRESS)
        assert second.require("ls", "-A", private) == ""
        yield first, second


def shards(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


def job(private, out):
    return (private / "model", "--data", private / "rows.jsonl", "--out", private / out, *SMALL)


def test_sequential_pauses_and_resumes_with_no_shared_disk(machines, private):
    command = ("python", "-m", "orchestrator", "quantize", *job(private, "paused"), "--guided")
    status, said = machines[0].run(*command, "--address", ADDRESS, "--max-blocks", 3)
    assert status == 0, said
    # With the last block's inputs gone, the second node has to read committed shards too.
    shutil.rmtree(private / "paused.partial/.shardline/activations")
    status, said = machines[0].run(*command, "--address", "auto")
    assert status == 0, said
    report = json.loads((private / "paused/shardline-report.json").read_text())
    near, far = report["workers"]
    assert (near["reaches_output"], set(near["source_bytes"])) == (True, {"local"})
    assert (far["reaches_output"], set(far["source_bytes"])) == (False, {"driver"})
    assert (report["resumed_blocks"], report["replayed_blocks"], report["swept_blocks"]) == (
        3,
        3,
        0,
    )
    check_export(private / "paused", private / "model")
    assert machines[1].require("ls", "-A", private) == ""


def test_a_submitted_job_ships_only_code_and_has_the_runs_status(machines, private, run, tmp_path):
    checkout = tmp_path / "checkout"
    for name in ("orchestrator", "workers", "scripts"):
        shutil.copytree(ROOT / name, checkout / name)
    shutil.copy(ROOT / ".rayignore", checkout)
    with (checkout / "notes.dat").open("wb") as file:
        file.truncate(150 << 20)
    submit = ("ray", "job", "submit", "--address", "http://127.0.0.1:8265", "--working-dir", ".")
    submit += ("--", "python", "scripts/submit.py")
    arguments = (*job(private, "sent"), "--schedule", "pipeline")
    status, said = machines[0].run(*submit, *arguments, cwd=checkout)
    assert status == 0 and "quantized block 4/4" in said and "2 node(s)" in said, said
    alone, _ = run(private / "model", schedule="pipeline", batch_tokens=128)
    assert shards(private / "sent") == shards(alone)
    unpacked = machines[0].require(
        "find", "/run/tmp", "-name", "notes.dat", "-o", "-name", "cli.py"
    )
    assert "working_dir_files" in unpacked and "notes.dat" not in unpacked
    status, said = machines[0].run(*submit, private / "model", "--out", "here", cwd=checkout)
    assert status != 0 and "which Ray deletes" in said and "exit code 2" in said


def test_doctor_measures_each_node_and_names_a_mismatch(machines, private):
    # The driver is shown another release of one library than the nodes have.
    info = private / "site/accelerate-0.0.1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: accelerate\nVersion: 0.0.1\n")
    command = ("python", "-m", "orchestrator", "doctor", "--address", ADDRESS, "--json")
    status, said = machines[0].run(*command, PYTHONPATH=str(info.parent))
    result = json.loads(said[said.index("{\n") :])
    assert [node["host"] for node in result["nodes"]] == ["10.99.0.1", "10.99.0.2"]
    for node in result["nodes"]:
        assert node["from_driver_bytes_per_s"] > 0 < node["from_neighbour_bytes_per_s"]
        assert node["devices"] == ["cpu"] and node["free_disk_bytes"] > 0
    assert status == 1 and len(result["problems"]) == 2
    assert "10.99.0.2" in result["problems"][1] and "driver has 0.0.1" in result["problems"][1]


def test_a_lost_machine_leaves_the_run_to_the_other(machines, private, run, tiny):
    source, out = tiny(layers=12), private / "bereft"
    arguments = (source, *job(private, "bereft")[1:], "--schedule", "pipeline", "--hang-timeout", 5)
    driver = machines[0].start(
        "python", "-m", "orchestrator", "quantize", *arguments, RAY_ADDRESS=ADDRESS
    )
    while not list(out.with_suffix(".partial").glob("model-*")):
        assert driver.poll() is None, driver.communicate()[0]
        time.sleep(0.02)
    machines[1].close()
    said = driver.communicate()[0]
    assert driver.returncode == 0 and "restart 1: worker 1 on 10.99.0.2" in said, said
    assert shards(out) == shards(run(source, schedule="pipeline", batch_tokens=128)[0])
