"""A table of token rows, paged through the activation store, with gather and scatter-add.

Only the rows that are asked for are copied to the device, and the table is never sorted.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workers.runtime.activations import ActivationStore, Priority, TensorSlot
from workers.runtime.copies import Transfer
from workers.runtime.tensors import TensorInfo

_AHEAD = 4  # gathers that the host may be ahead of the device, each of which holds memory there
_serial = itertools.count()


class Span(NamedTuple):
    """A run of rows in a page, or of the entries of a `RowIndex` that point into it."""

    page: int
    start: int
    stop: int


@dataclass(frozen=True)
class RowIndex:
    """Row numbers within their pages. The host gets a copy only if a page is there."""

    on_device: Tensor

    @cached_property
    def on_host(self) -> Tensor:
        return self.on_device.cpu()


class RowTable:
    """Rows in named columns, whose pages are values in the activation store."""

    def __init__(self, store: ActivationStore, page_bytes: int) -> None:
        self.page_rows: list[int] = []
        self._store = store
        self._tiers = store.tiers
        self._page_bytes = page_bytes
        self._name = ("table", next(_serial))
        self._filling: list[dict[str, Tensor]] = []
        self._gathers: deque[Any] = deque()
        # Pages on the host, the rows of each, and all their values on the way there.
        self._additions: deque[tuple[Sequence[Tensor], Sequence[Tensor], Transfer]] = deque()
        self._open: dict[str, tuple[int, Tensor]] = {}

    def append(self, columns: dict[str, Tensor]) -> Span:
        """Add rows, which have a tensor in each column, and say where they are."""
        first = next(iter(columns.values()))
        start = sum(len(next(iter(each.values()))) for each in self._filling)
        span = Span(len(self.page_rows), start, start + len(first))
        self._filling.append(columns)
        if span.stop * first[0].nbytes >= self._page_bytes:
            self.close_page()
        return span

    def close_page(self) -> None:
        if not self._filling:
            return
        for column in self._filling[0]:
            parts = [each[column] for each in self._filling]
            page = parts[0] if len(parts) == 1 else torch.cat(parts)
            self._store.put(self._key(column, len(self.page_rows)), page, Priority.HOT)
        self.page_rows.append(len(page))
        self._filling = []

    def add_zeros(self, column: str, width: int, dtype: torch.dtype, device: torch.device) -> None:
        for page, rows in enumerate(self.page_rows):
            zeros = torch.zeros(rows, width, dtype=dtype, device=device)
            self._store.put(self._key(column, page), zeros, Priority.HOT)

    def gather(self, column: str, index: RowIndex, spans: list[Span]) -> Tensor:
        """Return the rows at these entries of the index, on the device."""
        slots = [self._store.slot(self._key(column, span.page)) for span in spans]
        below = [pair for pair in zip(slots, spans, strict=True) if not self._is_near(pair[0])]
        brought = self._bring(below, index) if below else None
        if brought is not None and len(below) == len(spans):
            return brought
        arrived = iter(() if brought is None else brought.split(_sizes(s for _, s in below)))
        page = slots[0].info
        sizes = _sizes(spans)
        rows = index.on_device.new_empty((sum(sizes), *page.shape[1:]), dtype=page.dtype)
        for slot, span, out in zip(slots, spans, rows.split(sizes), strict=True):
            if self._is_near(slot):
                self._select(slot, index.on_device[span.start : span.stop], out)
            else:
                out.copy_(next(arrived))
        return rows

    def add(self, column: str, index: RowIndex, spans: list[Span], values: Tensor) -> None:
        """Add to rows, which must be distinct, or a GPU would sum them in any order."""
        below = []
        for span, part in zip(spans, values.split(_sizes(spans)), strict=True):
            slot = self._store.slot(self._key(column, span.page))
            page = self._tiers.in_place(slot)
            if slot.tier == "disk":
                self._tiers.moved["to_disk"] += part.nbytes
            if self._is_near(slot):
                page.index_add_(0, index.on_device[span.start : span.stop], part)
            else:
                below.append((page, index.on_host[span.start : span.stop], part))
        if below:
            assert self._tiers.copier is not None
            pages, rows, parts = zip(*below, strict=True)
            leaving = values if len(below) == len(spans) else torch.cat(parts)
            self._additions.append((pages, rows, self._tiers.copier.to_host([leaving])))
        self._finish_additions(leaving=1)

    def take(self, column: str, span: Span) -> Tensor:
        """Return a run of rows on the device. Runs are taken in order, and free their page."""
        self._finish_additions()
        if column not in self._open or self._open[column][0] != span.page:
            self._open[column] = (span.page, self._store.take(self._key(column, span.page)))
            self._store.prefetch([self._key(column, span.page + 1)])
        return self._open[column][1][span.start : span.stop]

    def discard(self, *columns: str) -> None:
        for column, page in itertools.product(columns, range(len(self.page_rows))):
            self._store.discard(self._key(column, page))

    def _key(self, column: str, page: int) -> tuple[Any, ...]:
        return self._name, column, page

    def _is_near(self, slot: TensorSlot) -> bool:
        """Return whether the device can index the page itself."""
        return slot.tier == "device" or self._tiers.copier is None

    def _select(self, slot: TensorSlot, rows: Tensor, out: Tensor) -> None:
        torch.index_select(self._tiers.in_place(slot), 0, rows, out=out)
        if slot.tier == "disk":
            self._tiers.moved["from_disk"] += out.nbytes

    def _bring(self, below: list[tuple[TensorSlot, Span]], index: RowIndex) -> Tensor:
        """Gather on the host, into pinned memory, while the device works on earlier rows."""
        copier = self._tiers.copier
        assert copier is not None
        self._gathers.append(copier.streams.mark("compute"))
        if len(self._gathers) > _AHEAD:
            copier.settle(self._gathers.popleft())
        sizes = _sizes(span for _, span in below)
        page = below[0][0].info
        with self._tiers.idle.waiting():
            buffer = copier.buffer(TensorInfo((sum(sizes), *page.shape[1:]), page.dtype))
            for (slot, span), out in zip(below, buffer.split(sizes), strict=True):
                self._select(slot, index.on_host[span.start : span.stop], out)
            return copier.use(copier.to_device([buffer]), "activations")[0]

    def _finish_additions(self, leaving: int = 0) -> None:
        """Add on the host what has arrived there, `leaving` the last batches on their way."""
        while len(self._additions) > leaving:
            pages, rows, transfer = self._additions.popleft()
            assert self._tiers.copier is not None
            self._tiers.copier.settle(transfer.event)
            parts = transfer.tensors[0].split(list(map(len, rows)))
            for page, own, part in zip(pages, rows, parts, strict=True):
                page.index_add_(0, own, part)


def _sizes(spans: Iterable[Span]) -> list[int]:
    return [span.stop - span.start for span in spans]
