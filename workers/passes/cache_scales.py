"""The scales of a block's key-value caches, from the keys and values of its forwards."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor, nn

from workers.compress.inputs import Rounding
from workers.compress.ranges import Ranges
from workers.errors import RunError
from workers.model.caches import through_cache
from workers.model.targets import Cache

_SIDES = ("k", "v")
_log = logging.getLogger("shardline.worker")


class CacheScales:
    def __init__(self, model: nn.Module, caches: tuple[Cache, ...]) -> None:
        self._model, self._caches = model, caches
        self.ranges: dict[str, Ranges] = {}  # by the name of the scale in the export
        self.scales: dict[str, Tensor] = {}

    @contextmanager
    def watching(self, mask: Tensor | None) -> Iterator[None]:
        with self._hooked(partial(self._see, mask)):
            yield

    @contextmanager
    def rounding(self) -> Iterator[None]:
        with self._hooked(self._round):
            yield

    def settle(self) -> None:
        """Turn the ranges into scales."""
        for cache, key in self._keys():
            ranges = self.ranges.get(key)
            if ranges is None or not ranges.tokens:
                _log.warning(f"{key} is 1, as no calibration token reached that cache")
            elif not ranges.largest.isfinite().all():
                raise RunError(f"the keys or values of {cache.name} overflowed or are NaN")
            scale = cache.inputs.observed(ranges, cache.dtype, cache.heads or 1).static["scale"]
            self.scales[key] = scale if cache.heads is None else scale.view(-1, 1, 1)

    def restore(self, read: Callable[[str], Tensor]) -> None:
        self.scales = {key: read(key) for _, key in self._keys()}

    def _keys(self) -> list[tuple[Cache, str]]:
        return [(cache, _key(cache, side)) for cache in self._caches for side in _SIDES]

    @contextmanager
    def _hooked(self, see: Callable[[Cache, str, Tensor], Tensor]) -> Iterator[None]:
        with ExitStack() as stack:
            for cache in self._caches:
                attention = self._model.get_submodule(cache.name)
                stack.enter_context(through_cache(attention, partial(see, cache)))
            yield

    def _see(self, mask: Tensor | None, cache: Cache, side: str, states: Tensor) -> Tensor:
        by_token = states.movedim(-2, 1).flatten(2)  # [batch, tokens, heads * width]
        real = mask is not None and mask.shape == by_token.shape[:2]
        rows = by_token[mask] if real else by_token.flatten(0, 1)
        if (key := _key(cache, side)) not in self.ranges:
            self.ranges[key] = Ranges.empty(
                rows.shape[1], rows.device, cache.inputs.needs.histogram
            )
        self.ranges[key].add(rows)
        return states

    def _round(self, cache: Cache, side: str, states: Tensor) -> Tensor:
        return Rounding(cache.inputs, {"scale": self.scales[_key(cache, side)]})(states)


def _key(cache: Cache, side: str) -> str:
    return f"{cache.stem}.{side}_scale"
