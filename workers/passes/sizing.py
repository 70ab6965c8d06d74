"""Measuring what a token costs on the device, to choose the size of a micro-batch."""

from functools import partial
from typing import Any

from workers.comm.group import Group
from workers.context import WorkerContext
from workers.cuda.memory import peak_bytes
from workers.model.experts import zero_output
from workers.model.local import ModelSpec
from workers.model.replay import Activations, BlockCall, overridden
from workers.runtime.serializing import serialize


class SizingPass:
    def __init__(self, context: WorkerContext, _: Group, spec: ModelSpec) -> None:
        self._device = context.device
        self._model = context.load(spec)

    def bytes_per_token(self, inputs: dict[str, Any], blocks: int) -> float:
        """The most that a forward of one of the first blocks takes, its weights aside."""
        model = self._model
        peaks = []
        pending = [serialize(model.spec.traits.activations_of(inputs)).deserialize(self._device)]

        def forward(activations: Activations, call: BlockCall) -> None:
            pending.append(model.replay.run_block(activations, call))

        for index in range(blocks):
            # Experts are most of a block to read, and their tokens have a budget of their own.
            experts = {bank.module: zero_output for bank in model.banks[index]}
            with (
                model.onloaded(index, with_experts=False),
                overridden({**experts}),
                model.block_input_builder() as call_for,
            ):
                x = pending.pop()
                peaks.append(peak_bytes(self._device, partial(forward, x, call_for(x))))
        return max(peaks) / inputs["input_ids"].numel()
