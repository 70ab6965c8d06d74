"""The scales of a block's key-value caches, from the keys and values of its forwards."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, reduce
from operator import add

from torch import Tensor

from workers.compress.inputs import Rounding
from workers.compress.ranges import Ranges
from workers.errors import RunError
from workers.model.caches import through_cache
from workers.model.targets import BlockPlan, Cache
from workers.steps.block import BlockState
from workers.steps.committed import Committed
from workers.steps.observed import Observed
from workers.steps.step import Step

_SIDES = ("k", "v")
_log = logging.getLogger("shardline.worker")


class CacheScalesStep(Step):
    """The scales are needed as soon as attention runs, so it comes before any solving."""

    sees_whole_forward = True

    def __init__(self, block: BlockState) -> None:
        super().__init__(block)
        self._caches = {_key(each, side): each for each in block.plan.caches for side in _SIDES}
        self._ranges: dict[str, Ranges] = {}  # by the name of the scale in the export

    @classmethod
    def is_planned(cls, plan: BlockPlan) -> bool:
        return bool(plan.caches)

    def watching(self, mask: Tensor | None) -> AbstractContextManager[None]:
        return self._hooked(partial(self._see, mask))

    def apply(self, observed: Observed) -> None:
        group = self.block.group
        parts = group.all_gather(self._ranges)
        scales = {}
        for key in self._caches if group.rank == 0 else ():
            found = [part[key] for part in parts if key in part]
            scales[key] = self._scale(key, reduce(add, found) if found else None)
        self._use(group.from_first(scales))

    def restore(self, committed: Committed) -> None:
        self._use({key: committed.tensor(key) for key in self._caches})

    def _use(self, scales: dict[str, Tensor]) -> None:
        def rounded(cache: Cache, side: str, states: Tensor) -> Tensor:
            return Rounding(cache.inputs, {"scale": scales[_key(cache, side)]})(states)

        self.block.tensors |= scales
        self.block.changes.contexts.append(partial(self._hooked, rounded))

    def _scale(self, key: str, ranges: Ranges | None) -> Tensor:
        cache = self._caches[key]
        if ranges is None or not ranges.tokens:
            _log.warning(f"{key} is 1, as no calibration token reached that cache")
        elif not ranges.largest.isfinite().all():
            raise RunError(f"the keys or values of {cache.name} overflowed or are NaN")
        scale = cache.inputs.observed(ranges, cache.dtype, cache.heads or 1).static["scale"]
        return scale if cache.heads is None else scale.view(-1, 1, 1)

    @contextmanager
    def _hooked(self, see: Callable[[Cache, str, Tensor], Tensor]) -> Iterator[None]:
        with ExitStack() as stack:
            for cache in self.block.plan.caches:
                attention = self.block.model.module.get_submodule(cache.name)
                stack.enter_context(through_cache(attention, partial(see, cache)))
            yield

    def _see(self, mask: Tensor | None, cache: Cache, side: str, states: Tensor) -> Tensor:
        by_token = states.movedim(-2, 1).flatten(2)  # [batch, tokens, heads * width]
        real = mask is not None and mask.shape == by_token.shape[:2]
        rows = by_token[mask] if real else by_token.flatten(0, 1)
        if (key := _key(cache, side)) not in self._ranges:
            histogram = cache.inputs.needs.histogram
            self._ranges[key] = Ranges.empty(rows.shape[1], rows.device, histogram)
        self._ranges[key].add(rows)
        return states


def _key(cache: Cache, side: str) -> str:
    return f"{cache.stem}.{side}_scale"
