"""`target_bits`: which layers' bits are free, and choosing them from their measured losses."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

from orchestrator.planning.plan import Plan, QuantTarget
from workers.compress.allocation import allocate
from workers.errors import InputError
from workers.passes.sensitivity import Layer

_PROBED_BITS = 4


class BitChoice:
    """The layers whose bits are free, and their sizes. Refuses a target that cannot be met."""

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
    counts = sorted(Counter(bits.values()).items())
    layers = ", ".join(f"{count} at {each}" for each, count in counts)
    return f"precision: {plan.average_bits:.3f} bits a weight with its scales; layers: {layers}"
