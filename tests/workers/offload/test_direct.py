"""The disk tier's reads, with the page cache warm and cold."""

import errno
import os

import pytest
import torch

from workers.offload import weights_map
from workers.offload.weights_map import Rows, WeightsMap


@pytest.mark.parametrize("cache", ["warm", "cold", "cold, and no direct reads"])
def test_scattered_weights_and_rows_are_read_right(tmp_path, monkeypatch, cache):
    weights = WeightsMap(host_budget=0, folder=tmp_path)
    values = {str(at): torch.randn(7, 1 + 4099 * at) for at in range(9)}
    weights.update(values)
    weights["4"][0] = values["4"][0] = 5  # through the mapping, and not yet on the disk
    opened, real_open = [], os.open

    def noting(path, flags, *rest):
        opened.append(flags & os.O_DIRECT)
        if "no direct" in cache:
            raise OSError(errno.EINVAL, "not on this file system")
        return real_open(path, flags, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(weights_map.os, "open", noting)
        if cache != "warm":
            patch.setattr(weights_map, "_is_mostly_cached", lambda _: False)
        part = Rows("8", range(2, 5))
        found = weights.on_host(["0", "1", "3", "4", "7", part])
    assert torch.equal(found.pop(part), values["8"][2:5])
    assert all(torch.equal(value, values[key]) for key, value in found.items())
    assert any(opened) == (cache != "warm")
