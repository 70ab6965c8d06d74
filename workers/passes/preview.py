"""Under `sequential`, the forward before a block's stages, for the steps that must come first.

Smoothing rescales a projection's rows by what the next one's input shows, and the cache's scales
are needed as soon as attention runs. So both are found here, before any weight is rounded.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, reduce
from operator import add
from typing import Any

import torch
from torch import Tensor, nn

from workers.compress.hessian import Hessian
from workers.compress.ranges import Needs, Ranges
from workers.model.local import LocalModel
from workers.model.replay import overridden
from workers.model.targets import BlockPlan
from workers.passes.cache_scales import CacheScales
from workers.passes.observer import Observer
from workers.passes.results import require_finite_activations
from workers.passes.smoothing import Factors, Smoother
from workers.passes.streams import Streams
from workers.worker import Worker


def preview(
    worker: Worker,
    model: LocalModel,
    block: BlockPlan,
    streams: Streams,
    smoother: Smoother,
    caches: CacheScales,
) -> None:
    """Leave every worker's `smoother` and `caches` with the same factors and scales."""
    everyone = list(range(worker.size))
    needs = block.smoothing.needs if block.smoothing else Needs()
    watched = {fold.watched: model.module.get_submodule(fold.watched) for fold in block.folds}
    observer = Observer(watched, worker.timeline, share=False, needs=needs)
    # Routed experts live on other workers, and nothing that is watched reads their output.
    experts: dict[nn.Module, Callable[..., Any]] = {
        bank.module: _nothing for bank in model.banks[block.index]
    }
    for number in streams.numbers:
        with streams.opened(number) as work, ExitStack() as stack:
            stack.enter_context(overridden(experts))
            stack.enter_context(caches.watching(work.mask))
            stack.enter_context(observer.watching(work.mask, stop_early=not block.caches))
            call = streams.call(work)
            model.blocks[block.index](*call.args, **call.kwargs)
    ranges = merged(worker, observer.ranges | caches.ranges)
    if worker.rank == 0:
        caches.ranges = ranges
        caches.settle()
    mine: Factors = {}
    hessians = {}
    for at, fold in enumerate(block.folds if needs.hessian else ()):
        hessian = observer.hessians.pop(fold.watched, None) or Hessian(
            len(fold.rows), worker.device
        )
        with worker.timeline.phase("send"):
            worker.channel.reduce(hessian.packed, [at % worker.size])
        hessians[at] = hessian if at % worker.size == worker.rank else None
    for at, fold in list(enumerate(block.folds))[worker.rank :: worker.size]:
        if (seen := ranges.get(fold.watched)) is not None and seen.tokens:
            require_finite_activations(seen.squares, fold.watched, model.spec.dtype)
            with worker.timeline.phase("solve"):
                own = hessians.pop(at, None)
                mine[at] = smoother.choose(fold, seen, own.matrix if own else lambda: None)
    with worker.timeline.phase("wait"):
        parts = worker.channel.share(mine, everyone, worker.device)
    factors = dict(sorted(each for part in parts for each in part.items()))
    if worker.rank == 0:  # it always has a micro-batch
        with streams.opened(streams.numbers[-1]) as work:
            factors = smoother.checked(factors, partial(streams.call, work))
    with worker.timeline.phase("wait"):
        ((factors, caches.scales),) = worker.channel.share(
            (factors, caches.scales), [0], worker.device
        )
    smoother.use(factors)


def merged(worker: Worker, ranges: dict[str, Ranges]) -> dict[str, Ranges]:
    """All workers' ranges, summed in the order of their ranks."""
    with worker.timeline.phase("wait"):
        parts = worker.channel.share(ranges, list(range(worker.size)), worker.device)
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: reduce(add, (part[name] for part in parts if name in part)) for name in names}


def _nothing(*args: Any, **kwargs: Any) -> Tensor:
    return torch.zeros_like((*args, *kwargs.values())[0])
