"""What every reader is asked for, and what it gives back."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.data.text import Where
from workers.errors import InputError, some

HELD_OUT = frozenset({"test", "testing", "validation", "valid", "val", "dev", "eval"})


class Record(NamedTuple):
    """A value as it was stored, not yet understood as a row."""

    value: Any
    where: Where
    folder: Path = Path()  # what the paths of its images are relative to


Piece = Callable[[], Iterator[Record]]


@dataclass(frozen=True)
class Reach:
    """How much of a source a draw reads. The limits are counts, so a seed fixes the result."""

    rows: float
    characters: float
    spread: int = 1  # over at least so many pieces, if there are that many


WHOLE = Reach(math.inf, 2 << 30)
SCATTERED = Reach(100_000, 128 << 20, spread=64)
STREAM = Reach(200_000, 512 << 20)
REMOTE = Reach(10_000, 64 << 20, spread=8)
MOST_PIECES = 50_000


@dataclass(frozen=True)
class Reader:
    records: Piece  # all of them, in order
    reach: Reach = WHOLE
    pieces: Callable[[], Sequence[Piece]] | None = None  # parts that can be read in any order
    endless: bool = False  # for all that is known


@dataclass
class Request:
    """The options for one source. Readers enter those that they follow in `followed`."""

    name: str
    column: str | None = None
    config: str | None = None
    split: str | None = None
    format: str | None = None
    followed: set[str] = field(default_factory=set)
    notices: list[str] = field(default_factory=list)

    def notice(self, message: str) -> None:
        """For the report, so it must hold no text from the data."""
        if (line := f"{self.name}: {message}") not in self.notices:
            self.notices.append(line)

    def choose_split(self, names: Collection[str]) -> str:
        """The one asked for; else the only one, or the only one for training."""
        self.followed.add("split")
        listed = some(names, 12)
        if self.split is not None:
            found = [name for name in names if name == self.split] or [
                name for name in names if name.lower() == self.split.lower()
            ]
            if not found:
                raise InputError(f"{self.name} has no split {self.split!r}; it has {listed}")
            return found[0]
        training = [name for name in names if name.lower().startswith("train")]
        likely = ["train"] if "train" in names else training or list(names)
        if len(likely) != 1:
            raise InputError(f"{self.name} has the splits {listed}; choose one with --split")
        return likely[0]
