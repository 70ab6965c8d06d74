"""Measuring what a token costs on the device, to choose the size of a micro-batch."""

from functools import partial
from typing import Any

from workers.cuda.peak import peak_bytes
from workers.model.local import ModelSpec
from workers.model.replay import Carry
from workers.wire import freeze
from workers.worker import Worker


class SizingPass:
    def __init__(self, worker: Worker, spec: ModelSpec) -> None:
        self._device, self._model = worker.device, worker.load(spec)

    def bytes_per_token(self, inputs: dict[str, Any], blocks: int) -> float:
        """The most that a forward of one of the first blocks takes, its weights aside."""
        model, peaks = self._model, []
        carries = [freeze(model.spec.behaviour.carry(inputs)).thaw(self._device)]

        def forward(block: Any, call: Any, carry: Carry) -> None:
            carries.append(model.replay.advance(carry, call, block(*call.args, **call.kwargs)))

        for index in range(blocks):
            with model.onloaded(index) as block, model.trunk() as call_for:
                carry = carries.pop()
                peaks.append(
                    peak_bytes(self._device, partial(forward, block, call_for(carry), carry))
                )
        return max(peaks) / inputs["input_ids"].numel()
