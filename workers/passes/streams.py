"""One worker's samples in both models' activations, moved through a block stage by stage.

Each stage runs the block from its start and stops at the stage's input. Finished parts answer
from memory, so all the partial passes together cost about one forward for each model.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from workers.compress.inputs import Rounding
from workers.model.folds import swapped
from workers.model.local import LocalModel
from workers.model.replay import BlockCall, Carry, Stop, overridden
from workers.passes.stages import Shortcut, Stage, first_tensor
from workers.spill import SpillStore

Stream = Literal["compressed", "original"]


@dataclass
class Work:
    """A micro-batch part of the way through a block."""

    number: int
    carries: dict[Stream, Carry]
    known: dict[Stream, dict[Shortcut, Tensor]] = field(default_factory=dict)
    # The original model's residual stream, and its gap to the compressed one's, so far.
    residual: Tensor | None = None
    drift: Tensor | None = None
    # A stage and its compressed input, whose output must wait until the stage is solved.
    pending: tuple[Stage, Tensor] | None = None

    @property
    def mask(self) -> Tensor | None:
        return self.carries["compressed"].padding_mask

    def learn(self, stream: Stream, stage: Stage, output: Tensor) -> None:
        assert stage.shortcut is not None
        self.known.setdefault(stream, {})[stage.shortcut] = output
        if not stage.factor or self.residual is None or self.drift is None:
            return
        output = output.view_as(self.drift)
        if stream == "original":
            self.residual = self.residual.add(output, alpha=stage.factor)
        self.drift = self.drift.add(
            output, alpha=stage.factor * (1 if stream == "original" else -1)
        )

    def importance(self, stage: Stage) -> Tensor | None:
        """How much an error in the stage's output counts at each token, as `[batch, tokens, 1]`.

        The residual stream is normalized before it is read, so the error counts against its size.
        """
        if not stage.factor or self.residual is None:
            return None
        return self.residual.square().mean(-1, keepdim=True).add_(1e-6).rsqrt_()


class Streams:
    def __init__(
        self,
        model: LocalModel,
        index: int,
        spill: SpillStore,
        numbers: list[int],
        call_for: Callable[[Carry], BlockCall],
    ) -> None:
        self._model, self._block = model, model.blocks[index]
        self._banks = model.banks[index]
        self._spill, self.numbers, self._call_for = spill, numbers, call_for
        self._rounded: dict[nn.Parameter, Tensor] = {}
        self._inputs: dict[nn.Module, Rounding] = {}
        self._last: tuple[Tensor, int, Rounding, Tensor] | None = None
        # Entered around each forward of the compressed stream.
        self.contexts: list[Callable[[], AbstractContextManager[None]]] = []

    def set_rounded(self, name: str, weight: Tensor, inputs: Rounding | None = None) -> None:
        """From now on the compressed stream uses this weight, and rounds the projection's input."""
        self.set_parameter(f"{name}.weight", weight)
        if inputs is not None:
            self._inputs[self._model.module.get_submodule(name)] = inputs

    def set_parameter(self, name: str, value: Tensor) -> None:
        parameter = self._model.module.get_parameter(name)
        self._rounded[parameter] = value.to(parameter)

    def call(self, work: Work) -> BlockCall:
        """The block's arguments in the compressed stream."""
        return self._call_for(work.carries["compressed"])

    @contextmanager
    def opened(self, number: int) -> Iterator[Work]:
        """A micro-batch, with the last stage's output filled in. Changes to it are stored."""
        work: Work = self._spill.take(("work", number))
        if work.pending is not None:
            (stage, x), work.pending = work.pending, None
            with self._weights("compressed"):
                work.learn("compressed", stage, self._model.module.get_submodule(stage.names[0])(x))
        yield work
        self._spill.put(("work", number), work)

    def arguments(self, work: Work, stage: Stage) -> dict[Stream, BlockCall]:
        """What the stage is called with in each stream, where it is called at all."""
        found: dict[Stream, BlockCall] = {}
        hidden: dict[Stream, Tensor] = {}

        def catch(stream: Stream, /, *args: Any, **kwargs: Any) -> None:
            found[stream] = BlockCall(args, kwargs)
            raise Stop

        for stream, carry in work.carries.items():
            call = self._call_for(carry)
            if work.drift is None and stage.factor:
                hidden[stream] = first_tensor((call.args, call.kwargs)).float().clone()
            stops = {
                self._model.module.get_submodule(n): partial(catch, stream) for n in stage.names
            }
            with suppress(Stop), overridden(dict(stops)):
                self._run(work, stream, call)
        if len(hidden) == 2:
            work.residual = hidden["original"]
            work.drift = work.residual - hidden["compressed"]
        return found

    def run_compressed(self, work: Work) -> None:
        """Run as far as can be without other workers: to the end, or to experts not yet run."""

        def stop(*_: Any, **__: Any) -> None:
            raise Stop

        with suppress(Stop), overridden({bank.module: stop for bank in self._banks}):
            self._run(work, "compressed", self.call(work))

    def finish(self) -> None:
        """Take every micro-batch to the end of the block."""
        for number in self.numbers:
            with self.opened(number) as work:
                for stream, carry in work.carries.items():
                    call = self._call_for(carry)
                    output = self._run(work, stream, call)
                    work.carries[stream] = self._model.replay.advance(carry, call, output)
                work.known, work.residual, work.drift = {}, None, None

    def _run(self, work: Work, stream: Stream, call: BlockCall) -> Any:
        answers: dict[nn.Module, Callable[..., Any]] = {
            self._model.module.get_submodule(shortcut.module): partial(shortcut.answer, output)
            for shortcut, output in work.known.get(stream, {}).items()
        }
        with overridden(answers), self._weights(stream):
            return self._block(*call.args, **call.kwargs)

    @contextmanager
    def _weights(self, stream: Stream) -> Iterator[None]:
        with ExitStack() as stack:
            if stream == "compressed":
                stack.enter_context(swapped(self._rounded))
                for module in self._inputs:
                    hook = module.register_forward_pre_hook(self._round, with_kwargs=True)
                    stack.enter_context(hook)
                for context in self.contexts:
                    stack.enter_context(context())
                stack.callback(setattr, self, "_last", None)
            yield

    def _round(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Projections that share an input and its rounding have it rounded once."""
        x, rounding, last = first_tensor((args, kwargs)), self._inputs[module], self._last
        if last is None or last[0] is not x or last[1] != x._version or last[2] is not rounding:
            self._last = last = (x, x._version, rounding, rounding(x))
        return tree_map_only(Tensor, lambda each: last[3] if each is x else each, (args, kwargs))
