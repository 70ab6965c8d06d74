"""Choosing among one source's rows, in bounded time and memory.

An unfinished run is recognized by its tokens, so what a seed draws must never change.
"""

import heapq
import random
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace

from orchestrator.base.settings import Sampling
from orchestrator.data.chat.turns import truncate_turns
from orchestrator.data.forms import Row, read_row
from orchestrator.data.records import Piece, Reader, ReadRequest

_MAX_VISITS = 4096  # pieces; in a file of very long lines, most hold no row's start
_CHARACTERS_PER_TOKEN = 8  # twice the usual, as too many rows cost little and too few do


@dataclass(frozen=True)
class Quota:
    """How much data to choose, in rows, or in estimated tokens when rows are packed."""

    sampling: Sampling

    @property
    def total(self) -> int:
        # A packed row takes up to twice its length, as the last row in it is cut.
        return self.sampling.samples * (2 * self.sampling.seq_len if self.sampling.pack else 1)

    def units(self, row: Row) -> int:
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
class RowSampler:
    """Chooses rows from one opened source."""

    reader: Reader
    request: ReadRequest
    quota: Quota
    skipped: int = 0  # empty rows among those read

    def first(self) -> Generator[Row, None, None]:
        """Yield the usable rows in order."""
        return (self.quota.truncate(row) for row in self._usable(self.reader.records))

    def at_random(self, seed: int | str) -> Generator[Row, None, None]:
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
        yield from (row for *_, row in sorted(held, reverse=True))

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
