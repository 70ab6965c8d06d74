import socket

import pytest

from orchestrator import InputError, quantize
from orchestrator.cluster.health import Watchdog
from orchestrator.cluster.placement import Node, ResourceRequest, place_workers, shortage


def node(name, cpus, gpus=0, **more):
    return Node(id=name, host=name, cpus=cpus, gpus=gpus, all_cpus=cpus, all_gpus=gpus, **more)


HEAD = node("head", 4, is_drivers=True)


@pytest.mark.parametrize(
    ("nodes", "asked", "slots", "threads"),
    [
        ([HEAD, node("b", 32, 2), node("a", 16, 2)], (None, None, True), "a a b b", 8),
        ([HEAD, node("a", 16, 4), node("b", 16, 4)], (4, None, True), "a a a a", 4),
        ([HEAD, node("a", 16, 1), node("b", 16, 4)], (5, 2, True), "b b b b a", 2),
        ([node("a", 4), HEAD], (2, None, False), "head a", 4),
        ([node("a", 4), HEAD], (6, 1, False), "head head head head a a", 1),
        ([node("a", 4), HEAD], (None, None, False), "head", 4),
    ],
)
def test_neighbours_share_a_node(nodes, asked, slots, threads):
    placement = place_workers(
        nodes, ResourceRequest(workers=asked[0], threads=asked[1], gpus=asked[2])
    )
    assert (" ".join(each.id for each in placement.nodes), placement.threads) == (slots, threads)


def test_what_is_lacking_is_counted():
    nodes, request = [HEAD, node("a", 16, 2)], ResourceRequest(workers=8, threads=2, gpus=True)
    assert place_workers(nodes, request) is None
    assert "need 8 GPUs and 16 CPUs" in shortage(nodes, request)
    assert "2 of 2 GPUs and 20 of 20 CPUs free: room for 2" in shortage(nodes, request)


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("ray://127.0.0.1:1", "ray job submit"),
        ("head", "HOST:PORT"),
        (None, "no Ray cluster answers"),
    ],
)
def test_a_wrong_address_is_refused(tiny, tmp_path, monkeypatch, address, message):
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    with socket.socket() as closed, pytest.raises(InputError, match=message):
        closed.bind(("127.0.0.1", 0))
        address = address or f"127.0.0.1:{closed.getsockname()[1]}"
        quantize(tiny(), tmp_path / "out", method="rtn", address=address)
    assert not list(tmp_path.iterdir())


def verdicts(seconds, beats, step=1):
    now = [0]
    watchdog = Watchdog(10, clock=lambda: now[0])
    watchdog.beat(0, True), watchdog.beat(1, True)
    for _ in range(seconds):
        now[0] += step
        for rank, advancing in beats.items():
            watchdog.beat(rank, advancing)
        if verdict := watchdog.verdict(busy=[0, 1]):
            return verdict
    return None


def test_the_watchdog_tells_slow_from_frozen_from_stalled():
    assert verdicts(100, {0: True, 1: False}) is None
    assert verdicts(12, {0: False}) == (1, "no heartbeat for 10 s")
    assert verdicts(12, {0: False, 1: False}) == (None, "none has advanced for 10 s")
    assert verdicts(2, {}, step=3600) is None  # the driver itself was paused
