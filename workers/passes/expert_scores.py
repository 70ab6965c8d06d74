"""One forward of the source, in which each block's owner sums what its experts contribute."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workers.comm.group import Group
from workers.comm.mailbox import Mailbox
from workers.context import WorkerContext
from workers.passes.sweep.block import Inputs, SweptBlock
from workers.passes.sweep.role import Sweep
from workers.steps.finite import require_finite_block


class Contributions(NamedTuple):
    """For each expert, over its tokens. A norm is of its output times its routing weight."""

    tokens: list[int]
    norms: list[float]
    squared_norms: list[float]


class ScoringPass:
    """Each expert loads once, whether or not its block fits the device."""

    def __init__(self, context: WorkerContext, group: Group, sweep: Sweep) -> None:
        self._context = context
        self._sweep = sweep
        self._alone = group.alone()
        context.keep_on_device(sweep.device_activations)
        self._model = context.load(sweep.model)
        self._model.replay.omits_mask = not sweep.model.traits.needs_mask
        assert sweep.model.listing is not None
        context.source_reader(sweep.model.listing).keep_fetched(sweep.run)
        neighbours = sweep.neighbours(group.rank)
        self._mailbox = Mailbox(context, group, neighbours, neighbours)

    def feed(self, number: int, inputs: dict[str, Any]) -> None:
        self._context.activations.put((0, number), self._sweep.model.traits.activations_of(inputs))

    def score(self, index: int, upcoming: int | None) -> dict[str, Contributions]:
        """By module of experts. `upcoming` is this worker's next block, to prefetch."""
        context = self._context
        model = self._model
        owners = self._sweep.owners
        sums = {}
        for bank in model.banks[index]:
            own = torch.zeros(bank.spec.count, 3, dtype=torch.float64, device=context.device)
            sums[bank.spec.name] = own
            bank.math.on_output = partial(_add, own)
        with model.onloaded(index, upcoming), model.trunk() as call_for:
            require_finite_block(model, index)
            block = SweptBlock(context, self._alone, model, index, call_for)
            with context.timeline.phase("forward"):
                block.run_streamed_experts(partial(self._inputs, index))
                for number, activations in self._inputs(index):
                    after = block.forward(number, activations)
                    context.activations.discard((index, number))
                    if index + 1 < len(owners):
                        self._mailbox.post(owners[index + 1], (index + 1, number), after)
        return {
            name: Contributions(own[:, 0].long().tolist(), own[:, 1].tolist(), own[:, 2].tolist())
            for name, own in sums.items()
        }

    def finish(self) -> None:
        self._mailbox.close()

    def _inputs(self, index: int) -> Inputs:
        store = self._context.activations
        for number in range(self._sweep.batches):
            self._mailbox.wait_for((index, number))
            activations = store.get((index, number))
            store.prefetch([(index, number + 1)])
            yield number, activations


def _add(sums: Tensor, expert: int, outputs: Tensor, weights: Tensor) -> None:
    norms = torch.linalg.vector_norm(outputs, dim=1, dtype=torch.float32) * weights[:, 0].abs()
    sums[expert] += torch.stack([torch.ones_like(norms), norms, norms.square()]).sum(1)
