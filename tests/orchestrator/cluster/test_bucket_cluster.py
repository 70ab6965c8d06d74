"""Nodes that share no disk, from a bucket to a bucket. Its server is on a machine of its own."""

import json
import re
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from scripts.testbed import machines as testbed
from scripts.testbed.machines import ROOT
from scripts.testbed.s3 import NO_CLOUD, SECRET

pytestmark = pytest.mark.slow
ENDPOINT = {"AWS_ENDPOINT_URL": "http://10.99.0.1:9000"}
JOB = {"group-size": 32, "batch-tokens": 128, "samples": 8, "segments": 2, "threads": 1}
MODEL = {"layers": 12, "hidden_size": 256, "intermediate_size": 512}
READ = """
import sys, boto3
print(boto3.client("s3").get_object(Bucket="bucket", Key=sys.argv[1])["Body"].read().decode())
"""


@pytest.fixture(scope="module")
def site(tiny, rows_file, tmp_path_factory):
    """The bucket's machine, two clusters of two nodes, and the puts that the bucket has seen."""
    if reason := testbed.unavailable():
        pytest.skip(reason)
    files, mishaps = tmp_path_factory.mktemp("bucket"), tmp_path_factory.mktemp("mishaps")
    shutil.copytree(tiny(**MODEL), files / "model")
    shutil.copy(rows_file, files / "rows.jsonl")
    (mishaps / "pause").write_text("0.05")
    with testbed.machines(5, hidden=[files, tiny(**MODEL)]) as (store, *nodes):
        server = store.start("python", "-m", "scripts.testbed.s3", store.address, 9000, files)
        assert server.stdout.readline() == "serving\n"
        puts = []
        threading.Thread(target=lambda: puts.extend(server.stdout), daemon=True).start()
        path = f"{ROOT / 'tests/support/mishaps'}:{ROOT}"
        for node in nodes:  # only a driver gets the keys
            nowhere = {name: value for name, value in NO_CLOUD.items() if "METADATA" in name}
            node.environment |= nowhere | {"PYTHONPATH": path, "MISHAPS_FOLDER": str(mishaps)}
        yield store, nodes, puts


def start_cluster(head, other):
    head.start_ray("--head", "--port", 6379, "--include-dashboard", "false")
    other.start_ray("--address", f"{head.address}:6379")


def start_job(head, out, *more):
    flags = [f"--{name}={value}" for name, value in JOB.items()]
    places = (
        "s3://bucket/model",
        "--data",
        "s3://bucket/rows.jsonl",
        "--out",
        f"s3://bucket/{out}",
    )
    command = ("python", "-m", "orchestrator", "quantize", *places, "--no-shuffle", *flags)
    return head.start(*command, "--workers=2", "--address=auto", *more, **NO_CLOUD | ENDPOINT)


def local_bytes(node):
    """Of all that the run has on a node's only writable disk."""
    total = 0
    for folder in Path(f"/proc/{node.pid}/root{node.environment['TMPDIR']}").glob("shardline-*"):
        with suppress(OSError):
            total += sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return total


def until(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.02)


def test_a_new_cluster_goes_on_and_a_late_worker_does_no_harm(site, run, tiny):
    store, (*first, head, other), puts = site
    expected = run(tiny(**MODEL), segments=2, batch_tokens=128)[1]
    peaks = []

    def shards():
        return [path for path in puts if re.search(r"/model-\d+-", path)]

    def has_put(count, nodes):
        peaks.append(max(map(local_bytes, nodes)))
        return len(shards()) >= count

    start_cluster(*first)
    driver = start_job(first[0], "w4")
    until(lambda: has_put(5, first), driver)
    for node in first:
        node.close()  # with all of its processes and files
    said = driver.communicate()[0]
    committed = said.count("quantized block")
    block = expected["source_bytes"] / MODEL["layers"]
    assert committed >= 2 and block < max(peaks) < 3 * block

    start_cluster(head, other)
    before = len(shards())
    driver = start_job(head, "w4", "--hang-timeout=4")
    until(lambda: has_put(before + 1, (head, other)), driver)
    frozen = psutil.Process(other.pid).children(recursive=True)
    for process in frozen:
        process.suspend()
    more = driver.communicate()[0]
    for process in frozen:
        process.resume()
    assert driver.returncode == 0 and "restart 1: worker 1" in more, more
    assert SECRET not in said + more and max(peaks) < 3 * block

    keys = NO_CLOUD | ENDPOINT
    status, checked = head.run("python", "-m", "orchestrator", "verify", "s3://bucket/w4", **keys)
    assert status == 0 and "checksums match" in checked, checked
    report = json.loads(store.require("python", "-c", READ, "w4/shardline-report.json", **keys))
    ours, theirs = ([each["sha256"] for each in r["shards"]] for r in (report, expected))
    assert ours == theirs and report["resumed_blocks"] >= committed
    assert {kind for each in report["workers"] for kind in each["source_bytes"]} == {"bucket"}

    command = ("python", "-m", "orchestrator", "doctor", "--address=auto", "--out=s3://bucket/w8")
    assert "bucket    works" in head.run(*command, "--wait=30", **keys)[1]
