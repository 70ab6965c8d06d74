from collections import Counter
from itertools import pairwise
from types import SimpleNamespace

import pytest

from workers.runtime import timeline
from workers.runtime.timeline import MAX_SPANS, Timeline


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, time=lambda: 1000.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(timeline, "time", clock)
    return clock


def test_an_inner_phase_splits_the_outer_one(clock):
    line = Timeline()
    with line.phase("forward"):
        clock.now += 1
        with line.phase("load"):
            clock.now += 2
        clock.now += 3
        spans = line.spans()
    assert spans == [["forward", 1000, 1001], ["load", 1001, 1003], ["forward", 1003, 1006]]


def test_a_long_run_has_few_spans_that_keep_each_phase_s_time_and_place(clock):
    line = Timeline()
    for phases in (("forward", "statistics"), ("solve", "write")):
        for _ in range(5000):
            for name, seconds in zip(phases, (0.9, 0.1), strict=True):
                with line.phase(name):
                    clock.now += seconds
            clock.now += 0.2
    spans, seconds = line.spans(), Counter()
    for name, start, end in spans:
        seconds[name] += end - start
    assert MAX_SPANS // 4 < len(spans) <= MAX_SPANS
    assert seconds == pytest.approx(line.seconds, rel=1e-3)
    assert all(before[2] <= after[1] + 1e-3 for before, after in pairwise(spans))
    first_solve = next(start for name, start, _ in spans if name == "solve")
    assert first_solve == pytest.approx(7000, abs=200)
