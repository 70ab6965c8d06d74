"""Choosing rows: a draw from each source in bounded time and memory, mixed by weight.

An unfinished run is recognized by its tokens, so what a seed draws must never change.
"""

import heapq
import os
import random
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.base.settings import Evaluation, Sampling
from orchestrator.data.chat.turns import truncate_turns
from orchestrator.data.forms import Row, read_row
from orchestrator.data.records import Piece, Reader, ReadRequest
from orchestrator.data.sources import Mix, Source, open_source, sources_of
from workers.errors import InputError

_MAX_VISITS = 4096  # pieces; in a file of very long lines, most hold no row's start
_CHARACTERS_PER_TOKEN = 8  # twice the usual, as too many rows cost little and too few do
__all__ = ["Mix", "Selection", "Source", "select_rows"]


@dataclass(frozen=True)
class Selection:
    """The rows that were chosen from all sources, before tokenization."""

    rows: list[Row]
    skipped: int  # empty rows among those read
    pack_into: int | None = None  # how many full rows to make of these
    sources: int = 1
    notices: tuple[str, ...] = ()
    name: str = "the data"  # for notices
    asked: int | None = None  # rows to calibrate on; an evaluation makes do with any number
    masked: bool = False  # whether only the answers' tokens count, or those that a mask marks


def select_rows(source: Any, sampling: Sampling) -> Selection:
    """Choose the first usable rows, or a seeded random sample. Only those stay in memory.

    Args:
        source: A path, a Hub name, a Python object with rows, a `Source` or a `Mix`.
        sampling: How many rows to choose, and how.
    """
    sources = sources_of(source)
    quota = _Quota(sampling)
    if not sources:
        raise InputError("the mix has no sources")
    requests = [_request(each, at, len(sources), sampling) for at, each in enumerate(sources)]
    draws = [
        _Draw(open_source(each.data, request), request, quota)
        for each, request in zip(sources, requests, strict=True)
    ]
    with ExitStack() as stack:
        streams = [
            stack.enter_context(
                closing(draw.rows(f"{sampling.seed} {at}" if at else sampling.seed))
            )
            for at, draw in enumerate(draws)
        ]
        rows, exhausted = _interleave(streams, [each.weight for each in sources], quota)
    _require_options_applied(sources, requests, sampling)
    for at in exhausted:
        count = sum(row.source == at for row in rows)
        if not count:
            data = sources[at].data
            name = data if isinstance(data, str | os.PathLike) else requests[at].name
            cause = f"{draws[at].skipped} empty" if draws[at].skipped else "it has no rows at all"
            raise InputError(f"{name} has no usable rows ({cause})")
        if len(exhausted) < len(sources):
            requests[at].notice(f"it has only {count} rows; past them, the others fill in")
    return Selection(
        rows,
        skipped=sum(draw.skipped for draw in draws),
        pack_into=sampling.samples if sampling.pack else None,
        sources=len(sources),
        notices=tuple(notice for request in requests for notice in request.notices),
        name=requests[0].name if len(requests) == 1 else "the data",
        asked=None if isinstance(sampling, Evaluation) else sampling.samples,
        masked=sampling.assistant_only,
    )


@dataclass(frozen=True)
class _Quota:
    """How much data to choose, in rows, or in estimated tokens when rows are packed."""

    sampling: Sampling

    @property
    def total(self) -> int:
        # A packed row takes up to twice its length, as the last row in it is cut.
        return self.sampling.samples * (2 * self.sampling.seq_len if self.sampling.pack else 1)

    def units(self, row: Row) -> int:
        """Return how much of the total a row provides."""
        if not self.sampling.pack:
            return 1
        if row.images:
            return 2 * self.sampling.seq_len
        tokens = len(row.ids) if row.ids else row.size // _CHARACTERS_PER_TOKEN + 1
        return min(tokens, self.sampling.seq_len)

    def truncate(self, row: Row) -> Row:
        """Drop what lies far past `seq_len`, so that 512 books are not held in memory whole."""
        kept = max(256 << 10, 128 * self.sampling.seq_len)  # characters
        if row.text is not None and len(row.text) > kept and not row.images:
            return replace(row, text=row.text[:kept])
        if row.ids is not None and len(row.ids) > kept // 16:
            fits = row.mask and len(row.mask) == len(row.ids)
            mask = row.mask and row.mask[: kept // 16 if fits else 0]
            return replace(row, ids=row.ids[: kept // 16], mask=mask)
        if row.messages is not None and row.size > kept and replace(row, images=[]).size > kept:
            # Each image needs its place in a turn.
            turns = truncate_turns(row.messages, kept, keeps_turns=bool(row.images))
            return replace(row, messages=turns, revised=True)
        return row


@dataclass
class _Draw:
    """Chooses rows from one opened source."""

    reader: Reader
    request: ReadRequest
    quota: _Quota
    skipped: int = 0  # empty rows among those read

    def rows(self, seed: int | str) -> Generator[Row, None, None]:
        """Yield the usable rows in order, or with shuffling a random sample of them."""
        if self.quota.sampling.shuffle:
            yield from self._at_random(seed)
        else:
            yield from map(self.quota.truncate, self._usable(self.reader.records))

    def _at_random(self, seed: int | str) -> list[Row]:
        """Reservoir sampling: each row read gets a random key, and the smallest keys are held."""
        keys = random.Random(seed)
        held: list[tuple[float, int, int, Row]] = []  # a heap, with the largest key on top
        units = 0
        for number, row in enumerate(self._candidates(random.Random(f"pieces {seed}"))):
            key = keys.random()
            if units >= self.quota.total and key >= -held[0][0]:
                continue
            row = self.quota.truncate(row)
            heapq.heappush(held, (-key, -number, self.quota.units(row), row))
            units += self.quota.units(row)
            while units - held[0][2] >= self.quota.total:
                units -= heapq.heappop(held)[2]
        return [row for *_, row in sorted(held, reverse=True)]

    def _candidates(self, order: random.Random) -> Iterator[Row]:
        """Yield rows from pieces in random order, until the quota and the read limit are met."""
        limit = self.reader.limit
        pieces = [self.reader.records] if self.reader.pieces is None else list(self.reader.pieces)
        order.shuffle(pieces)
        per_piece = 1 / max(1, min(len(pieces), limit.spread))
        missing = self.quota.total
        used = 0.0  # the fraction of the limit
        for visited, piece in enumerate(pieces):
            if missing <= 0 and (used >= 1 or (visited >= _MAX_VISITS and used >= 0.1)):
                break
            before = used
            for count, row in enumerate(self._usable(piece)):
                is_far = count + self.request.budget.empty_rows >= limit.lines
                if missing <= 0 and (is_far or used - before >= per_piece):
                    if len(pieces) == 1:
                        self.request.notice(
                            f"it is long, so the draw is from its first {count:,} rows"
                        )
                    break
                missing -= self.quota.units(row)
                used += max(1 / limit.rows, row.size / limit.characters)
                yield row

    def _usable(self, piece: Piece) -> Iterator[Row]:
        for record in piece():
            if (row := read_row(record, self.request)) is not None:
                self.request.budget.count_usable(row.size)
                yield row
            else:
                self.skipped += 1
                self.request.budget.count_empty(record.where)


def _request(source: Source, at: int, among: int, sampling: Sampling) -> ReadRequest:
    """Combine a source's own options with the job's. It is number `at` of `among` sources."""
    unnamed = among > 1 and not isinstance(source.data, str | os.PathLike)
    return ReadRequest(
        f"source {at + 1}" if unnamed else source.name,
        column=source.column or sampling.column,
        config=source.config or sampling.data_config,
        split=source.split or sampling.split,
        format=source.format,
        encoding=source.encoding,
    )


def _interleave(
    streams: Sequence[Iterator[Row]], weights: list[float], quota: _Quota
) -> tuple[list[Row], list[int]]:
    """Mix streams so that every prefix keeps the weights. Also return those that ran out."""
    rows: list[Row] = []
    given = [0] * len(streams)
    left = list(range(len(streams)))
    exhausted = []
    while left and sum(given) < quota.total:
        at = min(left, key=lambda each: (given[each] + 0.5) / weights[each])
        if (row := next(streams[at], None)) is None:
            left.remove(at)
            exhausted.append(at)
        else:
            rows.append(replace(row, source=at) if at else row)
            given[at] += quota.units(row)
    return rows, exhausted


def _require_options_applied(
    sources: list[Source], requests: list[ReadRequest], sampling: Sampling
) -> None:
    """Refuse an option that had no effect. A shared one must apply to at least one source."""
    shared = {"config": sampling.data_config, "split": sampling.split}
    for option in (*shared, "format", "encoding"):
        for_all = shared.get(option)
        used = any(option in request.applied for request in requests)
        for source, request in zip(sources, requests, strict=True):
            own = getattr(source, option)
            if (own and option not in request.applied) or (for_all and not used):
                raise InputError(f"{request.name} has no {option} {own or for_all!r} to choose")
