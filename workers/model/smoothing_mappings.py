"""Finding smoothing mappings: norms and projections that can absorb their readers' channel scales.

Each candidate's output is rescaled, and it is kept only if undoing that at its readers restores the
block's output. So no family needs a table, and a norm that feeds the residual stream is left alone.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from workers.model.experts import find_experts
from workers.model.replay import BlockCall, Replay, cloned, swapped
from workers.model.targets import SmoothingMapping
from workers.model.twin import ModelTraits, probe_input, running

_CLOSE = 1e-4


def find_mappings(twin: nn.Module, traits: ModelTraits) -> list[list[SmoothingMapping]]:
    """Find each block's mappings, on the twin that `observe` has made."""
    replay = Replay(twin, traits.blocks, torch.device("cpu"))
    activations = traits.activations_of(probe_input(twin))
    known = {}  # blocks of one kind have the same mappings
    found = []
    with running(twin):
        for name, block in zip(traits.blocks, replay.blocks, strict=True):
            call = replay.call(activations)
            output = block(*call.args, **call.kwargs)
            shapes = tuple((leaf, each.shape) for leaf, each in block.named_parameters())
            kind = (type(block), shapes, len(tree_leaves(call.shared())))
            if kind not in known:
                by_token = {n.removeprefix(f"{name}.") for n in traits.by_token}
                search = _Search(block, partial(replay.call, activations), by_token)
                known[kind] = list(search.mappings())
            found.append([_within(name, mapping) for mapping in known[kind]])
            activations = replay.advance(activations, call, output)
    return found


def block_results(block: nn.Module, call: BlockCall) -> list[Tensor]:
    """Run a block, and return all that later blocks see of it."""
    leaves = tree_leaves((block(*call.args, **call.kwargs), call.shared()))
    return [
        each.clone() for each in leaves if isinstance(each, Tensor) and each.is_floating_point()
    ]


def _within(block: str, mapping: SmoothingMapping) -> SmoothingMapping:
    return replace(
        mapping,
        source=f"{block}.{mapping.source}",
        readers=tuple(f"{block}.{name}" for name in mapping.readers),
        watched=f"{block}.{mapping.watched}",
    )


@dataclass
class _Rescaling:
    """What the readers saw when one source's output was multiplied by `factors`."""

    factors: Tensor
    rows: Tensor | None = None
    readers: tuple[str, ...] = ()


class _Search:
    """Tries each norm and projection of one block as the source of a mapping."""

    def __init__(
        self, block: nn.Module, make_call: Callable[[], BlockCall], by_token: set[str]
    ) -> None:
        self._run = lambda: block_results(block, make_call())
        self._by_token = by_token
        self._modules = {name: module for name, module in block.named_modules() if name}
        self._widths = {spec.name: spec.hidden for spec in find_experts(block, "")}
        for name, module in self._modules.items():
            weight = module._parameters.get("weight")
            if weight is not None and weight.ndim == 2 and not isinstance(module, nn.Embedding):
                self._widths[name] = weight.shape[1]
        self._inputs: dict[str, list[Tensor]] = {}
        with self._before(self._note):
            self._expected = self._run()

    def mappings(self) -> Iterator[SmoothingMapping]:
        taken: set[str] = set()
        for name, module in self._modules.items():
            weight = module._parameters.get("weight")
            if weight is None or not (weight.ndim == 1 or isinstance(module, nn.Linear)):
                continue
            for rows in self._row_ranges(len(weight), whole=weight.ndim == 1):
                factors = torch.ones(len(weight))
                factors[rows] = torch.linspace(1.25, 3, len(factors[rows]))
                mapping = self._mapping(name, module, factors)
                if mapping is not None and not taken & set(mapping.readers):
                    taken |= set(mapping.readers)
                    yield mapping
                    break

    def _row_ranges(self, rows: int, whole: bool) -> list[slice]:
        """Return all rows, and those that may be a fused projection's values."""
        widths = {width for width in self._widths.values() if width < rows and not whole}
        lengths = {rows} | {(rows - width) // 2 for width in widths} | widths
        ranges = [slice(rows - length, rows) for length in sorted(lengths, reverse=True) if length]
        return ranges + ([slice(rows // 2)] if rows // 2 in widths else [])

    def _mapping(self, name: str, module: nn.Module, factors: Tensor) -> SmoothingMapping | None:
        if isinstance(module, nn.Linear):
            with module.register_forward_hook(lambda _, args, output: output * factors):
                return self._try(name, factors, None)
        for offset in (0.0, 1.0):
            with swapped(_scaled_norm(module, factors, offset)):
                if (mapping := self._try(name, factors, offset)) is not None:
                    return mapping
        return None

    def _try(self, source: str, factors: Tensor, offset: float | None) -> SmoothingMapping | None:
        """Run the block, whose `source` has been scaled, with the factors undone at each reader."""
        trial = _Rescaling(factors)
        left = {name: list(inputs) for name, inputs in self._inputs.items()}
        try:
            with self._before(partial(self._undo, trial, left)):
                results = self._run()
        except (_Changed, RuntimeError, TypeError):  # the last two: its output is no plain tensor
            return None
        same = len(results) == len(self._expected) and all(map(_close, results, self._expected))
        watched = next((each for each in trial.readers if each in self._by_token), None)
        if not same or trial.rows is None or watched is None:
            return None
        return SmoothingMapping(source, tuple(trial.rows.tolist()), trial.readers, watched, offset)

    def _note(self, name: str, x: Tensor) -> Tensor:
        self._inputs.setdefault(name, []).append(cloned(x))
        return x

    def _undo(
        self, trial: _Rescaling, left: dict[str, list[Tensor]], name: str, x: Tensor
    ) -> Tensor:
        """Restore a reader's input, which may differ only by one of the factors in each channel."""
        if not left.get(name) or (before := left[name].pop(0)).shape != x.shape:
            raise _Changed
        if _close(x, before):
            return x
        now, then = (each.reshape(-1, x.shape[-1]).double() for each in (x, before))
        ratios = ((now * then).sum(0) / then.square().sum(0)).float()
        values, order = trial.factors.sort()
        rows = order[torch.bucketize(ratios, (values[1:] + values[:-1]) / 2)]
        if ratios.isnan().any():  # channels that were never active follow the others in order
            seen = ratios.isfinite().nonzero()[0, 0]
            rows = (torch.arange(len(rows)) + rows[seen] - seen).clamp(0, len(values) - 1)
        chosen = trial.factors[rows]
        agrees = trial.rows is None or torch.equal(trial.rows, rows)
        if not agrees or (chosen == 1).any() or not _close(x / chosen, before):
            raise _Changed
        trial.rows = rows
        trial.readers = tuple(dict.fromkeys((*trial.readers, name)))
        return before.clone()

    @contextmanager
    def _before(self, see: Callable[[str, Tensor], Tensor]) -> Iterator[None]:
        def hook(name: str, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
            x = args[0] if args else None
            fits = isinstance(x, Tensor) and x.ndim > 1 and x.shape[-1] == self._widths[name]
            return (see(name, args[0]), *args[1:]) if fits else None

        with ExitStack() as stack:
            for name in self._widths:
                module = self._modules[name]
                stack.enter_context(module.register_forward_pre_hook(partial(hook, name)))
            yield


class _Changed(Exception):
    """A layer's input changed by more than a factor for each channel."""


def _scaled_norm(norm: Any, factors: Tensor, offset: float) -> dict[Any, Tensor]:
    bias = norm._parameters.get("bias")
    new = {norm.weight: (norm.weight + offset) * factors - offset}
    if bias is not None and bias.shape == factors.shape:
        new[bias] = bias * factors
    return new


def _close(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape:
        return False
    finite = b.isfinite()
    return bool((a[finite] - b[finite]).norm() <= _CLOSE * b[finite].norm())
