"""The sweep of `target_bits`: the KL that rounding each layer would cost, from its gradients.

Independent errors `Δ` in a matrix cost a token about `½ Σ g_i² Δ_ij² x_j²`. `Δ²` is taken as the
product of its row and column sums over its total, so only those two vectors are kept.
"""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from workers.comm.group import Group
from workers.compress.plain import round_to_nearest
from workers.context import WorkerContext
from workers.model.backward import GradientHook, GradientMeter, loss_scale
from workers.model.local import LocalModel
from workers.passes.sensitivity import Layer, grid_errors
from workers.passes.sweep.role import Sweep, SweepPass
from workers.steps.finite import require_finite_activations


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
