"""Statistics of a block's projections, gathered while the block runs."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from operator import add
from typing import Any

from torch import Tensor, nn

from workers.compress.correction import Drift
from workers.compress.hessian import Hessian
from workers.compress.inputs import Rounding
from workers.compress.ranges import Needs, Ranges
from workers.model.replay import Stop
from workers.model.tokens import real_tokens
from workers.timeline import Timeline


def same_tensor(a: Tensor, b: Tensor) -> bool:
    """Whether two live tensors are the same rows, even if viewed in different shapes."""
    if a is b:
        return True
    alike = (a.data_ptr(), a.numel(), a.shape[-1]) == (b.data_ptr(), b.numel(), b.shape[-1])
    return alike and a.is_contiguous() and b.is_contiguous()


class Observer:
    """Projections that are given the same tensor share the statistics of the first of them."""

    def __init__(
        self,
        modules: dict[str, nn.Module],
        timeline: Timeline,
        share: bool = True,
        needs: Needs | None = None,
        rounding: Rounding | None = None,
    ) -> None:
        """With a `rounding`, Hessians are of the rounded inputs, and `drifts` say what it lost."""
        self._rounding = rounding
        self.drifts: dict[str, Drift] = {}
        self._modules, self._timeline, self._share = modules, timeline, share
        self._needs = needs or Needs(hessian=True)
        self.ranges: dict[str, Ranges] = {}
        self.hessians: dict[str, Hessian] = {}
        self.tokens: Counter[str] = Counter()
        self._leaders: dict[str, dict[str, None]] = defaultdict(dict)
        self._recent: list[tuple[Tensor, int, str]] = []
        self._calls: list[str] = []
        self._whole_pass: list[str] | None = None

    @contextmanager
    def watching(self, mask: Tensor | None, stop_early: bool = False) -> Iterator[None]:
        """Observe one forward. With `stop_early` it ends at the last projection's input."""
        with ExitStack() as stack:
            for name, module in self._modules.items():
                hook = partial(self._see, name, mask, stop_early)
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            try:
                yield
            except Stop:
                pass
            finally:
                if self._whole_pass is None and set(self._calls) == set(self._modules):
                    self._whole_pass = self._calls
                self._recent, self._calls = [], []

    def groups(self) -> Iterator[tuple[list[str], Tensor | None]]:
        """Each set of projections with one input, and its Hessian if any token reached them."""
        members: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for name in self._modules:
            members[tuple(self._leaders[name])].append(name)
        for names in members.values():
            yield names, self.hessian_of(names[0])

    def hessian_of(self, name: str) -> Tensor | None:
        found = [self.hessians[by].matrix() for by in self._leaders[name] if by in self.hessians]
        return reduce(add, found) if found else None

    def gradient_of(self, name: str, weight: Tensor) -> Tensor | None:
        """Along which a weight makes up for the rounding of its input."""
        found = [self.drifts[by].total for by in self._leaders[name] if by in self.drifts]
        return weight.float() @ reduce(add, found) if found else None

    def ranges_of(self, name: str) -> Ranges | None:
        found = [self.ranges[by] for by in self._leaders[name] if by in self.ranges]
        return reduce(add, found) if found else None

    def _count(self, name: str, rows: Tensor) -> None:
        columns, needs = rows.shape[1], self._needs
        if needs.hessian:
            if name not in self.hessians:
                self.hessians[name] = Hessian(columns, rows.device)
                if self._rounding is not None:
                    self.drifts[name] = Drift(columns, columns, False, rows.device)
            seen = rows if self._rounding is None else self._rounding(rows)
            self.hessians[name].add(seen)
            if name in self.drifts:
                self.drifts[name].add_inputs(seen, rows)
        if needs.ranges:
            if name not in self.ranges:
                self.ranges[name] = Ranges.empty(columns, rows.device, needs.histogram)
            self.ranges[name].add(rows)

    def _see(
        self, name: str, mask: Tensor | None, stop_early: bool, _: nn.Module, args: Any, kwargs: Any
    ) -> None:
        x = (*args, *kwargs.values())[0]
        earlier = (
            by
            for seen, version, by in self._recent
            if same_tensor(seen, x) and version == x._version
        )
        leader = next(earlier, None) if self._share else None
        if leader is None:
            leader = name
            self._recent = [*self._recent[-3:], (x, x._version, name)]
            with self._timeline.phase("statistics"):
                self._count(name, real_tokens(x, mask))
        rows = x.numel() // x.shape[-1]
        self.tokens[name] += rows if mask is None else rows // mask.numel() * int(mask.sum())
        if rows:
            self._leaders[name][leader] = None
        self._calls.append(name)
        if stop_early and self._calls == self._whole_pass:
            raise Stop
