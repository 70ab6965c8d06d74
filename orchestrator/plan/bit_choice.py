"""`target_bits`: choosing each layer's bits, for the least measured loss within a total size."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from orchestrator.plan.plan import Plan, QuantTarget
from workers.errors import InputError
from workers.passes.scoring import Layer

_LEVELS = 1 << 15  # into which the spare size is divided
_PROBED_BITS = 4


class BitChoice:
    """Chooses the bits of the layers that no group fixes, or refuses a target it cannot meet."""

    def __init__(self, plan: Plan) -> None:
        recipe = plan.recipe
        assert recipe.target_bits is not None
        by_layer: dict[str, list[QuantTarget]] = defaultdict(list)
        for target in plan.quantized:
            if target.is_free:
                by_layer[target.layer].append(target)
        if not by_layer:
            raise InputError("target_bits has nothing to choose: the recipe's groups take all")
        if not plan.model_info.model.can_generate():
            raise InputError("target_bits measures the loss at the head, and this model has none")
        solver = next(iter(by_layer.values()))[0].solver
        assert solver.grid is not None
        if not solver.grid.packed:
            raise InputError(
                f"{recipe.label} stores a byte for each weight whatever its bits, so target_bits "
                "cannot change its size; use a scheme such as W4A16"
            )
        self._bits = sorted(set(recipe.bit_choices or range(2, 9)))
        grids = tuple(replace(solver.grid, bits=bits) for bits in self._bits)
        probed = min(range(len(grids)), key=lambda at: abs(self._bits[at] - _PROBED_BITS))
        self._names = list(by_layer)
        self.layers = [
            Layer(tuple(target.name for target in each), each[0].block, grids, probed)
            for each in by_layer.values()
        ]
        self._sizes = [
            [sum(target.nbytes(grid) for target in each) for grid in grids]
            for each in by_layer.values()
        ]
        weights = sum(target.numel for target in plan.quantized)
        fixed = sum(t.nbytes(t.solver.grid) for t in plan.quantized if not t.is_free)
        self._budget = recipe.target_bits * weights / 8 - fixed
        least = sum(sizes[0] for sizes in self._sizes)
        if least > self._budget:
            raise InputError(
                f"target_bits {recipe.target_bits:g} cannot be met: with their scales, "
                f"{self._bits[0]}-bit weights take {8 * (least + fixed) / weights:.3f} bits"
            )

    def choose(self, errors: dict[int, list[float]], kls: list[float]) -> dict[str, dict[str, Any]]:
        """Pick each layer's bits from its squared error on every grid and its KL on one."""
        # KL is about proportional to the squared error, so one measured grid predicts the rest.
        losses = [
            [kl * error / (errors[at][layer.probed] or 1) for error in errors[at]]
            for at, (layer, kl) in enumerate(zip(self.layers, kls, strict=True))
        ]
        chosen = allocate(self._sizes, losses, self._budget)
        return {
            name: {"bits": self._bits[at], "kl": kl}
            for name, at, kl in zip(self._names, chosen, kls, strict=True)
        }


def describe_choice(plan: Plan, bits: dict[str, int]) -> str:
    """Return the line of progress that counts the layers of each width."""
    counts = sorted(Counter(bits.values()).items())
    layers = ", ".join(f"{count} at {each}" for each, count in counts)
    return f"precision: {plan.average_bits:.3f} bits a weight with its scales; layers: {layers}"


def allocate(sizes: list[list[float]], losses: list[list[float]], budget: float) -> list[int]:
    """Choose one option for each layer, for the least total loss within a total size.

    A layer's options are in order of size, and all layers' first options must fit the `budget`.
    """
    spare = budget - sum(options[0] for options in sizes)
    if spare <= 0:
        return [0] * len(sizes)
    # A knapsack over sizes that are rounded up, so that the budget is never passed.
    costs = [np.ceil((np.array(each) - each[0]) / spare * _LEVELS).astype(int) for each in sizes]
    least = np.zeros(_LEVELS + 1)
    picks = []
    for cost, loss in zip(costs, losses, strict=True):
        totals = np.full((len(cost), _LEVELS + 1), np.inf)
        for option in np.flatnonzero(cost <= _LEVELS):
            totals[option, cost[option] :] = least[: _LEVELS + 1 - cost[option]] + loss[option]
        picks.append(totals.argmin(0).astype(np.int8))
        least = totals.min(0)
    chosen = []
    room = _LEVELS
    for cost, pick in zip(costs[::-1], picks[::-1], strict=True):
        chosen.append(int(pick[room]))
        room -= cost[chosen[-1]]
    chosen.reverse()
    # What that rounding left unused may still pay for a step up.
    while True:
        left = budget - sum(options[at] for options, at in zip(sizes, chosen, strict=True))
        gains = [
            (losses[layer][at] - losses[layer][at + 1], layer)
            for layer, at in enumerate(chosen)
            if at + 1 < len(sizes[layer]) and sizes[layer][at + 1] - sizes[layer][at] <= left
        ]
        if not gains or max(gains)[0] < 0:
            return chosen
        chosen[max(gains)[1]] += 1
