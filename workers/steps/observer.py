"""Collecting the input statistics that steps ask for, with hooks on a block's forwards."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial, reduce
from operator import add, or_
from typing import Any

from torch import Tensor, nn

from workers.compress.correction import Drift
from workers.compress.inputs import Rounding
from workers.compress.ranges import Needs
from workers.model.replay import Stop
from workers.model.tokens import Masks, real_tokens
from workers.steps.block import BlockState
from workers.steps.observed import Observed
from workers.steps.statistics import Statistics
from workers.steps.step import Step


def same_tensor(a: Tensor, b: Tensor) -> bool:
    """Whether two live tensors are the same rows, even if viewed in different shapes."""
    if a is b:
        return True
    alike = (a.data_ptr(), a.numel(), a.shape[-1]) == (b.data_ptr(), b.numel(), b.shape[-1])
    return alike and a.is_contiguous() and b.is_contiguous()


class Observer:
    """Collects the statistics of the inputs that some steps ask for.

    With `share`, modules that are given the same tensor share the statistics of the first.

    Ranks with different data might disagree on which do, so it is only for a group of one.
    """

    def __init__(
        self,
        block: BlockState,
        steps: Sequence[Step],
        share: bool = False,
        rounding: Rounding | None = None,
    ) -> None:
        """With a `rounding`, Hessians are of the rounded inputs, and drifts hold its error."""
        wanted = [pair for step in steps for pair in step.inputs.items()]
        self._block = block
        self._steps = steps
        self._share = share
        self._rounding = rounding
        self._needs = reduce(or_, (needs for _, needs in wanted), Needs())
        self._modules = {name: block.model.module.get_submodule(name) for name, _ in wanted}
        self._statistics: dict[str, Statistics] = {}
        self._leaders: dict[str, dict[str, None]] = defaultdict(dict)
        self._recent: list[tuple[Tensor, int, str]] = []
        self._calls: list[str] = []
        self._whole_pass: list[str] | None = None

    @contextmanager
    def watching(self, masks: Masks, needs_output: bool = False) -> Iterator[None]:
        """Observe one forward, which ends as soon as nothing more of it is needed."""
        stop_early = not needs_output and not any(s.sees_whole_forward for s in self._steps)
        with ExitStack() as stack:
            for step in self._steps:
                stack.enter_context(step.watching(masks))
            for name, module in self._modules.items():
                hook = partial(self._see, name, masks, stop_early)
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            with suppress(Stop):
                yield
        if self._whole_pass is None and set(self._calls) == set(self._modules):
            self._whole_pass = self._calls
        self._recent = []
        self._calls = []

    def finish(self) -> Observed:
        @cache
        def total(leaders: tuple[str, ...]) -> Statistics:
            return reduce(add, map(self._statistics.__getitem__, leaders))

        inputs = {name: total(tuple(leaders)) for name, leaders in self._leaders.items()}
        self._statistics = {}
        return Observed(self._block.device, self._needs, inputs)

    def _see(
        self, name: str, masks: Masks, stop_early: bool, _: nn.Module, args: Any, kwargs: Any
    ) -> None:
        x = (*args, *kwargs.values())[0]
        guide = self._block.guide
        earlier = (
            by
            for seen, version, by in self._recent
            if same_tensor(seen, x) and version == x._version
            if guide.weighting_of(by) == guide.weighting_of(name)
        )
        leader = next(earlier, None) if self._share else None
        if leader is None:
            leader = name
            self._recent = [*self._recent[-3:], (x, x._version, name)]
            with self._block.phase("statistics"):
                self._count(name, real_tokens(x, masks.counted), guide.by_row(name, x, masks))
        if x.numel():
            self._leaders[name][leader] = None
        self._calls.append(name)
        if stop_early and self._calls == self._whole_pass:
            raise Stop

    def _count(self, name: str, rows: Tensor, weights: Tensor | None) -> None:
        if name not in self._statistics:
            columns = rows.shape[1]
            drift = None
            if self._rounding is not None and self._needs.hessian:
                drift = Drift(columns, columns, False, rows.device)
            self._statistics[name] = Statistics(
                columns, rows.device, self._needs, drift, self._rounding
            )
        self._statistics[name].add(rows, weights, partner=rows)
