"""The tokens routed to a worker's experts, stored instead of a Hessian for each expert.

Each token is stored once. The routing's indices are sorted by expert once, and an expert's tokens
are gathered by them when it runs.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from workers.compress.products import TOKENS_AT_ONCE
from workers.context import WorkerContext
from workers.model.expert_bank import ExpertBank
from workers.model.experts import Routing
from workers.runtime.table import RowIndex, RowTable, Span

Variant = Literal["compressed", "original"]
_Kind = tuple[Variant, bool]
DRIFT = "drift"  # a column: what an expert should add to its output, per unit of its weight


@dataclass(frozen=True)
class Tokens:
    """Some of a layer's input rows in each variant, and each variant's routing of them."""

    columns: dict[str, Tensor]  # by variant, and perhaps `DRIFT`
    routings: dict[Variant, Routing]
    importance: Tensor | None = None  # how much an error counts at each row
    counted: Tensor | None = None  # true at the rows that statistics take; the others are only run

    def for_experts(self, experts: range) -> tuple[Tensor, "Tokens"]:
        """The numbers of the rows that these experts need, and just those rows."""
        chosen = {
            variant: each.select((each.experts >= experts.start) & (each.experts < experts.stop))
            for variant, each in self.routings.items()
        }
        rows, local = torch.cat([each.rows for each in chosen.values()]).unique(return_inverse=True)
        parts = local.split(list(map(len, chosen.values())))
        return rows, Tokens(
            {name: column[rows] for name, column in self.columns.items()},
            {v: replace(chosen[v], rows=part) for v, part in zip(chosen, parts, strict=True)},
            None if self.importance is None else self.importance[rows],
            None if self.counted is None else self.counted[rows],
        )


@dataclass(frozen=True, eq=False)
class TokenChunk:
    """Up to `TOKENS_AT_ONCE` of one expert's tokens."""

    index: RowIndex
    spans: list[Span]
    weights: Tensor  # [tokens, 1], from the router
    importance: Tensor | None  # [tokens, 1]


class RoutedTokens:
    def __init__(self, context: WorkerContext, bank: ExpertBank) -> None:
        self.columns: set[str] = set()
        self._bank = bank
        self._device = context.device
        self._table = RowTable(context.activations, context.budget.page)
        # Both by variant, and by whether the tokens count.
        self._arrived: dict[_Kind, list[tuple[int, Routing, Tensor | None]]] = defaultdict(list)
        self._chunks: dict[Variant, dict[bool, dict[int, list[TokenChunk]]]] = defaultdict(dict)
        self._cache: dict[tuple[str, TokenChunk], Tensor] = {}
        self._cache_room = 0

    def add(self, tokens: Tokens) -> Span:
        span = self._table.append(tokens.columns)
        self.columns |= tokens.columns.keys()
        for variant, whole in tokens.routings.items():
            parts = {True: whole}
            if tokens.counted is not None:
                counted = tokens.counted[whole.rows]
                parts = {True: whole.select(counted), False: whole.select(~counted)}
            for counts, routing in parts.items():
                importance = None if tokens.importance is None else tokens.importance[routing.rows]
                in_page = replace(routing, rows=routing.rows + span.start)
                self._arrived[variant, counts].append((span.page, in_page, importance))
        return span

    def sort(self) -> None:
        """Split the tokens into each expert's chunks. Call it once all have been added."""
        self._table.close_page()
        for variant, counts in list(self._arrived):
            self._chunks[variant][counts] = self._cut(self._arrived.pop((variant, counts)))

    def chunks(self, variant: Variant, expert: int, counted: bool = True) -> list[TokenChunk]:
        return self._chunks.get(variant, {}).get(counted, {}).get(expert, [])

    def all_chunks(self, variant: Variant, expert: int) -> list[TokenChunk]:
        """Tokens that do not count still need the expert's output."""
        return self.chunks(variant, expert) + self.chunks(variant, expert, counted=False)

    def read(self, column: str, chunk: TokenChunk, again: bool = False) -> Tensor:
        """A chunk's rows, which stay on the device while there is room if they are read `again`."""
        gather = partial(self._table.gather, column, chunk.index, chunk.spans)
        return self.cached(column, chunk, gather, again)

    def cached(
        self, name: str, chunk: TokenChunk, compute: Callable[[], Tensor], again: bool
    ) -> Tensor:
        value = self._cache.pop((name, chunk), None)
        if value is None:
            value = compute()
        else:
            self._cache_room += value.nbytes
        if again and value.nbytes <= self._cache_room:
            self._cache[name, chunk] = value
            self._cache_room -= value.nbytes
        return value

    def clear_cache(self, room: int) -> None:
        self._cache.clear()
        self._cache_room = room

    def open_outputs(self) -> None:
        for variant in self._chunks:
            width = self._bank.spec.hidden
            self._table.add_zeros(_outputs(variant), width, self._bank.dtype, self._device)

    def add_outputs(self, variant: Variant, chunk: TokenChunk, outputs: Tensor) -> None:
        values = (outputs * chunk.weights).to(self._bank.dtype)
        self._table.add(_outputs(variant), chunk.index, chunk.spans, values)

    def take_outputs(self, span: Span) -> dict[Variant, Tensor]:
        """The outputs for the rows of one `add`. Spans must be taken in the order of adding."""
        return {variant: self._table.take(_outputs(variant), span) for variant in self._chunks}

    def discard_inputs(self) -> None:
        self.clear_cache(0)
        self._table.discard(*self.columns)
        self._chunks = {variant: {} for variant in self._chunks}

    def _cut(
        self, arrived: list[tuple[int, Routing, Tensor | None]]
    ) -> dict[int, list[TokenChunk]]:
        """Each expert's tokens, in the order in which they came."""
        pages = len(self._table.page_rows)
        keys = torch.cat([routing.experts * pages + page for page, routing, _ in arrived])
        keys, order = keys.sort(stable=True)
        index = RowIndex(torch.cat([routing.rows for _, routing, _ in arrived])[order])
        weights = torch.cat([routing.weights for _, routing, _ in arrived])[order, None]
        known = [each for _, _, each in arrived if each is not None]
        importance = torch.cat(known)[order, None] if known else None
        owned = self._bank.owned
        marks = torch.arange(owned.start * pages, owned.stop * pages + 1, device=keys.device)
        bounds = torch.searchsorted(keys, marks).tolist()
        chunks = defaultdict(list)
        for at, expert in enumerate(owned):
            edges = bounds[at * pages : (at + 1) * pages + 1]
            for start in range(edges[0], edges[-1], TOKENS_AT_ONCE):
                stop = min(start + TOKENS_AT_ONCE, edges[-1])
                spans = [
                    Span(page, max(start, edges[page]), min(stop, edges[page + 1]))
                    for page in range(pages)
                ]
                spans = [span for span in spans if span.stop > span.start]
                own = None if importance is None else importance[start:stop]
                chunks[expert].append(TokenChunk(index, spans, weights[start:stop], own))
        return chunks


def without_padding(routing: Routing, mask: Tensor | None) -> Routing:
    return routing if mask is None else routing.select(is_real(routing, mask))


def is_real(routing: Routing, mask: Tensor) -> Tensor:
    return mask.reshape(-1)[routing.rows % mask.numel()]


def _outputs(variant: Variant) -> str:
    return f"{variant} outputs"
