"""Taking a call's micro-batches through an owner's blocks, forward and back."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from workers.comm.group import Group
from workers.context import WorkerContext
from workers.model.backward import Gradients, carried
from workers.model.replay import Activations, BlockCall, first_tensor
from workers.owner.batches import Batch, Batches
from workers.owner.model import OwnedModel
from workers.owner.relay import Key, Relay
from workers.passes.sweep.block import Inputs, SweptBlock
from workers.passes.sweep.head import draws_for, head_gradients, loss_scale
from workers.passes.sweep.meter import Meter

CallFor = Callable[[Activations], BlockCall]


class _NoMeter(Meter[None]):
    def product(self, name: str, x: Tensor, weight: Tensor) -> None:
        return None

    def finish(self) -> None:
        return None


@dataclass(frozen=True)
class Flow:
    """A micro-batch goes on as soon as a block has run on it, so the owners overlap."""

    context: WorkerContext
    alone: Group
    model: OwnedModel
    relay: Relay
    tag: str
    count: int  # of micro-batches

    @contextmanager
    def calls(self, index: int) -> Iterator[CallFor]:
        """For passes over an onloaded block. Streamed experts load once for all of them."""
        block = self.model.blocks[index]
        with ExitStack() as stack:
            call_for = stack.enter_context(self.model.trunk())
            for experts in self.model.streamed(index) if self.count > 1 else ():
                calls = (call_for(activations) for _, activations in self._inputs(index))
                forwards = (partial(block, *call.args, **call.kwargs) for call in calls)
                stack.enter_context(experts.run_ahead(self.context, self.alone, forwards))
            yield call_for

    def batches(self, index: int, call_for: CallFor, with_gradients: bool) -> Batches:
        def make(number: int) -> Batch:
            activations = self.relay.peek(Key(self.tag, index, number))
            gradient = None
            if with_gradients:
                scaled = self.relay.peek(Key(self.tag, index, number, "gradient"))
                gradient = scaled.float() / loss_scale(self.model.spec.dtype)
            return Batch(call_for(activations), activations, gradient)

        return Batches(self.count, make)

    def pass_on(self, index: int, call_for: CallFor, keep: bool) -> None:
        """Run an onloaded block. Unless it is to `keep` them, its inputs are discarded."""
        for number, activations in self._inputs(index):
            call = call_for(activations)
            output = self.model.blocks[index](*call.args, **call.kwargs)
            after = self.model.replay.advance(activations, call, output)
            used = None if keep else Key(self.tag, index, number)
            self.relay.post(Key(self.tag, index + 1, number), after, replacing=used)
            if used is not None:
                self.relay.discard(used)

    def run_block(self, index: int, keep: bool = False) -> None:
        with self.model.onloaded(index, self.model.after(index)), self.calls(index) as call_for:
            self.pass_on(index, call_for, keep)

    def discard(self, index: int) -> None:
        for number in range(self.count):
            self.relay.discard(Key(self.tag, index, number))
            self.relay.discard(Key(self.tag, index, number, "gradient"))

    def forward(self) -> list[Any]:
        """On the head's owner, the model's output for each micro-batch."""
        for index in self.model.owned:
            self.run_block(index)
        return [
            tree_map_only(Tensor, Tensor.cpu, finish(activations))
            for finish, _, activations in self._at_head()
        ]

    def sweep(self, tokens: int, seed: int) -> None:
        """Leave the gradient at each block's output with its owner, and the first block's inputs.

        A block's inputs give way to its gradients, so nothing is saved by running blocks again.
        """
        model = self.model
        for index in model.owned:
            self.run_block(index, keep=True)
        draws = draws_for(tokens, seed).to(model.device)
        for finish, number, activations in self._at_head():
            found = head_gradients(model.module, finish, activations, draws)
            self._send_back(number, activations, found)
        for index in reversed(model.owned):
            if index:
                self._backward(index)
            for number in () if index else range(self.count):
                self._keep_gradient(index, number)

    def _backward(self, index: int) -> None:
        model = self.model
        inputs = partial(self._inputs, index)
        meter = _NoMeter([])

        def given(number: int) -> Gradients:
            return self.relay.peek(Key(self.tag, index, number, "backward"))[0]

        # The first block has no backward, so it is not prefetched.
        with model.onloaded(index, model.after(index, -1) or None), model.trunk() as call_for:
            block = SweptBlock(self.context, self.alone, model, index, call_for)
            block.run_streamed_experts(inputs)
            block.backward_streamed_experts(inputs, given, meter)
            for number, activations in inputs():
                found = block.backward(number, activations, given(number), meter)
                self.relay.discard(Key(self.tag, index, number))
                self._keep_gradient(index, number)
                self._send_back(number, activations, found)

    def _send_back(self, number: int, activations: Activations, found: Gradients) -> None:
        """With all that the backward needs goes the one gradient that the user is given."""
        hidden = first_tensor(activations.outputs[-1])
        pairs = zip(carried(activations), found, strict=True)
        own = next(gradient for tensor, gradient in pairs if tensor is hidden)
        value = (list(found), torch.zeros_like(hidden) if own is None else own)
        self.relay.post(Key(self.tag, len(activations.outputs) - 1, number, "backward"), value)

    def _keep_gradient(self, index: int, number: int) -> None:
        arrived = Key(self.tag, index, number, "backward")
        _, own = self.relay.peek(arrived)
        self.relay.post(Key(self.tag, index, number, "gradient"), own, replacing=arrived)

    def _at_head(self) -> Iterator[tuple[Callable[..., Any], int, Activations]]:
        model = self.model
        if not model.has_head:
            return
        end = model.working_on = len(model.blocks)
        with model.head() as finish:
            for number in range(self.count):
                yield finish, number, self.relay.take(Key(self.tag, end, number))

    def _inputs(self, index: int) -> Inputs:
        for number in range(self.count):
            yield number, self.relay.peek(Key(self.tag, index, number))
