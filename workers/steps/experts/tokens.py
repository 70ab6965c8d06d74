"""The tokens routed to a worker's experts: storing them, and exchanging them by all-to-all.

Each token is stored once. The routing's indices are sorted by expert once, and an expert's tokens
are gathered by them when it runs.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise, product, starmap
from typing import Literal

import torch
from torch import Tensor

from workers.comm.group import Group
from workers.compress.inputs import Rounding
from workers.compress.products import TOKENS_AT_ONCE
from workers.context import WorkerContext
from workers.model.expert_bank import ExpertBank, ExpertBatch
from workers.model.experts import Routing
from workers.runtime.table import RowIndex, RowTable, Span

Variant = Literal["compressed", "original"]
DRIFT = "drift"  # a column: what an expert should add to its output, per unit of its weight
Roundings = Mapping[tuple[str, int], Rounding]  # of the input of each matrix and expert


@dataclass(frozen=True)
class Tokens:
    """Some of a layer's input rows in each variant, and each variant's routing of them."""

    columns: dict[str, Tensor]  # by variant, and perhaps `DRIFT`
    routings: dict[Variant, Routing]
    importance: Tensor | None = None  # how much an error counts at each row
    counted: Tensor | None = None  # true at the rows that statistics take; the others are only run

    @property
    def count(self) -> int:
        """The number of rows."""
        return len(next(iter(self.columns.values())))

    def by_owner(self, bounds: Tensor) -> list[tuple[Tensor, "Tokens"]]:
        """Return, for each owner of experts, the numbers of the rows that it needs, and those rows.

        Owner `i` has the experts from `bounds[i]` up to `bounds[i + 1]`. The host waits for the
        device twice, however many owners there are.
        """
        routings = self.routings.values()
        length = max(1, self.count)
        owners = torch.bucketize(torch.cat([r.experts for r in routings]), bounds[1:], right=True)
        keys = torch.cat([each.rows for each in routings]).add_(owners, alpha=length)
        needed, places = keys.unique(return_inverse=True)  # sorted by owner, and then by row
        firsts = torch.searchsorted(needed // length, torch.arange(len(bounds), device=keys.device))
        pair_firsts = [torch.searchsorted(each.experts, bounds) for each in routings]
        row_spans, *pair_spans = (
            list(starmap(slice, pairwise(edges)))
            for edges in torch.stack([firsts, *pair_firsts]).tolist()
        )
        local_rows = (places - firsts[owners]).split(list(map(len, routings)))
        local = {
            variant: Routing(own, each.experts, each.weights)
            for (variant, each), own in zip(self.routings.items(), local_rows, strict=True)
        }
        rows = needed % length
        importance = None if self.importance is None else self.importance[rows]
        counted = None if self.counted is None else self.counted[rows]
        parts = []
        for span, *pairs in zip(row_spans, *pair_spans, strict=True):
            part = Tokens(
                {name: column.index_select(0, rows[span]) for name, column in self.columns.items()},
                {v: local[v].select(own) for v, own in zip(local, pairs, strict=True)},
                None if importance is None else importance[span],
                None if counted is None else counted[span],
            )
            parts.append((rows[span], part))
        return parts


@dataclass(frozen=True, eq=False)
class TokenChunk:
    """Up to `TOKENS_AT_ONCE` of one expert's tokens."""

    index: RowIndex
    spans: list[Span]
    weights: Tensor  # [tokens, 1], from the router
    importance: Tensor | None  # [tokens, 1]


class RoutedTokens:
    """Stores the tokens that reach this worker's experts, and gathers each expert's in chunks."""

    def __init__(self, context: WorkerContext, bank: ExpertBank) -> None:
        self.columns: set[str] = set()
        self._bank = bank
        self._device = context.device
        self._table = RowTable(context.activations, context.budget.page)
        self._arrived: list[tuple[Span, Tokens]] = []  # without their columns
        # By variant, and then by expert and whether the tokens count.
        self._chunks: dict[Variant, dict[tuple[int, bool], list[TokenChunk]]] = {}
        self._cache: dict[tuple[str, TokenChunk], Tensor] = {}
        self._cache_room = 0

    def add(self, tokens: Tokens) -> Span:
        span = self._table.append(tokens.columns)
        self.columns |= tokens.columns.keys()
        self._arrived.append((span, replace(tokens, columns={})))
        return span

    def sort(self) -> None:
        """Split the tokens into each expert's chunks. Call it once all have been added."""
        self._table.close_page()
        for variant in self._arrived[0][1].routings if self._arrived else ():
            self._chunks[variant] = self._cut(variant)
        self._arrived = []

    def chunks(self, variant: Variant, expert: int, counted: bool = True) -> list[TokenChunk]:
        return self._chunks.get(variant, {}).get((expert, counted), [])

    def all_chunks(self, variant: Variant, expert: int) -> list[TokenChunk]:
        """List an expert's chunks, with the tokens that do not count but need its output."""
        return self.chunks(variant, expert) + self.chunks(variant, expert, counted=False)

    def read(self, column: str, chunk: TokenChunk, again: bool = False) -> Tensor:
        """Gather a chunk's rows. They stay on the device, given room, if they are read `again`."""
        gather = partial(self._table.gather, column, chunk.index, chunk.spans)
        return self.cached(column, chunk, gather, again)

    def cached(
        self, name: str, chunk: TokenChunk, compute: Callable[[], Tensor], again: bool
    ) -> Tensor:
        """Take a chunk's value from the cache or compute it, and cache it if it is read `again`."""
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
        values = torch.empty_like(outputs, dtype=self._bank.dtype)
        torch.mul(outputs, chunk.weights, out=values)
        self._table.add(_outputs(variant), chunk.index, chunk.spans, values)

    def take_outputs(self, span: Span) -> dict[Variant, Tensor]:
        """Return the outputs for the rows of one `add`. Spans must be taken in order."""
        return {variant: self._table.take(_outputs(variant), span) for variant in self._chunks}

    def discard_inputs(self) -> None:
        self.clear_cache(0)
        self._table.discard(*self.columns)
        self._chunks = {variant: {} for variant in self._chunks}

    def _cut(self, variant: Variant) -> dict[tuple[int, bool], list[TokenChunk]]:
        """Cut each expert's tokens into chunks as they came, with those that count apart."""
        pages = len(self._table.page_rows)
        routings = [tokens.routings[variant] for _, tokens in self._arrived]
        page, in_page, in_table = self._origins(list(map(len, routings)))
        rows = torch.cat([each.rows for each in routings])
        places = rows + in_table
        kinds = 2 * torch.cat([each.experts for each in routings])
        if (counted := self._joined([tokens.counted for _, tokens in self._arrived])) is not None:
            kinds += ~counted[places]
        keys, order = (kinds * pages + page).sort(stable=True)
        index = RowIndex((rows + in_page)[order])
        weights = torch.cat([each.weights for each in routings])[order, None]
        importance = self._joined([tokens.importance for _, tokens in self._arrived])
        importance = None if importance is None else importance[places[order], None]
        owned = self._bank.owned
        marks = torch.arange(
            2 * owned.start * pages, 2 * owned.stop * pages + 1, device=keys.device
        )
        bounds = torch.searchsorted(keys, marks).tolist()
        chunks = defaultdict(list)
        for at, kind in enumerate(product(owned, (True, False))):
            edges = bounds[at * pages : (at + 1) * pages + 1]
            for first in range(edges[0], edges[-1], TOKENS_AT_ONCE):
                stop = min(first + TOKENS_AT_ONCE, edges[-1])
                spans = [
                    Span(number, max(first, edges[number]), min(stop, edges[number + 1]))
                    for number in range(pages)
                ]
                spans = [span for span in spans if span.stop > span.start]
                own = None if importance is None else importance[first:stop]
                chunks[kind].append(TokenChunk(index, spans, weights[first:stop], own))
        return chunks

    def _origins(self, pairs: list[int]) -> Tensor:
        """Return `[3, pairs]`, given the number of token-expert pairs in each arrival.

        For each pair it has the page of its arrival, and that arrival's first row within the page
        and among all pages.
        """
        before = [0, *accumulate(self._table.page_rows)]
        arrivals = [
            (span.page, span.start, before[span.page] + span.start, count)
            for (span, _), count in zip(self._arrived, pairs, strict=True)
        ]
        table = torch.tensor(arrivals, device=self._device).T
        return table[:3].repeat_interleave(table[3], 1, output_size=sum(pairs))

    def _joined(self, parts: list[Tensor | None]) -> Tensor | None:
        """Join a value for each row of all pages, which is 1 in arrivals that have none."""
        if (like := next((each for each in parts if each is not None), None)) is None:
            return None
        return torch.cat(
            [
                like.new_ones(span.stop - span.start) if part is None else part
                for (span, _), part in zip(self._arrived, parts, strict=True)
            ]
        )


class ExpertExchange:
    """Expert parallelism: sends tokens to the workers that own their experts, and outputs back.

    In each round a worker sends one micro-batch's tokens, which bounds what is in flight. Every
    worker takes part in every round, with or without samples or experts of its own.
    """

    def __init__(
        self, context: WorkerContext, group: Group, bank: ExpertBank, has_outputs: bool = True
    ) -> None:
        self.tokens = RoutedTokens(context, bank)
        self._group = group
        self._bank = bank
        self._device = context.device
        # What identity experts give never travels: it waits in the tiers for the others' outputs.
        self._passed = context.activations if has_outputs and bank.spec.identities else None
        # For each round, by rank: where its tokens were stored, and which rows were sent to it.
        self._received: list[list[Span | None]] = []
        self._sent: list[tuple[int, list[Tensor]]] = []

    def send(self, tokens: Tokens | None) -> None:
        """Do one round: an all-to-all of this rank's tokens, if it has any."""
        group = self._group
        outgoing: list[Tokens | None] = [None] * group.size
        rows_by_rank = []
        count = 0
        if tokens is not None:
            count = tokens.count
            if self._passed is not None:
                for variant, routing in tokens.routings.items():
                    passed = routing.passed_on(tokens.columns[variant])
                    self._passed.put(self._key(variant, len(self._sent)), passed)
            for rank, (rows, part) in enumerate(tokens.by_owner(self._bounds)):
                rows_by_rank.append(rows)
                outgoing[rank] = part if len(rows) else None
        self._sent.append((count, rows_by_rank))
        arrived = group.all_to_all(outgoing)
        self._received.append([None if each is None else self.tokens.add(each) for each in arrived])

    def run(
        self,
        variant: Variant,
        batch: ExpertBatch,
        up: Tensor,
        down: Tensor,
        roundings: Roundings | None = None,
    ) -> None:
        """Add what a batch of experts, with these matrices, gives for one variant's tokens."""
        math = self._bank.math
        up_leaf, down_leaf = self._bank.spec.leaves
        for at, expert in enumerate(batch.experts):
            for chunk in self.tokens.all_chunks(variant, expert):
                if roundings and not roundings[up_leaf, expert].inputs.is_noise:
                    x = roundings[up_leaf, expert](self.tokens.read(variant, chunk))
                    inner = roundings[down_leaf, expert](math.inner(expert, x, up[at]))
                else:
                    inner = self.inner(variant, expert, chunk, up[at])
                output = math.outer(expert, inner, down[at])
                if math.on_output is not None:
                    math.on_output(expert, output, chunk.weights)
                self.tokens.add_outputs(variant, chunk, output)

    def inner(
        self, variant: Variant, expert: int, chunk: TokenChunk, up: Tensor, again: bool = False
    ) -> Tensor:
        """Compute the input of an expert's down projection, and keep it if it is needed `again`."""

        def compute() -> Tensor:
            return self._bank.math.inner(expert, self.tokens.read(variant, chunk), up)

        return self.tokens.cached("inner", chunk, compute, again)

    def outputs(self, variants: list[Variant]) -> Iterator[dict[Variant, Tensor]]:
        """Do each round's reverse all-to-all, and yield the outputs for the rows sent in it."""
        self.tokens.discard_inputs()
        for at, (count, rows_by_rank) in enumerate(self._sent):
            received = self._received[at]
            outgoing = [{} if span is None else self.tokens.take_outputs(span) for span in received]
            answers = self._group.all_to_all(outgoing)
            shape = (count, self._bank.spec.hidden)
            totals = {
                variant: torch.zeros(shape, dtype=self._bank.dtype, device=self._device)
                for variant in variants
            }
            if self._passed is not None and count:
                for variant in variants:
                    totals[variant] += self._passed.take(self._key(variant, at))
            for rows, answer in zip(rows_by_rank, answers, strict=False):
                for variant, values in answer.items():
                    totals[variant].index_add_(0, rows, values)  # one rank's rows are distinct
            yield totals

    @cached_property
    def _bounds(self) -> Tensor:
        """Each rank's first expert, and then the number of experts."""
        count = self._bank.spec.count
        firsts = [self._group.share_of(count, rank).start for rank in self._group.ranks]
        return torch.tensor([*firsts, count], device=self._device)

    def _key(self, variant: Variant, at: int) -> tuple[str, str, Variant, int]:
        return "passed on", self._bank.spec.name, variant, at


def without_padding(routing: Routing, mask: Tensor | None) -> Routing:
    return routing if mask is None else routing.select(is_real(routing, mask))


def is_real(routing: Routing, mask: Tensor) -> Tensor:
    return mask.reshape(-1)[routing.rows % mask.numel()]


def _outputs(variant: Variant) -> str:
    return f"{variant} outputs"
