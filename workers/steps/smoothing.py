"""The SmoothQuant and AWQ step: choosing the factors that are folded into a block's weights."""

from collections import ChainMap

from workers.compress.inputs import Needs
from workers.steps.block import CommittedBlock
from workers.steps.finite import require_finite_activations
from workers.steps.smoother import Factors
from workers.steps.step import Observed, Step


class SmoothingStep(Step):
    """Smooths a block. That rescales weights, so it comes before any solving."""

    @property
    def inputs(self) -> dict[str, Needs]:
        plan = self.block.plan
        assert plan.smoothing is not None
        return {mapping.watched: plan.smoothing.needs for mapping in plan.mappings}

    def apply(self, observed: Observed) -> None:
        block = self.block
        parts = block.group.all_gather(self._choose(observed))
        factors = dict(sorted(ChainMap(*parts).items()))
        if block.group.rank == 0 and block.sample_call is not None:
            factors = block.smoother.checked(factors, block.sample_call)
        block.smoother.use(block.group.from_first(factors))
        block.tensors |= block.smoother.tensors()
        if block.runs_changed:
            for name, value in block.smoother.parameters().items():
                block.changes.set_parameter(name, value)

    def restore(self, committed: CommittedBlock) -> None:
        block = self.block
        for name in block.smoother.copied_names(list(block.plan.mappings)):
            key = str(block.model.layout.key_of(name))
            block.changes.set_parameter(name, committed.tensor(key))

    def _choose(self, observed: Observed) -> Factors:
        """The factors of this rank's mappings. Mappings are assigned to ranks round-robin."""
        block = self.block
        group = block.group
        mine = []
        for at, mapping in enumerate(block.plan.mappings):
            statistics = observed.of(mapping.watched, len(mapping.rows))
            statistics.gather_ranges(group)
            statistics.reduce(group, {at % group.size: slice(None)})
            if at % group.size == group.rank and statistics.tokens:
                mine.append((at, mapping, statistics))
        factors = {}
        for at, mapping, statistics in mine:
            assert statistics.ranges is not None
            dtype = block.task.model.dtype
            require_finite_activations(statistics.ranges.squares, mapping.watched, dtype)
            with block.phase("solve"):
                factors[at] = block.smoother.choose(mapping, statistics.ranges, statistics.matrix)
        return factors
