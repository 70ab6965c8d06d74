"""One forward of the source, in which each block's owner sums what its experts contribute."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workers.comm.group import Group
from workers.context import WorkerContext
from workers.passes.expert_stream import DifferentiableStream
from workers.passes.runner import ForwardPass, Route, Runner
from workers.passes.sweep.role import Sweep
from workers.steps.finite import require_finite_block

_TAG = "scores"


class Contributions(NamedTuple):
    """For each expert, over its tokens. A norm is of its output times its routing weight."""

    tokens: list[int]
    norms: list[float]
    squared_norms: list[float]


class ScoringPass(ForwardPass[dict[str, Contributions], None]):
    """A block's result is by its modules of experts."""

    def __init__(self, context: WorkerContext, group: Group, sweep: Sweep) -> None:
        self._model = sweep.load_model(context)
        self._runner = Runner(context, group, Route(sweep.owners, heads=[]))
        self._numbers = range(sweep.batches)
        self._phase = context.timeline.phase

    def feed(self, number: int, inputs: dict[str, Any]) -> None:
        self._runner.feed(self._model, _TAG, number, inputs)

    def run_block(self, index: int, upcoming: int | None) -> dict[str, Contributions]:
        model = self._model
        sums = {}
        for bank in model.banks[index]:
            own = torch.zeros(bank.spec.count, 3, dtype=torch.float64, device=model.device)
            sums[bank.spec.name] = own
            bank.math.on_output = partial(_add, own)
        with model.onloaded(index, upcoming), self._phase("forward"):
            require_finite_block(model, index)
            # This kind of stream leaves the padding out of resident experts too.
            with self._runner.block(model, index, _TAG, self._numbers, DifferentiableStream) as run:
                run.forward(pass_on=index + 1 < len(model.blocks))
        return {
            name: Contributions(own[:, 0].long().tolist(), own[:, 1].tolist(), own[:, 2].tolist())
            for name, own in sums.items()
        }


def _add(sums: Tensor, expert: int, outputs: Tensor, weights: Tensor) -> None:
    norms = torch.linalg.vector_norm(outputs, dim=1, dtype=torch.float32) * weights[:, 0].abs()
    sums[expert] += torch.stack([torch.ones_like(norms), norms, norms.square()]).sum(1)
