"""Statistics of a whole expert layer, from which an expert with few tokens borrows."""

import torch
from torch import Tensor

from workers.comm.group import Group
from workers.compress.ranges import Needs
from workers.steps.statistics import Statistics

SAMPLE_TOKENS = 1024  # of the layer's input, to run through experts that get few tokens


class LayerStatistics:
    """The statistics of all of the layer's inputs, and an even sample of them."""

    def __init__(self, width: int, device: torch.device, dtype: torch.dtype, needs: Needs) -> None:
        self.statistics = Statistics(width, device, needs)
        self.sample = torch.empty(0, width, dtype=dtype, device=device)
        self._stride = 1

    def add(self, x: Tensor) -> None:
        self.statistics.add(x)
        picked = x[self._stride // 2 :: self._stride].to(self.sample.dtype)
        self.sample = torch.cat([self.sample, picked])
        while len(self.sample) > 2 * SAMPLE_TOKENS:
            self.sample = self.sample[::2]
            self._stride *= 2

    def gather(self, group: Group) -> None:
        """Give every rank the whole group's statistics and sample."""
        self.statistics.gather_ranges(group)
        self.statistics.reduce(group, dict.fromkeys(group.ranks, slice(None)))
        step = max(1, len(self.sample) * group.size // (2 * SAMPLE_TOKENS))
        self.sample = torch.cat(group.all_gather(self.sample[::step]))
