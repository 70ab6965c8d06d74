"""The statistics that a schedule has gathered for its steps."""

from dataclasses import dataclass, field

import torch

from workers.compress.ranges import Needs
from workers.steps.statistics import Statistics


@dataclass
class Observed:
    device: torch.device
    needs: Needs = field(default_factory=Needs)
    inputs: dict[str, Statistics] = field(default_factory=dict)

    def of(self, name: str, columns: int) -> Statistics:
        """This worker's statistics of a module's input. Modules with one input share them."""
        if name not in self.inputs:  # no token came here, but collectives still need the sums
            self.inputs[name] = Statistics(columns, self.device, self.needs)
        return self.inputs[name]
