"""Machines made of namespaces, on one switch and with no route anywhere else."""

import os
import secrets
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
_SPACES = ("--net", "--mount", "--pid", "--uts")
# Without this file, Ray asks the cloud metadata addresses where it runs.
_BOOT = """
mount -t tmpfs tmpfs /run && mkdir /run/home /run/tmp && ip link set lo up && hostname "$0" &&
echo '{}' >/run/home/ray_bootstrap_config.yaml && for each in "$@"; do mount -t tmpfs tmpfs "$each"
done && echo up && read -r
"""


def unavailable() -> str | None:
    """Why such machines cannot be made here, if they cannot."""
    if os.geteuid() != 0:
        return "making namespaces needs root"
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        return f"{' and '.join(missing)} is not installed"
    probe = subprocess.run(["unshare", *_SPACES, "--fork", "--mount-proc", "true"], check=False)
    return "this container may not make namespaces" if probe.returncode else None


class Machine:
    """All its processes end when it is closed, or when this process does."""

    def __init__(self, name: str, address: str, token: str, hidden: list[Path]) -> None:
        self.address = address
        command = ["unshare", *_SPACES, "--kill-child", "--mount-proc", "bash", "-c", _BOOT, name]
        self._outer = subprocess.Popen(
            [*command, *hidden], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        assert self._outer.stdout is not None
        if self._outer.stdout.readline() != "up\n":
            raise RuntimeError(f"the machine {name} did not come up")
        self.pid = psutil.Process(self._outer.pid).children()[0].pid
        self.environment = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": "/run/home",
            "TMPDIR": "/run/tmp",
            "RAY_TMPDIR": "/run/tmp",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": token,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_worker_niceness": "0",
            "RAY_enable_metrics_collection": "0",
            "RAY_enable_worker_prestart": "0",
        }

    def start(self, *command: object, cwd: Path = ROOT, **env: str) -> subprocess.Popen[str]:
        entering = ["nsenter", "--target", self.pid, *_SPACES, "env", "-C", cwd]
        return subprocess.Popen(
            list(map(str, (*entering, *command))),
            env=self.environment | env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *command: object, cwd: Path = ROOT, **env: str) -> tuple[int, str]:
        process = self.start(*command, cwd=cwd, **env)
        said = process.communicate(timeout=400)[0]
        return process.returncode, said

    def require(self, *command: object, **env: str) -> str:
        status, said = self.run(*command, cwd=Path("/"), **env)
        if status:
            raise RuntimeError(f"{command} failed:\n{said}")
        return said

    def start_ray(self, *flags: object) -> None:
        # Counting TPUs would ask a metadata address.
        common = ("--node-ip-address", self.address, "--num-cpus", 1, "--resources", '{"TPU": 0}')
        quietly = '"$@" >/run/ray.log 2>&1 || { cat /run/ray.log; false; }'
        size = ("--object-store-memory", 100 << 20)
        self.require("bash", "-c", quietly, "-", "ray", "start", *common, *size, *flags)

    def traffic(self) -> tuple[int, int]:
        """The bytes that its interface has received and sent."""
        lines = Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()
        counts = next(line.partition(":")[2].split() for line in lines if "eth0:" in line)
        return int(counts[0]), int(counts[8])

    def throttle(self, bytes_per_s: int) -> None:
        """Limit what it sends."""
        limit = f"tc qdisc replace dev eth0 root tbf rate {bytes_per_s}bps burst 256k latency 1s"
        self.require(*limit.split())

    def close(self) -> None:
        self._outer.kill()
        self._outer.wait()


@contextmanager
def machines(count: int, hidden: list[Path]) -> Iterator[list[Machine]]:
    """All but the first see empty folders in place of `hidden`. The switch is in the first."""
    token = secrets.token_hex(32)
    hosts = {f"node{at}": f"10.99.0.{at}" for at in range(1, count + 1)}
    names = "".join(f"{address} {name}\n" for name, address in hosts.items())
    with ExitStack() as stack:
        made: list[Machine] = []
        for name, address in hosts.items():
            machine = Machine(name, address, token, hidden if made else [])
            made.append(stack.enter_context(closing(machine)))
        first, *others = made
        first.require(*"ip link add eth0 type bridge".split())  # noqa: SIM905
        for at, other in enumerate(others):
            cable = f"ip link add port{at} type veth peer name eth0 netns {other.pid}".split()
            subprocess.run(["nsenter", "--target", str(first.pid), "--net", *cable], check=True)
            first.require("ip", "link", "set", f"port{at}", "master", "eth0", "up")
        for machine in made:
            machine.require("ip", "address", "add", f"{machine.address}/24", "dev", "eth0")
            machine.require("ip", "link", "set", "eth0", "up")
            script = 'printf "$0" >/run/hosts && mount --bind /run/hosts /etc/hosts'
            machine.require("bash", "-c", script, f"127.0.0.1 localhost\n{names}")
        yield made
