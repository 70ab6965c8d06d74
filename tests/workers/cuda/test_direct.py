"""Channels on real gloo, with a link beside it that keeps NCCL's worst blocking rules."""

import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist

from workers.comm.channel import Channel
from workers.comm.group import Group
from workers.errors import WorkerLost
from workers.runtime.timeline import Timeline

CPU = torch.device("cpu")
PIECE_BYTES = 1 << 16


class Fabric:
    """A GPU runs one transfer at a time, and a transfer ends only when both sides are in it."""

    def __init__(self, size, timeout=20, lag=0.002):
        self.lag = lag
        self.size, self.timeout, self.moved = size, timeout, 0
        self.gpus, self.wires = [threading.Lock() for _ in range(size)], {}
        self.rendezvous = defaultdict(lambda: threading.Barrier(2))
        self.everyone, self.lock = threading.Barrier(size), threading.Lock()

    def meet(self, pair):
        with self.lock:
            barrier = self.rendezvous[pair]
        barrier.wait(self.timeout)


class Transfers:
    """Each call returns when its transfer is over."""

    device = CPU

    def __init__(self, fabric, rank):
        self.fabric, self.rank = fabric, rank

    def connect(self):
        self.fabric.everyone.wait(self.fabric.timeout)

    def send(self, tensor, to):
        with self.fabric.gpus[self.rank]:
            self.fabric.wires[self.rank, to] = tensor
            self.fabric.meet((self.rank, to)), self.fabric.meet((self.rank, to))
            self.fabric.moved += 1

    def receive(self, tensor, sender):
        time.sleep(self.fabric.lag)  # so that a send of its own would take the GPU first
        with self.fabric.gpus[self.rank]:
            self.fabric.meet((sender, self.rank))
            tensor.copy_(self.fabric.wires[sender, self.rank])
            self.fabric.meet((sender, self.rank))

    def reduce(self, tensor, root):
        with self.fabric.gpus[self.rank]:
            self.fabric.wires[self.rank] = tensor.clone()
            self.connect()
            tensor.copy_(sum(self.fabric.wires[rank] for rank in range(self.fabric.size)))
            self.connect()

    def broadcast(self, tensor, root):
        Transfers.reduce(self, tensor.mul_(self.rank == root), None)


class Link:
    """Queues transfers as on a stream, which is as late as can be: they run in `finish`."""

    device = CPU

    def __init__(self, fabric, rank, transfers=Transfers):
        self.transfers, self.queued, self.waits = transfers(fabric, rank), [], 0
        self.connect = self.transfers.connect

    def __getattr__(self, name):
        return lambda *args: self.queued.append(partial(getattr(self.transfers, name), *args))

    def finish(self):
        queued, self.queued = self.queued, []
        self.waits += 1
        for transfer in queued:
            transfer()

    def follow(self):
        pass

    abort = follow


@pytest.fixture
def on_each(monkeypatch):
    monkeypatch.setattr("workers.comm.channel.PIECE_BYTES", PIECE_BYTES)

    def start(fabric, work, transfers=Transfers):
        store = dist.HashStore()

        def one(rank):
            channel = Channel(rank, fabric.size, store, "127.0.0.1", "test")
            return channel.use_link(partial(Link, fabric, rank, transfers)), work(channel)

        with ThreadPoolExecutor(fabric.size) as pool:
            return list(pool.map(one, range(fabric.size)))

    return start


def large(value):
    return torch.full((40_000,), float(value))


def ring(channel, count=12):
    """As under `pipeline`: a thread always receives, while another sends."""
    rank, size = channel.rank, channel.size
    with ThreadPoolExecutor(1) as listener:
        heard = [listener.submit(channel.receive, (rank - 1) % size) for _ in range(count)]
        for number in range(count):
            channel.send({"x": large(100 * rank + number)}, (rank + 1) % size)
    return [int(each.result().deserialize()["x"].mean()) for each in heard]


@pytest.mark.parametrize("size", [2, 3, 5])
def test_a_full_ring_does_not_deadlock(on_each, size):
    fabric = Fabric(size)
    for rank, (obstacle, heard) in enumerate(on_each(fabric, ring)):
        assert (obstacle, heard) == (None, [100 * ((rank - 1) % size) + n for n in range(12)])
    assert fabric.moved == size * (size - 1 + 12)


def test_without_the_turns_it_does(on_each, monkeypatch):
    monkeypatch.setattr(Channel, "_turn", lambda *_: nullcontext())
    with pytest.raises(WorkerLost, match="BrokenBarrier"):
        on_each(Fabric(2, timeout=1, lag=0.2), partial(ring, count=1))


@pytest.mark.parametrize("size", [2, 3, 5])
def test_all_to_all_with_large_and_small_values(on_each, size):
    def work(channel):
        rank, everyone = channel.rank, list(range(size))
        outgoing = {to: large(10 * rank + to)[: 9 if (rank + to) % 3 else None] for to in everyone}
        arrived = channel.exchange(outgoing, everyone)
        channel.reduce(total := large(rank), everyone)
        shared = Group(channel, CPU, Timeline()).all_gather(large(7) if rank == 1 else None, [1])
        channel.broadcast(copy := large(rank + 3), 1)
        shared.append(copy)
        return [
            int(each.mean())
            for each in (*(f.deserialize() for f in arrived.values()), total, *shared)
        ]

    for rank, (_, got) in enumerate(on_each(Fabric(size), work)):
        assert got == [*range(rank, 10 * size, 10), sum(range(size)), 7, 4]


def swap(channel, value):
    """Send the value to every other worker, and give what the next one sent."""
    others = [rank for rank in range(channel.size) if rank != channel.rank]
    arrived = channel.exchange(dict.fromkeys(others, value), others)
    return arrived[(channel.rank + 1) % channel.size].deserialize()


def test_without_the_common_order_an_exchange_deadlocks(on_each, monkeypatch):
    def work(channel):  # only now, as the probe would deadlock too, and the link be dropped
        monkeypatch.setattr("workers.comm.channel.in_common_order", list)
        swap(channel, large(1))

    with pytest.raises(WorkerLost, match="BrokenBarrier"):
        on_each(Fabric(2, timeout=1), work)


@pytest.mark.parametrize("waits", [True, False])
def test_the_host_waits_once_for_all_the_pieces_of_a_call(on_each, waits):
    def work(channel):
        link, before = channel._link, channel._link.waits
        if not waits:
            link.finish = lambda: None
        channel.reduce(total := large(1), [0, 1, 2])
        channel.broadcast(copy := large(channel.rank), 2)
        right = [total.equal(large(3)), copy.equal(large(2))]
        right.append(swap(channel, large(channel.rank)).equal(large((channel.rank + 1) % 3)))
        return link.waits - before, right

    _, (count, right) = on_each(Fabric(3), work)[0]
    assert (count, right[:2]) == (3 * waits, [waits] * 2)
    assert right[2] or not waits


def test_a_values_small_tensors_share_one_transfer(on_each, monkeypatch):
    monkeypatch.setattr("workers.comm.channel.JOINED_BYTES", 1000)

    def value(rank):
        small = [
            torch.tensor([True, False, rank]).bool(),
            torch.arange(5 + rank),
            torch.tensor(0.5),
        ]
        return [*small, torch.zeros(0, 3), large(rank), torch.ones(3, 5).bfloat16().T]

    results = on_each(fabric := Fabric(2), lambda channel: swap(channel, value(channel.rank)))
    for rank, (_, got) in enumerate(results):
        torch.testing.assert_close(got, value(1 - rank), rtol=0, atol=0)
        assert all(each.untyped_storage().nbytes() == each.nbytes for each in got)
    assert fabric.moved == 2 * 3  # each way: the probe, the small ones and the large one


@pytest.mark.parametrize("fault", ["raises", "hangs on large messages", "is wrong"])
def test_a_link_that_fails_on_one_worker_is_dropped_by_all(on_each, monkeypatch, fault):
    class Faulty(Transfers):
        def reduce(self, tensor, root):
            super().reduce(tensor, root)
            if self.rank == 1 and root is None and fault == "raises":
                raise RuntimeError("unhandled system error")
            if self.rank == 1 and root is None and tensor.nbytes >= PIECE_BYTES:
                tensor.add_(1) if fault == "is wrong" else threading.Event().wait(3)

    monkeypatch.setattr("workers.comm.channel.PROBE_S", 1.5)
    said = {"raises": "system error", "is wrong": "wrong values"}.get(fault, "did not answer")
    results = on_each(fabric := Fabric(2), lambda each: (each.is_direct, ring(each, 1)), Faulty)
    assert all(said in obstacle for obstacle, _ in results) and fabric.moved == 2
    assert [result for _, result in results] == [(False, [100]), (False, [0])]
