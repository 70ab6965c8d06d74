"""A block's stages, and the modules that can be skipped, found by running it on a few tokens."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from workers.model.replay import BlockCall, cloned, first_tensor, is_by_token, overridden
from workers.steps.step import same_tensor

_ADDITIVE = 0.02  # unexplained share of the residual stream's change; above bfloat16's rounding


@dataclass(frozen=True)
class Shortcut:
    """A module that just returns a stage's output. Once that is known, the module need not run."""

    module: str
    position: tuple[int, int] | None = None  # in a tuple, and its length; the others are unused
    reshaped: bool = False  # to the shape of the module's input
    feeder: str | None = None  # such as the norm before it, if nothing else reads that one's output

    def answers(self, output: Tensor) -> dict[str, Callable[..., Any]]:
        """Return the forwards that stand in for modules, by their names."""
        skipped = {} if self.feeder is None else {self.feeder: _first_argument}
        return {self.module: partial(self.answer, output), **skipped}

    def answer(self, output: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        output = output.clone()  # the block may add to it in place
        if self.reshaped:
            output = output.view(first_tensor((args, kwargs)).shape)
        if self.position is None:
            return output
        return tuple(output if at == self.position[0] else None for at in range(self.position[1]))


@dataclass(frozen=True)
class Stage:
    """What is solved at once: projections with one input, or a module of experts."""

    names: tuple[str, ...]
    # "irregular" projections are not called just once, on every token, as a plain product.
    kind: Literal["projections", "experts", "irregular"]
    shortcut: Shortcut | None = None
    factor: float | None = None  # by which its output is added to the residual stream, if it is


@dataclass
class _Trace:
    """What one module was called with, and what it returned."""

    input: Tensor | None  # alive, so that it can be told from later tensors
    input_version: int
    input_copy: Tensor | None
    output: Any = None
    calls: int = 1


def find_structure(
    block: nn.Module,
    prefix: str,
    make_call: Callable[[], BlockCall],
    shape: tuple[int, ...],
    projections: list[str],
    experts: list[str],
) -> tuple[list[Stage], BlockCall, Any]:
    """Return the stages in order, the call that they were found on, and the block's output."""
    modules = dict(block.named_modules(prefix=prefix))
    call = make_call()
    hidden = first_tensor((call.args, call.kwargs)).clone()
    traces, output = _trace(modules, prefix, call)
    batch, length = shape

    def is_regular(name: str) -> bool:
        trace = traces.get(name)
        module = modules[name]
        if trace is None or trace.calls > 1 or trace.input_copy is None or ".experts." in name:
            return False
        x = trace.input_copy
        if not is_by_token(x, batch, length) or x.numel() != batch * length * module.in_features:
            return False
        product = F.linear(x, module.weight, module.bias).float()
        if not isinstance(trace.output, Tensor) or trace.output.shape != product.shape:
            return False
        return bool((trace.output.float() - product).norm() <= 0.01 * product.norm())

    regular = set(filter(is_regular, projections))
    irregular = [name for name in projections if name not in regular]
    groups: list[list[str]] = []
    for name in (name for name in traces if name in regular or name in experts):
        joinable = (group for group in groups if {name, group[0]} <= regular)
        if group := next((g for g in joinable if _same_input(traces[g[0]], traces[name])), None):
            group.append(name)
        else:
            groups.append([name])
    branches = [n for n in traces if n in experts or isinstance(modules[n], nn.Linear)]
    factors = _residual_factors(hidden, traces, branches, output)
    stages = []
    for at, (name, *others) in enumerate(groups):
        later = [each for following in groups[at + 1 :] for each in following]
        later += irregular if name in experts else []
        stage = Stage((name, *others), "experts" if name in experts else "projections")
        if not others:
            shortcut = _shortcut(name, prefix, traces, later)
            stage = replace(stage, shortcut=shortcut, factor=factors.get(name))
        stages.append(stage)

    def gives_the_same(skipped: list[Stage], spoiled: str | None = None) -> bool:
        """Try these stages' shortcuts, with NaN as the output of the `spoiled` module."""
        answers: dict[nn.Module, Callable[..., Any]] = {
            modules[shortcut.module]: partial(shortcut.answer, traces[each.names[0]].output)
            for each in skipped
            if (shortcut := each.shortcut)
        }
        if spoiled is not None:
            answers[modules[spoiled]] = lambda *args, **kw: _first_argument(*args, **kw) * torch.nan
        again = make_call()
        try:
            with overridden(answers):
                new_output = block(*again.args, **again.kwargs)
        except (TypeError, AttributeError, ValueError, RuntimeError):  # it used what was left out
            return False
        return _equal_tensors((new_output, again.shared()), (output, call.shared()))

    if not gives_the_same(stages):
        stages = [replace(stage, shortcut=None) for stage in stages]
    for at, stage in enumerate(stages):
        if stage.shortcut is not None:
            feeder = _feeder(stage.shortcut.module, modules, traces)
            if feeder and gives_the_same([stage], spoiled=feeder):
                stages[at] = replace(stage, shortcut=replace(stage.shortcut, feeder=feeder))
        elif stage.kind == "experts" or stage.factor:
            # An output that is needed again is kept in any case, even if no parent can be skipped.
            stages[at] = replace(stage, shortcut=Shortcut(stage.names[0]))
    return _with_irregular(stages, irregular, traces), call, output


def _with_irregular(
    stages: list[Stage], names: list[str], traces: dict[str, _Trace]
) -> list[Stage]:
    """Insert irregular projections where a pass first reaches them: first, or after experts."""
    order = {name: at for at, name in enumerate(traces)}
    ends = [at + 1 for at, stage in enumerate(stages) if stage.kind == "experts"]
    places: dict[int, list[str]] = {}
    for name in names:
        passed = [at for at in ends if order[stages[at - 1].names[0]] < order.get(name, -1)]
        places.setdefault(max(passed, default=0), []).append(name)
    for at in sorted(places, reverse=True):
        stages.insert(at, Stage(tuple(places[at]), "irregular"))
    return stages


def _trace(
    modules: dict[str, nn.Module], prefix: str, call: BlockCall
) -> tuple[dict[str, _Trace], Any]:
    """Record each module's input and output, in the order in which the modules were called."""
    traces: dict[str, _Trace] = {}

    def before(name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        if name in traces:
            traces[name].calls += 1
            return
        x = next((each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)), None)
        traces[name] = _Trace(x, 0 if x is None else x._version, cloned(x))

    def after(name: str, _: nn.Module, args: Any, output: Any) -> None:
        traces[name].output = cloned(output)

    with ExitStack() as stack:
        for name, module in modules.items():
            if name != prefix:
                hook = partial(before, name)
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(partial(after, name)))
        return traces, modules[prefix](*call.args, **call.kwargs)


def _same_input(a: _Trace, b: _Trace) -> bool:
    assert a.input is not None and b.input is not None  # both projections are regular
    return same_tensor(a.input, b.input) and a.input_version == b.input_version


def _equal_tensors(value: Any, expected: Any) -> bool:
    ours, theirs = tree_leaves(value), tree_leaves(expected)
    return len(ours) == len(theirs) and all(
        isinstance(a, Tensor) and torch.equal(a, b)
        for a, b in zip(ours, theirs, strict=True)
        if isinstance(b, Tensor)
    )


def _shortcut(
    name: str, prefix: str, traces: dict[str, _Trace], later: list[str]
) -> Shortcut | None:
    """Find the outermost module below the block that returns this stage's output as it is."""
    output = traces[name].output
    found = None
    parent = name.rpartition(".")[0]
    while parent != prefix and isinstance(output, Tensor):
        trace = traces.get(parent)
        if any(each.startswith(f"{parent}.") for each in later):
            break
        if trace is not None and trace.calls == 1:
            parts = trace.output if isinstance(trace.output, tuple) else (trace.output,)
            for at, part in enumerate(parts):
                if isinstance(part, Tensor) and torch.equal(part.flatten(), output.flatten()):
                    reshaped = part.shape != output.shape
                    if reshaped and (trace.input is None or trace.input.shape != part.shape):
                        continue
                    position = (at, len(parts)) if isinstance(trace.output, tuple) else None
                    found = Shortcut(parent, position, reshaped)
        parent = parent.rpartition(".")[0]
    return found


def _feeder(name: str, modules: dict[str, nn.Module], traces: dict[str, _Trace]) -> str | None:
    """Return the module that ran just before this one, if it gave its input and has no matrix."""
    before = list(traces)[: list(traces).index(name)]
    x = traces[name].input_copy
    if not before or x is None:
        return None
    trace = traces[before[-1]]
    if trace.calls > 1 or trace.input is None or not isinstance(trace.output, Tensor):
        return None
    is_alike = (trace.input.shape, trace.input.dtype) == (x.shape, x.dtype)
    has_matrix = any(each.ndim > 1 for each in modules[before[-1]].parameters())
    return before[-1] if is_alike and not has_matrix and torch.equal(trace.output, x) else None


def _first_argument(*args: Any, **kwargs: Any) -> Tensor:
    return first_tensor((args, kwargs))


def _residual_factors(
    hidden: Tensor, traces: dict[str, _Trace], branches: list[str], output: Any
) -> dict[str, float]:
    """Find which outputs are added to the residual stream, and times what.

    A later tensor that is the block's input plus multiples of earlier outputs shows them. An
    output that is normalized or gated before it is added fits no such sum, and gets no factor.
    """

    def rows(tensor: Any) -> Tensor | None:
        fits = isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.ndim > 0
        fits = fits and (tensor.numel(), tensor.shape[-1]) == (hidden.numel(), hidden.shape[-1])
        return tensor.reshape(-1, hidden.shape[-1]).cpu().double() if fits else None

    start = rows(hidden)
    if start is None:
        return {}
    weight = start.norm(dim=1, keepdim=True).clamp(min=1e-12).reciprocal()  # tokens count alike
    order = {name: at for at, name in enumerate(traces)}
    outputs = {name: y for name in branches if (y := rows(traces[name].output)) is not None}
    variants = [(order[name], rows(trace.input_copy)) for name, trace in traces.items()]
    factors: dict[str, float] = {}
    for at, variant in [*variants, (len(traces), rows(first_tensor(output)))]:
        names = [name for name in outputs if order[name] < at]
        if variant is None or not names:
            continue
        terms = torch.stack([(t * weight).flatten() for t in (start, *map(outputs.get, names))], 1)
        target = (variant * weight).flatten()
        gram = terms.T @ terms
        if not gram.isfinite().all() or not target.isfinite().all():
            continue
        fit = torch.linalg.pinv(gram, rtol=1e-12, hermitian=True) @ (terms.T @ target)
        sizes = fit.abs() * gram.diagonal().sqrt()
        missed = (terms @ fit - target).norm()
        change = (terms[:, 1:] @ fit[1:]).norm()
        if missed > _ADDITIVE * change or sizes[0] < 1e-3 * change:
            continue
        for name, factor, size in zip(names, fit[1:] / fit[0], sizes[1:], strict=True):
            if size > max(10 * missed, 1e-3 * change):
                factors.setdefault(name, float(f"{factor:.4g}"))
    return factors
