"""One onloaded block in a sweep: its forward, and its backward under a meter."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from workers.comm.group import Group
from workers.context import WorkerContext
from workers.model.backward import (
    Gradients,
    carried,
    differentiating,
    gradients_of,
    spliced,
    tapped,
    tracked,
)
from workers.model.experts import Routing, routing_of
from workers.model.local import LocalModel
from workers.model.replay import Activations, BlockCall, Stop, first_tensor, overridden
from workers.passes.sweep.experts import SweptExperts
from workers.passes.sweep.meter import Meter, See
from workers.steps.experts.tokens import without_padding

Inputs = Iterator[tuple[int, Activations]]
# Stands in for a module of experts, given its input and routing.
Catch = tuple[SweptExperts, Callable[[Tensor, Routing], Tensor]]


class SweptBlock:
    def __init__(
        self,
        context: WorkerContext,
        alone: Group,
        model: LocalModel,
        index: int,
        call_for: Callable[[Activations], BlockCall],
    ) -> None:
        self._model = model
        self._module = model.blocks[index]
        self._call_for = call_for
        self._experts = [SweptExperts(context, alone, bank) for bank in model.banks[index]]
        self._streamed = [each for each in self._experts if not each.bank.is_resident]
        # Nothing before the first block has a gradient, and yet its projections need theirs.
        self._anchor = torch.zeros((), device=context.device, requires_grad=True)

    def run_streamed_experts(self, inputs: Callable[[], Inputs]) -> None:
        """It must come before any other pass."""

        def collect(experts: SweptExperts, number: int, x: Tensor, routing: Routing) -> Tensor:
            experts.collect(number, x, routing)
            raise Stop

        for experts in self._streamed:
            for number, activations in inputs():
                with suppress(Stop):
                    self._run(
                        number, activations, catch=(experts, partial(collect, experts, number))
                    )
            experts.run_all()

    def backward_streamed_experts(
        self, inputs: Callable[[], Inputs], gradients: Callable[[int], Gradients], meter: Meter[Any]
    ) -> None:
        """It must come before `backward`."""
        for experts in reversed(self._streamed):
            for number, activations in inputs():
                if experts.stored_output(number) is not None:
                    self._collect_gradient(experts, number, activations, gradients(number))
            experts.backward_all(meter)

    def forward(self, number: int, activations: Activations) -> Activations:
        after = self._run(number, activations)
        self._forget(number)
        return after

    def backward(
        self, number: int, activations: Activations, given: Gradients, meter: Meter[Any]
    ) -> Gradients:
        """From the gradients of what the block carries on, those of what was carried to it."""
        meter.begin(activations.masks)
        with differentiating(self._module), ExitStack() as stack:
            for name in meter.projections:
                hook = partial(self._tap_product, meter, name)
                module = self._model.module.get_submodule(name)
                stack.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            before, starts = tracked(activations)
            after = self._run(number, before, meter)
            outputs = carried(after)
            found = gradients_of(outputs, given, [*starts, self._anchor])
        self._forget(number)
        hidden = first_tensor(after.outputs[-1])
        g = next(g for y, g in zip(outputs, given, strict=True) if y is hidden)
        if g is not None and (see := meter.block_output()) is not None:
            see(g)
        return found[:-1]

    def _collect_gradient(
        self, experts: SweptExperts, number: int, activations: Activations, given: Gradients
    ) -> None:
        """Run the block with a graph that starts at the experts' output."""
        calls = []

        def start_graph(x: Tensor, routing: Routing) -> Tensor:
            output = experts.stored_output(number)
            assert output is not None
            calls.append((x, routing, output.detach().requires_grad_()))
            return calls[0][2]

        with differentiating(self._module):
            after = self._run(number, activations, catch=(experts, start_graph))
            ((x, routing, output),) = calls
            (g,) = gradients_of(carried(after), given, [output])
        experts.collect(number, x, routing, torch.zeros_like(output) if g is None else g)

    def _run(
        self,
        number: int,
        activations: Activations,
        meter: Meter[Any] | None = None,
        catch: Catch | None = None,
    ) -> Activations:
        real = activations.padding_mask
        called: set[SweptExperts] = set()

        def answer(experts: SweptExperts, /, *args: Any, **kwargs: Any) -> Tensor:
            x, routing = routing_of(experts.bank.spec, args, kwargs)
            routing = without_padding(routing, real)
            is_first = experts not in called  # any other call loads the experts again
            called.add(experts)
            if is_first and catch is not None and catch[0] is experts:
                total = catch[1](x, routing)
            elif is_first and (stored := experts.stored_output(number)) is not None:
                backward = partial(experts.stored_gradients, number, routing)
                total = spliced(stored, backward, x, routing.weights)
            else:
                total = experts.run(x, routing, meter)
            if meter is not None:
                total = self._tapped(total, meter.experts_output(experts.bank.spec.name, total))
            return (total + routing.passed_on(x)).view(first_tensor((args, kwargs)).shape)

        answers: dict[nn.Module, Callable[..., Any]] = {
            each.bank.module: partial(answer, each) for each in self._experts
        }
        call = self._call_for(activations)
        with overridden(answers):
            output = self._module(*call.args, **call.kwargs)
        return self._model.replay.advance(activations, call, output)

    def _tap_product(
        self, meter: Meter[Any], name: str, module: Any, args: Any, kwargs: Any, output: Any
    ) -> Any:
        if not isinstance(output, Tensor) or not torch.is_grad_enabled():
            return output
        return self._tapped(
            output, meter.product(name, first_tensor((args, kwargs)), module.weight)
        )

    def _tapped(self, value: Tensor, see: See | None) -> Tensor:
        return value if see is None else tapped(value, see, self._anchor)

    def _forget(self, number: int) -> None:
        for experts in self._streamed:
            experts.forget(number)
