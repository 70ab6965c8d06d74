"""The pool of pinned buffers and its cap, with a stand-in for the two CUDA calls."""

import gc
import random
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakSet

import psutil
import pytest
import torch

from tests.support.late_device import LateStreams
from workers.runtime import pinning
from workers.runtime.copies import Copier
from workers.runtime.machine import total_host_bytes
from workers.runtime.pinned_pool import HostPool
from workers.runtime.pinning import Pinner, host_slab
from workers.runtime.tensors import TensorInfo

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


class Driver(Pinner):
    def __init__(self, cap=None, works=True):
        super().__init__(cap)
        self.works = works
        self.registered = {}
        self.history = []

    def faulted_in(self, slab):
        return slab  # so that gigabytes of slabs take no memory

    def register(self, address, nbytes):
        if self.works:
            self.registered[address] = nbytes
            self.history.append(nbytes)
        return self.works

    def unregister(self, address):
        del self.registered[address]


def of(nbytes):
    return TensorInfo((int(nbytes),), torch.uint8)


def mixed_lifetimes(take, varied, unit):
    """`unit` is a micro-batch's hidden state. Yields after each block."""
    activations = [take(unit) for _ in range(32)]
    results = deque(maxlen=48)  # they are written beside the next block
    while True:
        pages = []
        for at in range(len(activations)):
            pages += [take(varied(unit / 2)), take(varied(unit / 256))]
            activations[at] = take(unit)
        for _ in range(8):
            gathered = [take(varied(unit * 2)) for _ in range(2)]
            results.extend(take(unit / share) for share in (4, 8, 128))
            del gathered
        yield


def tokens_by_expert(take, varied, unit):
    while True:
        tokens = [take(varied(unit / 2)) for _ in range(64)]
        del tokens
        yield


def a_few_large_batches(take, varied, unit):
    batches = deque(maxlen=3)
    while True:
        batches.extend(take(varied(8 * unit)) for _ in range(4))
        yield


def sixty_blocks(job, unit, seed):
    """The pinner, and the bytes that it registered during the last thirty blocks."""
    copier = Copier(LateStreams({}), Driver(1024 * unit))
    generator = random.Random(seed)
    blocks = job(lambda n: copier.buffer(of(n)), lambda n: n * generator.uniform(0.8, 1.2), unit)
    registered = [sum(copier.pinner.history) for _ in zip(range(60), blocks, strict=False)]
    return copier.pinner, registered[-1] - registered[29]


@pytest.mark.parametrize("unit", [16 * KIB, 128 * MIB])  # pages that are not touched cost nothing
@pytest.mark.parametrize("job", [mixed_lifetimes, tokens_by_expert, a_few_large_batches])
@pytest.mark.parametrize("seed", range(2))
def test_pinned_bytes_follow_the_live_peak_when_routing_varies(job, unit, seed):
    pinner, late = sixty_blocks(job, unit, seed)
    assert 24 * unit < pinner.peak_live_bytes <= pinner.peak_pinned_bytes
    assert pinner.peak_pinned_bytes <= 1.25 * pinner.peak_live_bytes
    assert pinner.pageable_bytes == 0
    assert late < 0.6 * pinner.peak_live_bytes


def test_neighbouring_holes_are_joined():
    pool = HostPool(pinner := Driver(GIB))
    pool.buffer(of(3 * MIB))
    thirds = [pool.buffer(of(MIB)) for _ in range(3)]
    for at in (0, 2, 1):
        thirds[at] = None
    pool.buffer(of(3 * MIB))
    assert pinner.history == [3 * MIB]


def test_idle_slabs_make_way_for_a_larger_one_and_go_when_trimmed():
    pool = HostPool(pinner := Driver(GIB))
    for megabytes in range(1, 40):
        pool.buffer(of(megabytes * MIB))
    assert pinner.peak_pinned_bytes <= 1.25 * 39 * MIB
    kept = pool.buffer(of(KIB))
    pool.trim()
    assert len(pinner.registered) == 1
    del kept
    pool.trim()
    assert not pinner.registered and pinner.pinned_bytes == pinner.live_bytes == 0


def test_a_buffer_is_reused_only_when_no_tensor_is_left_in_it():
    pool = HostPool(None)
    infos = [TensorInfo((8192,), torch.float32)] * 2
    kept = pool.stage(infos)[1].fill_(1)[:10]
    pool.stage(infos)[1].fill_(2)
    peak = pool.peak_bytes
    pool.stage(infos)[1].fill_(3)
    assert kept.tolist() == [1] * 10 and pool.peak_bytes == peak


@pytest.mark.parametrize("pinned", [False, True])
def test_a_frugal_pool_keeps_no_large_slab_for_a_small_buffer(pinned):
    pool = HostPool(Driver(GIB) if pinned else None)
    pool.frugal = True
    in_transit = deque(maxlen=1)
    for megabytes in [16, 4, 4, 4, 4, 4, 4] * 3:  # a tied embedding, and the blocks
        in_transit.append(pool.buffer(of(megabytes * MIB)))
    assert pool.peak_bytes == 20 * MIB


def test_threads_never_get_the_same_room():
    pool = HostPool(pinner := Driver(GIB))
    shared = deque()

    def work(number):
        generator = random.Random(number)
        for _ in range(300):
            value = generator.randrange(256)
            shared.append((value, pool.buffer(of(generator.randrange(1, 9000))).fill_(value)))
            if len(shared) > 20:
                value, buffer = shared.popleft()
                assert buffer.eq(value).all()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    shared.clear()
    pool.trim()
    assert pinner.pinned_bytes == pinner.live_bytes == 0


def test_the_collector_may_free_a_buffer_inside_the_pool():
    class Collecting(Driver):
        def register(self, address, nbytes):
            cycles.clear()
            gc.collect()
            return super().register(address, nbytes)

    cycles = []
    pool = HostPool(pinner := Collecting(GIB))
    cycles.append([pool.buffer(of(MIB))])
    cycles[0].append(cycles[0])
    both = [pool.buffer(of(MIB)) for _ in range(2)]
    assert pinner.history == [MIB] * 2 and pinner.live_bytes == sum(map(len, both))


def test_slabs_are_pinned_at_their_true_size_up_to_the_cap(caplog):
    pinner = Driver(7 * MIB)
    slabs = [host_slab(3 * MIB, pinner) for _ in range(4)]
    assert list(pinner.registered.values()) == [3 * MIB] * 2 and pinner.pageable_bytes == 6 * MIB
    assert len(caplog.records) == 1 and "cap of 7.0 MiB" in caplog.text
    del slabs
    assert not pinner.registered and pinner.pinned_bytes == 0


def test_pages_are_faulted_in_before_they_are_pinned_and_not_past_the_cap():
    resident = []

    class Measuring(Driver):
        faulted_in = Pinner.faulted_in

        def register(self, address, nbytes):
            resident.append(psutil.Process().memory_info().rss)
            return super().register(address, nbytes)

    pinner = Measuring(80 * MIB)
    slabs = [host_slab(size, pinner) for size in (MIB, 64 * MIB, 64 * MIB, MIB)]
    assert len(slabs) == len(resident) + 1
    assert resident[1] - resident[0] > 60 * MIB > resident[2] - resident[1]


def test_a_slab_that_cannot_be_pinned_is_pageable_with_a_notice(caplog):
    pinner = Driver(7 * MIB, works=False)
    assert HostPool(pinner).buffer(of(MIB)).nbytes == pinner.pageable_bytes == MIB
    assert "refused" in caplog.text and pinner.peak_pinned_bytes == 0


def test_only_what_passes_the_cap_is_pageable_and_it_is_not_reused():
    pool = HostPool(pinner := Driver(4 * MIB))
    buffers = [pool.buffer(of(MIB)) for _ in range(5)]
    del buffers
    whole = pool.buffer(of(4 * MIB))
    assert pinner.registered == {whole.data_ptr(): 4 * MIB} and pinner.pageable_bytes == MIB


@pytest.fixture
def small_node(monkeypatch):
    monkeypatch.setattr(pinning, "total_host_bytes", lambda: 16 * MIB)
    gc.collect()  # what earlier tests have pinned is set aside
    monkeypatch.setattr(Pinner, "_process_bytes", 0)
    monkeypatch.setattr(Pinner, "_pools", WeakSet())


def test_the_default_cap_covers_the_whole_process_and_idle_slabs_give_way(small_node):
    first, second, own = Driver(), Driver(), Driver(6 * MIB)
    pool = HostPool(first)
    held = pool.buffer(of(6 * MIB))
    assert not second.pin(host_slab(6 * MIB, None)) and own.pin(host_slab(6 * MIB, None))
    del held
    assert second.pin(host_slab(6 * MIB, None)) and first.pinned_bytes == 0


def test_the_workers_of_a_node_share_half_of_its_memory(small_node):
    pinner = Driver()
    pinner.share_node(4)
    slabs = [host_slab(MIB, pinner) for _ in range(3)]
    assert pinner.pinned_bytes == 2 * MIB and pinner.pageable_bytes == slabs[2].nbytes


def test_a_container_has_only_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("workers.runtime.machine._CGROUP", tmp_path)
    machine = total_host_bytes()
    for limit, expected in (("max", machine), (2 * machine, machine), (1000, 1000)):
        (tmp_path / "memory.max").write_text(f"{limit}\n")
        assert total_host_bytes() == expected
