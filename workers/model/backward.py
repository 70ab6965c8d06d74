"""Gradients from the head, through a block, and through all that blocks pass on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from workers.cuda.device import deterministic_attention_backward, without_cudnn_attention
from workers.errors import first_line
from workers.model.local import Head
from workers.model.replay import Activations, first_tensor, without_cache
from workers.model.twin import probe_input, running

Gradients = Sequence[Tensor | None]  # None stands for zeros
GradientHook = Callable[[Tensor], None]  # takes the gradient at an output
Found = TypeVar("Found")

_LOGITS_AT_ONCE = {"cpu": 1 << 23, "cuda": 1 << 27}
_FLOAT16_SCALE = 64.0


class GradientMeter(Generic[Found]):
    """Measures something in one block's backward. This base class measures nothing.

    Most methods are called in the forward pass, and return an optional gradient hook.
    """

    projections: Sequence[str] = ()  # the modules for which `product` is called

    def begin(self, number: int, activations: Activations) -> None:
        """Called before each micro-batch's forward."""

    def product(self, name: str, x: Tensor, weight: Tensor) -> GradientHook | None:
        """Called for a projection's input `x`. The hook gets the gradient at its output."""
        return None

    def expert_product(
        self, name: str, expert: int, leaf: str, x: Tensor, weight: Tensor
    ) -> GradientHook | None:
        """Called as `product` is, for the matrix `leaf` of one expert in the module `name`."""
        return None

    def experts_output(self, name: str, output: Tensor) -> GradientHook | None:
        """Called for the output of a module of experts. The hook gets its gradient."""
        return None

    def block_output(self) -> GradientHook | None:
        """Called after the backward. The hook gets the gradient at the block's hidden state."""
        return None

    def finish(self) -> Found | None:
        """Return what was found, after the last micro-batch."""
        return None


@contextmanager
def differentiating(module: nn.Module | None = None) -> Iterator[None]:
    """Enable gradients, with the backward on this thread, whose streams and timeline it uses.

    State that the `module` keeps from its forward is cut from the graph afterwards.
    """
    try:
        with (
            torch.enable_grad(),
            torch.autograd.set_multithreading_enabled(False),
            without_cudnn_attention(),
        ):
            yield
    finally:
        for state in map(vars, module.modules() if module is not None else ()):
            for name, value in state.items():
                if isinstance(value, Tensor) and value.grad_fn is not None:
                    state[name] = value.detach()


def gradients_of(outputs: Sequence[Tensor], given: Gradients, inputs: list[Tensor]) -> Gradients:
    """Return the gradients of `inputs`, from those `given` for `outputs`."""
    pairs = zip(outputs, given, strict=True)
    used = [(y, g) for y, g in pairs if g is not None and y.requires_grad]
    if not used:
        return [None] * len(inputs)
    ends = [y for y, _ in used]
    with deterministic_attention_backward(ends):
        return torch.autograd.grad(ends, inputs, [g for _, g in used], allow_unused=True)


def carried(activations: Activations) -> list[Tensor]:
    """Return the tensors that earlier blocks have made, in a fixed order."""
    leaves = tree_leaves((activations.outputs, activations.shared))
    return [each for each in leaves if isinstance(each, Tensor) and each.is_floating_point()]


def tracked(activations: Activations) -> tuple[Activations, list[Tensor]]:
    """Return a copy in which a graph starts at each `carried` tensor, and those starts."""
    starts = []

    def start(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        starts.append(tensor.detach().requires_grad_())
        return starts[-1]

    outputs = tree_map_only(Tensor, start, activations.outputs)
    # The replay copies the outputs itself, but a block may change what is shared in place.
    shared = tree_map_only(Tensor, lambda each: start(each).clone(), activations.shared)
    return replace(activations, outputs=outputs, shared=shared), starts


def tapped(value: Tensor, see: GradientHook | None, anchor: Tensor) -> Tensor:
    """Return `value`, whose gradient goes to `see` whenever that of `anchor` is asked for."""
    if see is None:
        return value

    def backward(gradient: Tensor) -> Gradients:
        see(gradient)
        return gradient, None

    return spliced(value, backward, value, anchor)


def spliced(output: Tensor, backward: Callable[[Tensor], Gradients], *inputs: Tensor) -> Tensor:
    """Put `output` in the graph as a function of `inputs`, whose gradients `backward` gives."""
    return _Spliced.apply(output.detach(), backward, *inputs)


def loss_scale(dtype: torch.dtype) -> float:
    """Return the factor on the loss, without which most gradients are too small for float16."""
    return _FLOAT16_SCALE if dtype == torch.float16 else 1.0


def draws_for(tokens: int, seed: int) -> Tensor:
    """Return a random number for each token, which draws the same label on any worker."""
    return torch.rand(tokens, generator=torch.Generator().manual_seed(seed % (1 << 63)))


def head_gradients(head: Head, activations: Activations, draws: Tensor) -> Gradients:
    """Return the gradients of all that the last block passes on, for labels that the model draws.

    Such gradients have the model's Fisher information as their covariance, which is the curvature
    of the KL from it. The text's own next tokens would give that of another loss.
    """
    _, counted, places = activations.masks
    assert places is not None
    total: list[Tensor | None] = []
    every = torch.arange(places.shape[1], device=places.device)
    most = _LOGITS_AT_ONCE.get(places.device.type, _LOGITS_AT_ONCE["cuda"])
    for positions in head.chunks(len(places), every, most):
        with differentiating():
            before, starts = tracked(activations)
            logits = head.logits(before, positions)
        slope = _cross_entropy_gradient(logits.detach(), draws[places[:, positions]])
        if counted is not None:
            slope.masked_fill_(~counted[:, positions, None], 0)
        with differentiating():
            found = gradients_of([logits], [slope.to(logits.dtype)], starts)
        pairs = zip_longest(total, found)
        total = [new if old is None or new is None else old + new for old, new in pairs]
    return total


def backward_obstacle(twin: nn.Module, blocks: list[str]) -> str | None:
    """Return why no gradient can be taken through these blocks of the twin, or None."""
    anchor = torch.zeros((), requires_grad=True)
    cut: list[str] = []

    def enter(_: nn.Module, args: Any, kwargs: Any) -> Any:
        hidden = first_tensor((args, kwargs))
        return tree_map_only(Tensor, lambda x: x + anchor if x is hidden else x, (args, kwargs))

    def leave(name: str, _: nn.Module, args: Any, output: Any) -> None:
        if not first_tensor(output).requires_grad:
            cut.append(name)

    inputs = {name: each[:1] for name, each in probe_input(twin).items()}
    with running(twin), differentiating(twin), ExitStack() as stack:
        first = twin.get_submodule(blocks[0])
        stack.enter_context(first.register_forward_pre_hook(enter, with_kwargs=True))
        for name in blocks:
            hook = partial(leave, name)
            stack.enter_context(twin.get_submodule(name).register_forward_hook(hook))
        try:
            output = first_tensor(twin(**inputs, **without_cache(twin)))
            if cut:
                return f"the output of {cut[0]} is cut off from its input"
            (gradient,) = torch.autograd.grad(output.square().mean(), anchor)
        except Exception as error:  # whatever the model's own code raises
            return first_line(error)
    return None if gradient.isfinite() else "its gradients are not finite"


class _Spliced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, backward: Any, *inputs: Tensor) -> Tensor:
        ctx.given = backward
        return output.clone()  # the model may change it in place

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.given(*gradients)


def _cross_entropy_gradient(logits: Tensor, draws: Tensor) -> Tensor:
    chances = logits.softmax(-1, dtype=torch.float32)
    below = chances.cumsum(-1)
    labels = torch.searchsorted(below, draws[..., None] * below[..., -1:], right=True)
    labels.clamp_(max=chances.shape[-1] - 1)
    chances.scatter_(-1, labels, chances.gather(-1, labels) - 1)
    scale = loss_scale(logits.dtype)
    return chances if scale == 1 else chances.mul_(scale)
