"""One block under `sequential`: its stages in order, each solved on what the ones before give."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from workers.model.experts import zero_output
from workers.model.replay import Stop, first_tensor, overridden
from workers.passes.sequential.pair import ActivationPair, PairedRows
from workers.passes.sequential.pairing import PairedInput, paired_tokens
from workers.passes.sequential.stages import Stage
from workers.steps.block import BlockState
from workers.steps.committed import CommittedBlock
from workers.steps.experts.step import ExpertsStep
from workers.steps.observed import Observed
from workers.steps.observer import Observer
from workers.steps.projections import ProjectionsStep
from workers.steps.step import Step
from workers.steps.tuning import BlockTuning


class BlockCalibration:
    """With the block's `committed` tensors, it only gives the compressed variant their values."""

    def __init__(
        self, block: BlockState, pair: ActivationPair, rounds: int, committed: CommittedBlock | None
    ) -> None:
        self._block = block
        self._pair = pair
        self._rounds = rounds
        self._committed = committed

    def run(self, preparing: list[Step], stages: list[Stage]) -> None:
        # Routed experts live on other workers, and nothing that these steps watch reads them.
        self._unpaired(preparing, zero_output)
        for stage in stages:
            if stage.kind == "experts":
                self._tune()  # first, as that changes the experts' inputs
                self._experts(stage)
            elif stage.kind == "irregular":  # they cannot be paired, so they are not corrected
                projections = [p for p in self._block.plan.projections if p.name in stage.names]
                self._unpaired([ProjectionsStep(self._block, projections)], _stop)
            else:
                self._projections(stage)
            self._pair.mark_solved(stage)
        self._tune()

    def forward(self, stages: list[Stage]) -> None:
        """For a block that is left as it is: run only its experts, which other workers hold."""
        last = max((at for at, stage in enumerate(stages) if stage.kind == "experts"), default=-1)
        for stage in stages[: last + 1]:
            if stage.kind == "experts":
                self._experts(stage)
            self._pair.mark_solved(stage)

    def _tune(self) -> None:
        if self._block.untuned:
            self._pair.forget_projections()
            BlockTuning(self._block, PairedRows(self._pair)).apply()

    def _unpaired(self, steps: Sequence[Step], experts: Callable[..., Any]) -> None:
        """Steps that observe the compressed model alone. `experts` stands for those not yet run."""
        observer = Observer(self._block, steps)
        waiting = {bank.spec.name: bank.module for bank in self._block.banks}
        for name in (stage.names[0] for stage in self._pair.solved):
            waiting.pop(name, None)
        forwards: dict[nn.Module, Callable[..., Any]] = dict.fromkeys(waiting.values(), experts)
        if steps and self._committed is None:
            for batch in self._pair.batches(["compressed"]):
                call = batch.call("compressed")
                with overridden(forwards), observer.watching(batch.masks):
                    batch.run("compressed", call)
        self._settle(steps, observer.finish())

    def _projections(self, stage: Stage) -> None:
        block = self._block
        groups = block.matrices.stackable(stage.names)
        observed = Observed(block.device)
        if self._committed is None:
            pairs = [PairedInput(block, stage, alike) for alike in groups]
            self._observe_pairs(stage, pairs)
            for alike, pair in zip(groups, pairs, strict=True):
                observed.inputs |= {each.name: pair.statistics for each in alike}
        self._settle([ProjectionsStep(block, alike) for alike in groups], observed)

    def _observe_pairs(self, stage: Stage, pairs: list[PairedInput]) -> None:
        for batch in self._pair.at_stage(stage):
            inputs = {s: first_tensor(tuple(call)) for s, call in batch.arguments(stage).items()}
            original_x = inputs.get("original")
            original_y = None
            if stage.shortcut is not None and original_x is not None:
                original_y = self._block.model.module.get_submodule(stage.names[0])(original_x)
                batch.keep_output("original", stage, original_y)
            if (x := inputs.get("compressed")) is not None:  # a block may skip a stage
                if stage.shortcut is not None:
                    batch.keep_input(stage, x)
                for pair in pairs:
                    pair.add(batch, x, original_x, original_y)

    def _experts(self, stage: Stage) -> None:
        block = self._block
        pair = self._pair
        (bank,) = (each for each in block.banks if each.spec.name in stage.names)
        step = ExpertsStep(block, bank)
        observes = self._committed is None and step.is_compressed
        shapes = []
        for batch in pair.batches(pair.variants):
            tokens, shape = paired_tokens(batch, stage, bank, pair.variants, observes)
            step.send(tokens, observes)
            shapes.append(shape)
        for _ in range(self._rounds - len(shapes)):
            step.send(None)
        self._settle([step], Observed(block.device))
        for at, outputs in enumerate(step.exchange.outputs(pair.variants)):
            for variant, output in outputs.items() if at < len(shapes) else ():
                pair.keep_output(variant, stage, pair.numbers[at], output.view(shapes[at]))

    def _settle(self, steps: Sequence[Step], observed: Observed) -> None:
        for step in steps:
            if self._committed is None:
                step.apply(observed)
            else:
                step.restore(self._committed)


def _stop(*_: Any, **__: Any) -> None:
    raise Stop
