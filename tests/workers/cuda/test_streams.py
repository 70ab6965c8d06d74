"""Counting the compute stream's stalls from several threads, on stand-ins for CUDA's events."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import torch

from workers.cuda.device import CudaStreams


def test_two_threads_count_one_stall_once(monkeypatch):
    both = threading.Barrier(2)
    has_ended = False

    def query():
        if has_ended:  # unless a lock keeps one out, both threads now hold the same stall
            with suppress(threading.BrokenBarrierError):
                both.wait(0.5)
        return has_ended

    event = SimpleNamespace(query=query, elapsed_time=lambda _: 250)
    stream = SimpleNamespace(record_event=lambda _: event, wait_event=lambda _: None)
    for name in ("Stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, lambda _: stream)
    monkeypatch.setattr(torch.cuda, "Event", SimpleNamespace)
    streams = CudaStreams(torch.device("cuda", 0))
    streams.wait("compute", event, "activations")
    has_ended = True
    with ThreadPoolExecutor(2) as pool:
        counts = [pool.submit(streams.stalled_seconds) for _ in range(2)]
    assert [each.result() for each in counts] == [{"activations": 0.25}] * 2
