"""How much each layer's rounding costs: the KL at the model's output when only that one is rounded.

This probe is for models with no backward. A few tokens go through the blocks. At its own block each
layer starts a copy of the original's activations, which goes on through the later blocks.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from workers.comm.group import Group
from workers.compress.grid import Grid
from workers.compress.plain import round_to_nearest
from workers.context import WorkerContext
from workers.model.expert_bank import ExpertBank
from workers.model.folds import swapped
from workers.model.local import Head, LocalModel, ModelSpec
from workers.model.replay import Activations, overridden
from workers.passes.runner import ForwardPass, Key, Route, Runner
from workers.steps.finite import require_finite_activations

_TAG = "sensitivity"
_SCORED_EVERY = 4  # positions: the head costs as much as many blocks
_SAMPLED_ROWS = 64


@dataclass(frozen=True)
class Layer:
    """Projections that are served as one, or a module of experts, and the grids to choose from."""

    names: tuple[str, ...]
    block: int
    grids: tuple[Grid, ...]
    probed: int  # the grid that it is rounded to here


class SensitivityPass(ForwardPass[dict[int, list[float]], list[float]]):
    def __init__(
        self, context: WorkerContext, group: Group, spec: ModelSpec, layers: list[Layer]
    ) -> None:
        """Copy 0 is the original's, and copy `i + 1` has layer `i` rounded."""
        self._runner = Runner(
            context, group, Route.round_robin(len(spec.traits.blocks), group.size)
        )
        self._phase = context.timeline.phase
        self._layers = layers
        self._model = context.load(spec)

    def feed(self, number: int, inputs: dict[str, Any]) -> None:
        self._runner.feed(self._model, _TAG, number, inputs)

    def run_block(self, index: int, upcoming: int | None) -> dict[int, list[float]]:
        """For each of the block's layers, its weights' squared error on each of its grids."""
        model = self._model
        runner = self._runner
        copies = [0, *(at + 1 for at, layer in enumerate(self._layers) if layer.block < index)]
        errors = {}
        with (
            self._phase("measure"),
            model.onloaded(index, upcoming),
            runner.block(model, index, _TAG, copies) as block,
        ):
            original = runner.get(Key(_TAG, index, 0))
            block.forward()
            for at, layer in enumerate(self._layers):
                if layer.block == index:
                    errors[at] = grid_errors(model, layer)
                    with self._rounded(layer):
                        runner.send(Key(_TAG, index + 1, at + 1), block.run(original))
        return errors

    def score(self) -> list[float]:
        """Each layer's KL, on the worker after the last block's owner."""
        model = self._model
        copies = self._runner.at_head(_TAG, range(1 + len(self._layers)))
        with self._phase("measure"), model.head() as head:
            wanted = _log_probabilities(head, next(copies)[1])
            losses = []
            for layer, (_, activations) in zip(self._layers, copies, strict=True):
                got = _log_probabilities(head, activations)
                gap = (wanted - got).masked_fill_(wanted.isneginf(), 0)
                losses.append((wanted.exp() * gap).sum(-1).mean())
                require_finite_activations(losses[-1], layer.names[0], model.spec.dtype)
        return torch.stack(losses).clamp(min=0).tolist()

    def _rounded(self, layer: Layer) -> AbstractContextManager[None]:
        grid = layer.grids[layer.probed]
        if (bank := _bank(self._model, layer)) is not None:
            return _rounded_experts(bank, grid)
        weights = [self._model.module.get_parameter(f"{name}.weight") for name in layer.names]
        return swapped({weight: _on_grid(weight, grid) for weight in weights})


def _log_probabilities(head: Head, activations: Activations) -> Tensor:
    ids = activations.inputs["input_ids"]
    mask = activations.padding_mask
    positions = torch.arange(ids.shape[1] - 1, -1, -_SCORED_EVERY, device=ids.device)
    logits = head.logits(activations, positions)
    logits = logits.flatten(0, 1) if mask is None else logits[mask[:, positions]]
    return logits.float().log_softmax(-1)


def grid_errors(model: LocalModel, layer: Layer) -> list[float]:
    """The squared error of a sample of an onloaded layer's weights, on each of its grids."""
    if (bank := _bank(model, layer)) is None:
        weights: list[Tensor] = [model.module.get_parameter(f"{n}.weight") for n in layer.names]
    else:
        weights = [torch.empty(bank.spec.shape(leaf)) for leaf in bank.spec.leaves]
        for leaf, weight in zip(bank.spec.leaves, weights, strict=True):
            bank.layout.read_into(leaf, range(1), weight[None])
    samples = [weight[:: -(-len(weight) // _SAMPLED_ROWS)] for weight in weights]
    return [
        sum(float(round_to_nearest(each, grid, torch.float32).loss.sum()) for each in samples)
        for grid in layer.grids
    ]


def _bank(model: LocalModel, layer: Layer) -> ExpertBank | None:
    return next((each for each in model.banks[layer.block] if each.spec.name in layer.names), None)


@contextmanager
def _rounded_experts(bank: ExpertBank, grid: Grid) -> Iterator[None]:
    def forward(*args: Any, **kwargs: Any) -> Tensor:
        return bank.run(lambda stack: torch.stack([_on_grid(e, grid) for e in stack]), args, kwargs)

    forwards: dict[nn.Module, Callable[..., Any]] = {bank.module: forward}
    with overridden(forwards):
        yield


def _on_grid(weight: Tensor, grid: Grid) -> Tensor:
    return round_to_nearest(weight, grid, torch.float32).quantized.dense().to(weight.dtype)
