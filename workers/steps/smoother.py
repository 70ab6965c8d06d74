"""Smoothing one block: its factors, the tensors that they change, and the check of the result.

A mapping divides the output of one module, its source, and multiplies the columns of its readers.
The block itself is never changed. Statistics and weights are rescaled where they are used, so the
original model's activations stay exact, and a committed block needs nothing but its shards.
"""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from workers.compress.grid import Grid
from workers.compress.inputs import Ranges
from workers.compress.smoothing import smoothing_factors
from workers.model.experts import ExpertsSpec, stand_in
from workers.model.local import LocalModel
from workers.model.replay import BlockCall, overridden
from workers.model.smoothing_mappings import block_results, swapped
from workers.model.targets import BlockPlan, SmoothingMapping

_SAMPLED_EXPERTS = 4
# How far the block's output may move, as a fraction of what the block adds to its input. Folded
# tensors are rounded to the type that they are stored in, and half precision adds its own noise.
_TOLERANCE = {torch.float32: 0.02, torch.float16: 0.04, torch.bfloat16: 0.08}
_log = logging.getLogger("shardline.worker")

Factors = dict[int, Tensor]  # for each column of a mapping's readers, by its place in the plan


class Smoother:
    def __init__(self, model: LocalModel, plan: BlockPlan) -> None:
        self._model = model
        self._plan = plan
        self._projections = {projection.name: projection for projection in plan.projections}
        self._banks = {bank.spec.name: bank for bank in model.banks[plan.index]}
        self.use({})

    def use(self, factors: Factors) -> None:
        self.factors = factors
        self.columns: dict[str, Tensor] = {}  # each reader's weight is multiplied by these
        self.rows: dict[str, Tensor] = {}  # each source's output is divided by these
        for at, each in factors.items():
            mapping = self._plan.mappings[at]
            self.columns |= dict.fromkeys(mapping.readers, each)
            self.rows[mapping.source] = self._by_row(mapping, each)

    def choose(
        self, mapping: SmoothingMapping, ranges: Ranges, hessian: Callable[[], Tensor | None]
    ) -> Tensor:
        settings = self._plan.smoothing
        assert settings is not None
        readers = [each for name in mapping.readers for each in self._matrices(name)]
        treated = [each for each in readers if each[1] is not None] or readers
        rows = torch.tensor(mapping.rows, device=self._model.device)
        matrix = hessian() if settings.needs.hessian else None
        factors = smoothing_factors(settings, treated, ranges, matrix, rows)
        if mapping.offset is None:
            return factors
        # The norm is stored rounded, so the factors become those that it then really applies.
        stored = self._read(f"{mapping.source}.weight")
        before = stored.float() + mapping.offset
        after = (before / self._by_row(mapping, factors) - mapping.offset).to(stored.dtype)
        exact = (before / (after.float() + mapping.offset))[rows]
        return exact.where(exact.isfinite() & (exact > 0), 1)

    def checked(self, factors: Factors, make_call: Callable[[], BlockCall]) -> Factors:
        """Keep the factors that leave the block's output as it is, on real weights and data."""
        if not factors:
            return factors
        self.use({})
        expected = self._results(make_call())
        start = make_call()
        hidden = next(e for e in (*start.args, *start.kwargs.values()) if isinstance(e, Tensor))

        def holds(some: Factors) -> bool:
            self.use(some)
            for got, wanted in zip(self._results(make_call()), expected, strict=True):
                added = wanted - hidden if wanted.shape == hidden.shape else wanted
                finite = wanted.isfinite()
                gap = (got - wanted)[finite].float().norm()
                allowed = _TOLERANCE[self._model.spec.dtype] * added[finite].float().norm()
                noise = torch.finfo(wanted.dtype).eps * wanted[finite].float().norm()
                if not gap <= allowed + noise:
                    return False
            return True

        if holds(factors):
            return factors
        kept: Factors = {}
        for at, each in factors.items():
            if holds(kept | {at: each}):
                kept[at] = each
            else:
                source = self._plan.mappings[at].source
                _log.warning(f"{source} is not smoothed, as that would change its block's output")
        return kept

    def weight(self, name: str) -> Tensor:
        """A projection's smoothed weight, from the source's exact values."""
        return self._folded(f"{name}.weight", self._model.exact_weight(self._projections[name]))

    def parameters(self) -> dict[str, Tensor]:
        """Every parameter that the factors change, in the compute type."""
        get = self._model.module.get_parameter
        changed = {n: t.to(get(n)) for n, t in self._copied().items()}
        for name in self._projections.keys() & {*self.rows, *self.columns}:
            changed[f"{name}.weight"] = self.weight(name).to(get(f"{name}.weight"))
        return changed

    def tensors(self) -> dict[str, Tensor]:
        """The changed tensors that no solver writes, by their names in the checkpoint."""
        return {str(self._model.layout.key_of(n)): t for n, t in self._copied().items()}

    def copied_names(self, mappings: list[SmoothingMapping]) -> list[str]:
        """The parameters that these mappings change, other than the weights that are solved."""
        names = [f"{mapping.source}.{leaf}" for mapping in mappings for leaf in ("weight", "bias")]
        names += [f"{reader}.weight" for mapping in mappings for reader in mapping.readers]
        solved = {f"{name}.weight" for name in self._projections}
        return [
            n for n in dict.fromkeys(names) if n in self._model.layout.origins and n not in solved
        ]

    def _copied(self) -> dict[str, Tensor]:
        names = self.copied_names([self._plan.mappings[at] for at in self.factors])
        stored = {name: self._read(name) for name in names}
        return {name: self._folded(name, each).to(each.dtype) for name, each in stored.items()}

    def _folded(self, name: str, value: Tensor) -> Tensor:
        module, _, leaf = name.rpartition(".")
        if leaf == "weight" and module in self.columns:
            value = value * self.columns[module]
        if (rows := self.rows.get(module)) is None:
            return value
        if value.ndim == 2:
            return value / rows[:, None]
        offsets = (mapping.offset for mapping in self._plan.mappings if mapping.source == module)
        offset = (next(offsets) or 0.0) if leaf == "weight" else 0.0
        return (value.float() + offset) / rows - offset

    def _by_row(self, mapping: SmoothingMapping, factors: Tensor) -> Tensor:
        rows = factors.new_ones(self._model.layout.shapes[f"{mapping.source}.weight"][0])
        rows[torch.tensor(mapping.rows, device=rows.device)] = factors
        return rows

    def _read(self, name: str) -> Tensor:
        return self._model.layout.read(name).to(self._model.device)

    def _matrices(self, name: str) -> Iterator[tuple[Tensor, Grid | None]]:
        solver = self._plan.solvers.get(name)
        grid = None if solver is None else solver.grid
        if name not in self._banks:
            yield self._model.module.get_parameter(f"{name}.weight"), grid
            return
        spec = self._banks[name].spec
        for expert in range(0, spec.count, -(-spec.count // _SAMPLED_EXPERTS)):
            matrix = torch.empty(1, *spec.shape(spec.up))
            self._banks[name].layout.read_into(spec.up, range(expert, expert + 1), matrix)
            yield matrix[0].to(self._model.device), grid

    def _results(self, call: BlockCall) -> list[Tensor]:
        get = self._model.module.get_parameter
        experts: dict[nn.Module, Callable[..., Any]] = {
            bank.module: partial(_unrouted, bank.spec, self.columns.get(name))
            for name, bank in self._banks.items()
        }
        with swapped({get(n): t for n, t in self.parameters().items()}), overridden(experts):
            return block_results(self._model.blocks[self._plan.index], call)


def _unrouted(
    spec: ExpertsSpec, columns: Tensor | None, x: Tensor, *args: Any, **kw: Any
) -> Tensor:
    """Stands in for smoothed experts, so that a flipped routing choice barely moves the check."""
    x = x if columns is None else (x * columns).to(x.dtype)
    return x + 0.01 * stand_in(spec, x, *args, **kw)
