"""The NCCL link and its probe, on streams and a process group that note what is asked of them."""

import os
import queue
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from itertools import permutations
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist

from workers.comm import channel
from workers.cuda.nccl import Nccl, configure

GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    def entry(address, family=socket.AF_INET):
        return SimpleNamespace(address=address, family=family)

    interfaces = {
        "eth10": [entry("02:00:00:00:00:01", psutil.AF_LINK), entry("192.0.2.10")],
        "eth1": [entry("192.0.2.1"), entry("2001:db8::1", socket.AF_INET6)],
        "lo": [entry("127.0.0.1")],
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    others = {name: value for name, value in os.environ.items() if "NCCL" not in name}
    monkeypatch.setattr(os, "environ", others | {"NCCL_CONF_FILE": str(tmp_path / "nccl.conf")})


@pytest.mark.parametrize(
    ("host", "interface", "family"),
    [
        ("127.0.0.1", "=lo", "AF_INET"),
        ("127.0.0.3", "=lo", "AF_INET"),
        ("192.0.2.1", "=eth1", "AF_INET"),
        ("2001:db8::1", "=eth1", "AF_INET6"),
    ],
)
def test_nccl_listens_only_where_the_worker_does(host, interface, family):
    configure(host)
    assert os.environ["NCCL_SOCKET_IFNAME"] == interface
    assert os.environ["NCCL_SOCKET_FAMILY"] == family
    assert os.environ["NCCL_RAS_ENABLE"] == os.environ["NCCL_RUNTIME_CONNECT"] == "0"


def test_the_users_settings_stand(tmp_path):
    os.environ["NCCL_SOCKET_IFNAME"] = "ib"
    (tmp_path / "nccl.conf").write_text("NCCL_RAS_ENABLE=1\n")
    configure("192.0.2.99")
    assert os.environ["NCCL_SOCKET_IFNAME"] == "ib"
    assert not {"NCCL_SOCKET_FAMILY", "NCCL_RAS_ENABLE"} & set(os.environ)


def test_an_address_of_no_interface_is_refused():
    with pytest.raises(RuntimeError, match=r"192\.0\.2\.99; set NCCL_SOCKET_IFNAME"):
        configure("192.0.2.99")


@pytest.fixture
def calls(monkeypatch):
    """What was asked of CUDA and NCCL, each with the stream that it concerned."""
    noted = []
    thread = threading.local()

    class Stream:
        def __init__(self, _, name="side"):
            self.name = name

        def wait_stream(self, other):
            noted.append((f"waits for {other.name}", self.name))

        def record_event(self, _):
            return SimpleNamespace(synchronize=lambda: noted.append(("host waits", self.name)))

    def current(_=None):
        return getattr(thread, "stream", Stream(GPU, "compute"))

    @contextmanager
    def on(stream):
        before = current()
        thread.stream = stream
        yield
        thread.stream = before

    class Group:
        Options = SimpleNamespace

        def __init__(self, *_):
            noted.append(("interface", os.environ["NCCL_SOCKET_IFNAME"]))

        def __getattr__(self, name):
            def start(*_):
                noted.append((name, current().name))
                return SimpleNamespace(wait=lambda: noted.append(("wait", current().name)))

            return start

    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "Event", SimpleNamespace)
    monkeypatch.setattr(torch.cuda, "current_stream", current)
    monkeypatch.setattr(torch.cuda, "stream", on)
    monkeypatch.setattr(dist, "ProcessGroupNCCL", Group, raising=False)
    return noted


def nccl():
    return Nccl(dist.HashStore(), 0, 2, GPU, timedelta(seconds=1), "127.0.0.1")


@pytest.mark.parametrize(
    ("method", "peer", "operation"),
    [
        ("send", 1, "send"),
        ("receive", 1, "recv"),
        ("broadcast", 1, "broadcast"),
        ("reduce", 0, "reduce"),
        ("reduce", None, "allreduce"),
    ],
)
def test_a_transfer_follows_compute_and_never_holds_it_up(calls, method, peer, operation):
    link = nccl()
    link.follow()
    with ThreadPoolExecutor(1) as another_thread:
        for _ in range(2):
            another_thread.submit(getattr(link, method), torch.ones(1), peer).result()
    link.finish()
    steps = ["waits for compute", operation, "wait", operation, "wait", "host waits"]
    assert calls == [("interface", "=lo"), *((step, "side") for step in steps)]


def test_the_probe_keeps_off_the_compute_stream(calls, monkeypatch):
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda length, device: empty(length))
    assert channel.probe(nccl, 0, 2, 64) == "it gave wrong values"  # this group moves nothing
    assert {"send", "recv", "broadcast", "reduce", "allreduce"} < {name for name, _ in calls}
    assert not [call for call in calls if "compute" in " ".join(call) and call[0] != "abort"]


class Wired:
    """A link over queues. `broken` names a kind of transfer that delivers nothing."""

    device = torch.device("cpu")

    def __init__(self, wires, rank, size, broken):
        self.wires = wires
        self.rank = rank
        self.peers = [peer for peer in range(size) if peer != rank]
        self.broken = broken

    def connect(self):
        pass

    follow = finish = abort = connect

    def send(self, tensor, to, kind="pair"):
        self.wires[kind, self.rank, to].put(tensor.clone())

    def receive(self, tensor, sender, kind="pair"):
        arrived = self.wires[kind, sender, self.rank].get(timeout=20)
        return tensor if kind == self.broken else tensor.copy_(arrived)

    def broadcast(self, tensor, root):
        if self.rank != root:
            self.receive(tensor, root, "broadcast")
        for peer in self.peers if self.rank == root else ():
            self.send(tensor, peer, "broadcast")

    def reduce(self, tensor, root):
        kind = "allreduce" if root is None else "reduce"
        for peer in self.peers:
            self.send(tensor, peer, kind)
        parts = [self.receive(torch.zeros_like(tensor), peer, kind) for peer in self.peers]
        if root in (None, self.rank):
            tensor += sum(parts)


@pytest.mark.parametrize("broken", [None, "pair", "broadcast", "reduce", "allreduce"])
def test_the_probe_connects_all_pairs_and_tries_each_kind_of_transfer(broken):
    size = 4
    kinds = ("pair", "broadcast", "reduce", "allreduce")
    pairs = set(permutations(range(size), 2))
    wires = {(kind, *pair): queue.Queue() for kind in kinds for pair in pairs}

    def probe(rank):
        return channel.probe(lambda: Wired(wires, rank, size, broken), rank, size, 256)

    with ThreadPoolExecutor(size) as pool:
        failures = {each for each in pool.map(probe, range(size)) if isinstance(each, str)}
    assert failures == ({"it gave wrong values"} if broken else set())
    assert all(wires["pair", *pair].unfinished_tasks == 1 for pair in pairs)
