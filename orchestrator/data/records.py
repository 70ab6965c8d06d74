"""The interface of the readers: each takes a `ReadRequest`, and gives a `Reader` of `RawRow`s."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.data.limits import ReadBudget
from orchestrator.data.text import Where
from workers.errors import InputError, some

HELD_OUT = frozenset({"test", "testing", "validation", "valid", "val", "dev", "eval"})


class RawRow(NamedTuple):
    """A value as it was stored, before it is interpreted as a row."""

    value: Any
    where: Where
    folder: Path = Path()  # what the paths of its images are relative to


Piece = Callable[[], Iterator[RawRow]]  # reads one part of a source, such as a row group


@dataclass(frozen=True)
class ReadLimit:
    """How much of a source a draw reads. It has no time limit, so a seed fixes the result."""

    rows: float
    characters: float
    spread: int = 1  # over at least so many pieces, if there are that many
    lines: float = math.inf  # rows and empty rows together


WHOLE = ReadLimit(math.inf, 2 << 30)
SPREAD = ReadLimit(100_000, 128 << 20, spread=64)
STREAM = ReadLimit(200_000, 512 << 20)
REMOTE = ReadLimit(10_000, 64 << 20, spread=8)
MAX_PIECES = 50_000


@dataclass(frozen=True)
class Reader:
    """An opened source."""

    records: Piece  # all of them, in order
    limit: ReadLimit = WHOLE
    pieces: Iterable[Piece] | None = None  # to be read in any order


@dataclass
class ReadRequest:
    """The options for one source. Readers add the names of those they use to `applied`."""

    name: str
    column: str | None = None
    config: str | None = None
    split: str | None = None
    format: str | None = None
    encoding: str | None = None
    budget: ReadBudget = field(default_factory=ReadBudget)
    applied: set[str] = field(default_factory=set)
    notices: list[str] = field(default_factory=list)

    def notice(self, message: str) -> None:
        """Record a warning. It goes into the report, so it must not quote the data."""
        if (line := f"{self.name}: {message}") not in self.notices:
            self.notices.append(line)

    def choose_split(self, names: Collection[str]) -> str:
        """Return the requested split, or else the only split or the only training split."""
        self.applied.add("split")
        listed = some(names, 12)
        if self.split is not None:
            if self.split not in names:
                raise InputError(f"{self.name} has no split {self.split!r}; it has {listed}")
            return self.split
        training = [name for name in names if name.lower().startswith("train")]
        likely = ["train"] if "train" in names else training or list(names)
        if len(likely) != 1:
            raise InputError(f"{self.name} has the splits {listed}; choose one with --split")
        return likely[0]
