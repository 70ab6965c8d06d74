"""The whole command as a process of its own, with the Ray cluster that it starts."""

import ipaddress
import os
import signal
import time
from contextlib import suppress

import psutil
import pytest

from orchestrator import verify

# Loaded by every Python process of the run. It records an outside contact, and prevents it.
GUARD = """
import os, sys

def audit(event, args):
    if event in ("socket.connect", "socket.sendto"):
        host = args[1][0] if isinstance(args[1], tuple) else None
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    if host not in (None, "", "localhost", "::1") and not str(host).startswith("127."):
        with open(os.environ["CONTACTS"], "a") as log:
            print(event, host, sys.orig_argv[:3], file=log)
        raise OSError("not on loopback")

sys.addaudithook(audit)
with open(os.environ["GUARDED"], "a") as log:
    print(os.getpid(), file=log)
"""


class Command:
    def __init__(self, python, folder, *args):
        (folder / "guard").mkdir(exist_ok=True)
        (folder / "guard/sitecustomize.py").write_text(GUARD)
        self.contacts, self.guarded = folder / "contacts", folder / "guarded"
        # The product must make its own settings, so none may be inherited.
        env = dict.fromkeys(name for name in os.environ if name.startswith(("RAY_", "GLOO_")))
        env |= {"PYTHONPATH": str(folder / "guard")}
        env |= {"CONTACTS": str(self.contacts), "GUARDED": str(self.guarded)}
        self.driver = python("-m", "orchestrator", "quantize", *args, env=env, cold=True)
        self.seen, self.addresses = set(), set()

    def watchdog(self, until):
        deadline = time.monotonic() + 300
        while not until():
            assert time.monotonic() < deadline
            with suppress(psutil.Error):
                for process in psutil.Process(self.driver.pid).children(recursive=True):
                    self.seen.add(process)
                    for each in process.net_connections("inet"):
                        self.addresses |= {end.ip for end in (each.laddr, each.raddr) if end}
            time.sleep(0.2)

    def finish(self):
        self.watchdog(until=lambda: self.driver.poll() is not None)
        return self.driver.returncode, self.driver.communicate()[1]

    def survivors(self):
        found = []
        for process in self.seen:
            with suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process.cmdline())
        return found

    def actors(self):
        return [
            p for p in self.seen if p.is_running() and p.cmdline()[0].startswith("ray::WorkerActor")
        ]


def is_loopback(address):
    parsed = ipaddress.ip_address(address)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


@pytest.fixture
def start(python, tiny, rows_file, tmp_path):
    job = (tiny(layers=40), "--data", rows_file, "--out", tmp_path / "out", "--group-size", 32)
    return lambda *more: Command(python, tmp_path, *job, "--batch-tokens", 64, *more)


@pytest.mark.slow
def test_ray_stays_on_loopback_and_leaves_nothing(start, tmp_path):
    command = start("--workers", 2, "--schedule", "pipeline")
    status, said = command.finish()
    assert status == 0, said
    assert verify(tmp_path / "out")["quantized"] == 280
    assert len(command.guarded.read_text().split()) >= 3
    assert not command.contacts.exists(), command.contacts.read_text()
    assert command.addresses and all(map(is_loopback, command.addresses)), command.addresses
    assert len(command.seen) >= 4 and not command.survivors()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["Ctrl-C", "a dead worker"])
def test_a_stopped_run_leaves_no_process_and_resumes(start, run, tiny, rows_file, tmp_path, fault):
    command, journal = (
        start("--workers", 2, "--max-restarts", 0),
        tmp_path / "out.partial/.shardline/journal.jsonl",
    )
    command.watchdog(until=lambda: journal.exists() and journal.read_text().count("\n") > 1)
    if fault == "Ctrl-C":
        os.killpg(command.driver.pid, signal.SIGINT)  # the group is the command's own
    else:
        command.actors()[0].kill()
    status, said = command.finish()
    assert status == 1 and ("interrupted" if fault == "Ctrl-C" else "worker") in said
    assert not command.survivors() and not (tmp_path / "out").exists()
    _, report = run(tiny(layers=40), tmp_path / "out", rows_file, no_shuffle=False)
    assert report["resumed_blocks"] > 0 and report["status"] == "complete"


def test_one_worker_does_not_import_ray(python, tiny, tmp_path):
    code = "import orchestrator as o, sys; o.quantize(*sys.argv[1:], method='rtn', group_size=32)"
    code += "; print('ray' in sys.modules)"
    process = python("-c", code, tiny(), tmp_path / "out", cold=True)
    assert process.communicate()[0] == "False\n"
