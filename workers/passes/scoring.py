"""The passes that measure a model so that the driver can choose.

They choose which experts to prune, how many bits each layer gets, and the size of a micro-batch.
"""

from collections import defaultdict
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workers.comm.group import Group
from workers.compress.grid import Grid
from workers.compress.rounding import round_to_nearest
from workers.context import WorkerContext
from workers.cuda.device import peak_bytes
from workers.model.backward import GradientHook, GradientMeter, loss_scale
from workers.model.expert_bank import ExpertBank
from workers.model.experts import zero_output
from workers.model.local import Head, LocalModel, ModelSpec
from workers.model.replay import Activations, BlockCall, overridden, swapped
from workers.passes.expert_stream import DifferentiableStream
from workers.passes.runner import ForwardPass, Key, Route
from workers.passes.sweep import Sweep, SweepPass
from workers.runtime.serializing import serialize
from workers.steps.finite import require_finite_activations, require_finite_block

_TAG = "model"  # each pass here has one flow of micro-batches
_SCORED_EVERY = 4  # positions: the head costs as much as many blocks
_SAMPLED_ROWS = 64


class Contributions(NamedTuple):
    """Sums over each expert's tokens. A norm is of its output times its routing weight."""

    tokens: list[int]
    norms: list[float]
    squared_norms: list[float]


class ScoringPass(ForwardPass[dict[str, Contributions], None]):
    """One forward of the source, in which each block's owner sums what its experts contribute."""

    def __init__(self, context: WorkerContext, group: Group, sweep: Sweep) -> None:
        self._model = sweep.load_model(context)
        super().__init__(context, group, Route(sweep.owners, heads=[]), model=self._model)
        self._numbers = range(sweep.batches)

    def run_block(self, index: int, upcoming: int | None) -> dict[str, Contributions]:
        model = self._model
        sums = {}
        for bank in model.banks[index]:
            own = torch.zeros(bank.spec.count, 3, dtype=torch.float64, device=model.device)
            sums[bank.spec.name] = own
            bank.math.on_output = partial(_add_contribution, own)
        with model.onloaded(index, upcoming), self._phase("forward"):
            require_finite_block(model, index)
            # This kind of stream leaves the padding out of resident experts too.
            with self._runner.block(model, index, _TAG, self._numbers, DifferentiableStream) as run:
                run.forward(pass_on=index + 1 < len(model.blocks))
        return {
            name: Contributions(own[:, 0].long().tolist(), own[:, 1].tolist(), own[:, 2].tolist())
            for name, own in sums.items()
        }


@dataclass(frozen=True)
class Layer:
    """Projections that are served as one, or a module of experts, and the grids to choose from."""

    names: tuple[str, ...]
    block: int
    grids: tuple[Grid, ...]
    probed: int  # the grid that it is rounded to here


class Sensitivity(NamedTuple):
    """What rounding one layer costs."""

    errors: list[float]  # the weights' squared error on each of the layer's grids
    kl: float  # summed over tokens, on its probed grid


class SensitivitySweep(SweepPass[dict[int, Sensitivity]]):
    """Estimates from gradients the KL that rounding each layer would cost, for `target_bits`.

    A block's result is by the places of its layers among all.
    """

    def __init__(
        self, context: WorkerContext, group: Group, sweep: Sweep, layers: list[Layer]
    ) -> None:
        super().__init__(context, group, sweep)
        self._layers = layers

    def _meter(self, index: int) -> GradientMeter[dict[int, Sensitivity]]:
        own = {at: layer for at, layer in enumerate(self._layers) if layer.block == index}
        return _SensitivityMeter(self._model, index, own)


class SensitivityPass(ForwardPass[dict[int, list[float]], list[float]]):
    """Measures the KL at the model's output when only one layer is rounded, for each layer.

    This probe is for models with no backward. A few tokens go through the blocks as copy 0. At its
    own block, layer `i` starts copy `i + 1`, which goes on through the later blocks.
    """

    def __init__(
        self, context: WorkerContext, group: Group, spec: ModelSpec, layers: list[Layer]
    ) -> None:
        self._model = context.load(spec)
        route = Route.round_robin(len(spec.traits.blocks), group.size)
        super().__init__(context, group, route, model=self._model)
        self._layers = layers

    def run_block(self, index: int, upcoming: int | None) -> dict[int, list[float]]:
        """Return the squared error of each of the block's layers on each of its grids."""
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
                    errors[at] = _grid_errors(model, layer)
                    with self._rounded(layer):
                        runner.send(Key(_TAG, index + 1, at + 1), block.run(original))
        return errors

    def score(self) -> list[float]:
        """Return each layer's KL, on the worker after the last block's owner."""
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
        """Return a context in which the layer runs with its weights on the probed grid."""
        grid = layer.grids[layer.probed]

        def rounded(weight: Tensor) -> Tensor:
            return round_to_nearest(weight, grid, torch.float32).quantized.dense().to(weight.dtype)

        if (bank := _bank(self._model, layer)) is None:
            return swapped({weight: rounded(weight) for weight in _weights(self._model, layer)})
        run = partial(bank.run, lambda stack: torch.stack([rounded(each) for each in stack]))
        return overridden({bank.module: run})


class SizingPass:
    """Measures what a token costs on the device, to choose the size of a micro-batch."""

    def __init__(self, context: WorkerContext, _: Group, spec: ModelSpec) -> None:
        self._model = context.load(spec)

    def bytes_per_token(self, inputs: dict[str, Any], blocks: int) -> float:
        """Return the most that a forward of one of the first `blocks` takes, its weights aside."""
        model = self._model
        peaks = []
        pending = [serialize(model.spec.traits.activations_of(inputs)).deserialize(model.device)]

        def forward(activations: Activations, call: BlockCall) -> None:
            pending.append(model.replay.run_block(activations, call))

        for index in range(blocks):
            with (
                model.onloaded(index, with_experts=False),
                # Experts are most of a block to read, and their tokens have a budget of their own.
                overridden({bank.module: zero_output for bank in model.banks[index]}),
                model.block_input_builder() as call_for,
            ):
                x = pending.pop()
                peaks.append(peak_bytes(model.device, partial(forward, x, call_for(x))))
        return max(peaks) / inputs["input_ids"].numel()


class _SensitivityMeter(GradientMeter[dict[int, Sensitivity]]):
    """Sums the KL that a block's layers would cost on their probed grids.

    Independent errors `Δ` in a matrix cost a token about `½ Σ g_i² Δ_ij² x_j²`. `Δ²` is taken as
    the product of its row and column sums over its total, so only those two vectors are kept.
    """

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
        inputs = _weighted_squares(x, by_column)

        def see(g: Tensor) -> None:
            self._kls[at] += _weighted_squares(g, by_row) @ inputs / 2

        return see

    def finish(self) -> dict[int, Sensitivity]:
        dtype = self._model.spec.dtype
        found = {}
        for at, layer in self._layers.items():
            require_finite_activations(self._kls[at], layer.names[0], dtype)
            kl = float(self._kls[at]) / loss_scale(dtype) ** 2
            found[at] = Sensitivity(_grid_errors(self._model, layer), kl)
        return found


def _add_contribution(sums: Tensor, expert: int, outputs: Tensor, weights: Tensor) -> None:
    norms = torch.linalg.vector_norm(outputs, dim=1, dtype=torch.float32) * weights[:, 0].abs()
    sums[expert] += torch.stack([torch.ones_like(norms), norms, norms.square()]).sum(1)


def _log_probabilities(head: Head, activations: Activations) -> Tensor:
    ids = activations.inputs["input_ids"]
    mask = activations.padding_mask
    positions = torch.arange(ids.shape[1] - 1, -1, -_SCORED_EVERY, device=ids.device)
    logits = head.logits(activations, positions)
    logits = logits.flatten(0, 1) if mask is None else logits[mask[:, positions]]
    return logits.float().log_softmax(-1)


def _grid_errors(model: LocalModel, layer: Layer) -> list[float]:
    """Return the squared error of a sample of an onloaded layer's weights, on each of its grids."""
    if (bank := _bank(model, layer)) is None:
        weights = _weights(model, layer)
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


def _weights(model: LocalModel, layer: Layer) -> list[Tensor]:
    return [model.module.get_parameter(f"{name}.weight") for name in layer.names]


def _weighted_squares(rows: Tensor, weights: Tensor) -> Tensor:
    return rows.reshape(-1, len(weights)).float().square() @ weights
