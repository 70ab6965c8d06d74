"""The choice among a source's rows, in bounded time and memory."""

import heapq
import math
import random
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace

from orchestrator.data.forms import Row, read_row
from orchestrator.data.records import Piece, Reader, Request
from orchestrator.settings import Sampling
from workers.errors import InputError

_MOST_EMPTY = 1_000_000  # in a run, from a source that may never end
_MOST_VISITS = 4096  # pieces; in a file of very long lines, most hold no row's start
_CHARACTERS_PER_TOKEN = 8  # twice the usual, as too many rows cost little and too few do
_KEPT_PER_TOKEN, _KEPT_AT_LEAST = 128, 256 << 10  # characters of a row that will be cut anyway


@dataclass(frozen=True)
class Need:
    """How much to choose: rows, or for packing a generous guess at tokens."""

    sampling: Sampling

    @property
    def total(self) -> int:
        # A packed row takes up to twice its length, as the last row in it is cut.
        return self.sampling.samples * (2 * self.sampling.seq_len if self.sampling.pack else 1)

    def worth(self, row: Row) -> int:
        if not self.sampling.pack:
            return 1
        if row.images:
            return 2 * self.sampling.seq_len
        tokens = len(row.ids) if row.ids else row.size // _CHARACTERS_PER_TOKEN + 1
        return min(tokens, self.sampling.seq_len)

    def trimmed(self, row: Row) -> Row:
        """Without what lies far past the cut, or 512 books would be held whole."""
        kept = max(_KEPT_AT_LEAST, _KEPT_PER_TOKEN * self.sampling.seq_len)
        if row.text is not None and len(row.text) > kept and not row.images:
            return replace(row, text=row.text[:kept])
        if row.ids is not None and len(row.ids) > kept // 16:
            return replace(row, ids=row.ids[: kept // 16])
        return row


class Draw:
    def __init__(self, reader: Reader, request: Request, need: Need) -> None:
        self._reader, self._request, self._need = reader, request, need
        self.skipped = 0  # empty rows among those read

    def first(self) -> Generator[Row, None, None]:
        for row in self._usable(self._reader.records):
            yield self._need.trimmed(row)

    def at_random(self, seed: int | str) -> Generator[Row, None, None]:
        """Each row read gets a random key, and those with the smallest are held."""
        need, key = self._need, random.Random(seed).random
        held: list[tuple[float, int, int, Row]] = []  # the largest key is on top
        worth, total = 0, need.total
        for number, row in enumerate(self._pool(random.Random(f"pieces {seed}"))):
            drawn = key()
            if worth >= total and drawn >= -held[0][0]:
                continue
            row = need.trimmed(row)
            heapq.heappush(held, (-drawn, -number, each := need.worth(row), row))
            worth += each
            while worth - held[0][2] >= total:
                worth -= heapq.heappop(held)[2]
        for *_, row in sorted(held, reverse=True):
            yield row

    def _pool(self, order: random.Random) -> Iterator[Row]:
        """All rows; of a large source, as many as its reach allows, from pieces at random."""
        reader, reach, need = self._reader, self._reader.reach, self._need
        pieces = list(reader.pieces()) if reader.pieces else [reader.records]
        order.shuffle(pieces)
        share = 1 / max(1, min(len(pieces), reach.spread))
        rows, worth, spent, whole, total = 0, 0, 0.0, True, need.total
        for visited, piece in enumerate(pieces):
            if worth >= total and (spent >= 1 or (visited >= _MOST_VISITS and spent >= 0.1)):
                whole = False
                break
            before = spent
            for row in self._usable(piece):
                if worth >= total and spent - before >= share:
                    whole = False
                    break
                rows, worth = rows + 1, worth + need.worth(row)
                spent += max(1 / reach.rows, row.size / reach.characters)
                yield row
        if not whole and len(pieces) == 1:
            self._request.notice(f"it is long, so the draw is from its first {rows:,} rows")

    def _usable(self, piece: Piece) -> Iterator[Row]:
        empty, most = 0, _MOST_EMPTY if self._reader.endless else math.inf
        for record in piece():
            if (row := read_row(record, self._request)) is not None:
                empty = 0
                yield row
                continue
            self.skipped, empty = self.skipped + 1, empty + 1
            if empty >= most:
                raise InputError(f"{record.where}: the last {empty:,} rows were all empty")
