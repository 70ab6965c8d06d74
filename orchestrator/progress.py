"""What the user sees on standard error: a bar on a terminal, and plain lines elsewhere."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bars


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes:02d} min"
    return f"{minutes} min {seconds:02d} s" if minutes else f"{seconds} s"


def describe_loss(figures: dict[str, Any]) -> str:
    return (
        "KL {kl:.5f}; perplexity {perplexity:.3f}, from {original_perplexity:.3f}; the top token "
        "agrees on {top_token_agreement:.1%} of {tokens} tokens".format(**figures)
    )


class Progress:
    def __init__(self, quiet: bool) -> None:
        self._console = Console(
            stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False
        )
        self.notices: list[str] = []

    def say(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)

    def notice(self, message: str) -> None:
        """A warning, which also goes into the report."""
        if message not in self.notices:
            self.notices.append(message)
            self.say(f"warning: {message}")

    @contextmanager
    def blocks(
        self, verb: str, total: int, done: int = 0, at_once: int = 1
    ) -> Iterator[Callable[[], None]]:
        """Yields what to call for each finished block. `at_once` blocks finish together."""
        started, count = time.perf_counter(), 0
        columns = (TextColumn(verb), BarColumn(), TextColumn("{task.description}"))
        with Bars(*columns, console=self._console, disable=not self._console.is_terminal) as bars:
            bar = bars.add_task(f"block {done}/{total}", total=total, completed=done)

            def advance() -> None:
                nonlocal count
                count += 1
                elapsed = time.perf_counter() - started
                rounds, all_rounds = -(-count // at_once), -(-(total - done) // at_once)
                left = duration(elapsed / rounds * (all_rounds - rounds))
                status = (
                    f"block {done + count}/{total}, {duration(elapsed)} gone, about {left} left"
                )
                bars.update(bar, advance=1, description=status)
                if not self._console.is_terminal:
                    self.say(f"{verb} {status}")

            yield advance
