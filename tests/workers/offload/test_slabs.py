import gc

import torch

from workers.checkpoint.files import TensorInfo
from workers.offload.slabs import Pinner, StagingPool, host_slab

MIB = 1 << 20


class Driver(Pinner):
    """Stands for the two CUDA calls."""

    def __init__(self, cap, works=True):
        super().__init__(cap)
        self.works, self.registered = works, {}

    def register(self, address, nbytes):
        if self.works:
            self.registered[address] = nbytes
        return self.works

    def unregister(self, address):
        del self.registered[address]


def test_slabs_are_pinned_at_their_true_size_up_to_the_cap(caplog):
    pinner = Driver(7 * MIB)
    slabs = [host_slab(3 * MIB, pinner) for _ in range(4)]
    assert list(pinner.registered.values()) == [3 * MIB] * 2
    assert len(caplog.records) == 1 and "cap of 7.0 MiB" in caplog.text
    del slabs
    gc.collect()
    assert not pinner.registered and pinner.pinned_bytes == 0


def test_a_slab_that_cannot_be_pinned_is_pageable_with_a_notice(caplog):
    assert host_slab(MIB, Driver(7 * MIB, works=False)).nbytes == MIB
    assert "refused" in caplog.text


def test_a_staging_slab_is_reused_only_when_no_tensor_is_left_in_it():
    pool, infos = StagingPool(None), [TensorInfo((256,), torch.float32)] * 2
    kept = pool.stage(infos)[1].fill_(1)[:10]
    pool.stage(infos)[1].fill_(2)
    peak = pool.peak_bytes
    pool.stage(infos)[1].fill_(3)
    assert kept.tolist() == [1] * 10 and pool.peak_bytes == peak
