"""Measuring what matters in a model: each expert's contribution, and each layer's rounding loss.

This probe is for models with no backward. A few tokens go through the blocks. At its own block each
layer starts a copy of the original's activations, which goes on through the later blocks.

Independent errors `Δ` in a matrix cost a token about `½ Σ g_i² Δ_ij² x_j²`. `Δ²` is taken as the
product of its row and column sums over its total, so only those two vectors are kept.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workers.comm.group import Group
from workers.compress.grid import Grid
from workers.compress.rounding import round_to_nearest
from workers.context import WorkerContext
from workers.model.backward import GradientHook, GradientMeter, loss_scale
from workers.model.expert_bank import ExpertBank
from workers.model.local import Head, LocalModel, ModelSpec
from workers.model.replay import Activations, overridden
from workers.model.smoothing_mappings import swapped
from workers.passes.expert_stream import DifferentiableStream
from workers.passes.runner import ForwardPass, Key, Route, Runner
from workers.passes.sweep import Sweep, SweepPass
from workers.steps.finite import require_finite_activations, require_finite_block

_SCORES_TAG = "scores"
_PROBE_TAG = "sensitivity"
_SCORED_EVERY = 4  # positions: the head costs as much as many blocks
_SAMPLED_ROWS = 64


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
        self._runner.feed(self._model, _SCORES_TAG, number, inputs)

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
            with self._runner.block(
                model, index, _SCORES_TAG, self._numbers, DifferentiableStream
            ) as run:
                run.forward(pass_on=index + 1 < len(model.blocks))
        return {
            name: Contributions(own[:, 0].long().tolist(), own[:, 1].tolist(), own[:, 2].tolist())
            for name, own in sums.items()
        }


def _add(sums: Tensor, expert: int, outputs: Tensor, weights: Tensor) -> None:
    norms = torch.linalg.vector_norm(outputs, dim=1, dtype=torch.float32) * weights[:, 0].abs()
    sums[expert] += torch.stack([torch.ones_like(norms), norms, norms.square()]).sum(1)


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
        self._runner.feed(self._model, _PROBE_TAG, number, inputs)

    def run_block(self, index: int, upcoming: int | None) -> dict[int, list[float]]:
        """For each of the block's layers, its weights' squared error on each of its grids."""
        model = self._model
        runner = self._runner
        copies = [0, *(at + 1 for at, layer in enumerate(self._layers) if layer.block < index)]
        errors = {}
        with (
            self._phase("measure"),
            model.onloaded(index, upcoming),
            runner.block(model, index, _PROBE_TAG, copies) as block,
        ):
            original = runner.get(Key(_PROBE_TAG, index, 0))
            block.forward()
            for at, layer in enumerate(self._layers):
                if layer.block == index:
                    errors[at] = grid_errors(model, layer)
                    with self._rounded(layer):
                        runner.send(Key(_PROBE_TAG, index + 1, at + 1), block.run(original))
        return errors

    def score(self) -> list[float]:
        """Each layer's KL, on the worker after the last block's owner."""
        model = self._model
        copies = self._runner.at_head(_PROBE_TAG, range(1 + len(self._layers)))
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


class Sensitivity(NamedTuple):
    errors: list[float]  # the weights' squared error on each of the layer's grids
    kl: float  # summed over tokens, on its probed grid


class SensitivitySweep(SweepPass[dict[int, Sensitivity]]):
    """A block's result is by the places of its layers among all."""

    def __init__(
        self, context: WorkerContext, group: Group, sweep: Sweep, layers: list[Layer]
    ) -> None:
        super().__init__(context, group, sweep)
        self._layers = layers

    def _meter(self, index: int) -> GradientMeter[dict[int, Sensitivity]]:
        own = {at: layer for at, layer in enumerate(self._layers) if layer.block == index}
        return _SensitivityMeter(self._model, index, own)


class _SensitivityMeter(GradientMeter[dict[int, Sensitivity]]):
    def __init__(self, model: LocalModel, index: int, layers: dict[int, Layer]) -> None:
        self._model = model
        self._layers = layers
        self._places = {name: at for at, layer in layers.items() for name in layer.names}
        experts = {bank.spec.name for bank in model.banks[index]}
        self.projections = [name for name in self._places if name not in experts]
        self._sums: dict[tuple[str, int, str], tuple[Tensor, Tensor]] = {}
        self._kls: dict[int, Tensor] = defaultdict(lambda: torch.zeros((), device=model.device))

    def product(self, name: str, x: Tensor, weight: Tensor) -> GradientHook | None:
        return self.expert_product(name, 0, "weight", x, weight)

    @torch.no_grad()
    def expert_product(
        self, name: str, expert: int, leaf: str, x: Tensor, weight: Tensor
    ) -> GradientHook | None:
        if (at := self._places.get(name)) is None:
            return None
        key = (name, expert, leaf)
        if key not in self._sums:
            layer = self._layers[at]
            rounded = round_to_nearest(weight, layer.grids[layer.probed], torch.float32)
            squares = rounded.quantized.dense().sub_(weight).square_()
            self._sums[key] = (squares.sum(1), squares.sum(0) / squares.sum().clamp(min=1e-30))
        by_row, by_column = self._sums[key]
        inputs = _weighed_squares(x, by_column)

        def see(g: Tensor) -> None:
            self._kls[at] += _weighed_squares(g, by_row) @ inputs / 2

        return see

    def finish(self) -> dict[int, Sensitivity]:
        dtype = self._model.spec.dtype
        found = {}
        for at, layer in self._layers.items():
            require_finite_activations(self._kls[at], layer.names[0], dtype)
            kl = float(self._kls[at]) / loss_scale(dtype) ** 2
            found[at] = Sensitivity(grid_errors(self._model, layer), kl)
        return found


def _weighed_squares(rows: Tensor, weights: Tensor) -> Tensor:
    return rows.reshape(-1, len(weights)).float().square() @ weights
