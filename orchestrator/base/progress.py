"""What a run tells its user: a bar or plain lines on standard error, and the log file."""

import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bars

from orchestrator.base.secrets import escape_controls, redact
from workers.errors import InputError, RunError


class Progress:
    """Prints a run's progress and warnings, and keeps them for the log and the report."""

    def __init__(self, quiet: bool) -> None:
        # rich would believe FORCE_COLOR, which job runners set for output that goes to a file.
        terminal = None if sys.stderr is not None and sys.stderr.isatty() else False
        self._console = Console(
            stderr=True, force_terminal=terminal, markup=False, highlight=False, emoji=False
        )
        self._quiet = quiet
        self.notices: list[str] = []
        self._log = _LogFile()
        self._log_failed = False
        self._lock = threading.RLock()

    def say(self, message: str) -> None:
        """Print a line of progress, and log it."""
        message = redact(message)
        self.show(message)
        self._record(message)

    def show(self, text: str) -> None:
        """Print what must stay out of the log, which is uploaded with the export."""
        if not self._quiet:
            self._print(text)

    def notice(self, *messages: str) -> None:
        """Print warnings, even under `--quiet`, and keep them for the log and the report."""
        for message in map(redact, messages):
            if message not in self.notices:
                self.notices.append(message)
                self._print(f"warning: {message}")
                self._record(f"warning: {message}")

    def _print(self, text: str) -> None:
        self._console.print(escape_controls(text, keep="\n\t"), soft_wrap=True)

    @contextmanager
    def log_to(self, path: Path) -> Iterator[None]:
        """Log past and future messages to `path`, and any error that ends the context."""
        self._log.path = Path(path)
        self._record()
        try:
            yield
        except BaseException as error:
            self._record(redact(_describe_failure(error)))
            raise
        finally:
            with self._lock:
                self._log.path = None
                self._log.close()

    def _record(self, message: str | None = None) -> None:
        lines = [] if message is None else escape_controls(message, keep="\n\t").split("\n")
        with self._lock:
            if (cause := self._log.append(lines)) and not self._log_failed:
                self._log_failed = True
                self._print(f"warning: cannot write the log {self._log.path}: {cause}")

    @contextmanager
    def blocks(
        self, verb: str, total: int, done: int = 0, at_once: int = 1
    ) -> Iterator[Callable[..., None]]:
        """Show a bar or a line for each block, and yield what to call when one is finished.

        Args:
            verb: What is done to a block, such as "quantized".
            total: The number of blocks.
            done: How many were finished earlier.
            at_once: How many finish together, for the estimate of the time left.
        """
        started = time.perf_counter()
        count = 0
        columns = (TextColumn(verb), BarColumn(), TextColumn("{task.description}"))
        console = self._console
        drawn = console.is_terminal and not (console.is_dumb_terminal or self._quiet)
        with Bars(*columns, console=console, disable=not drawn) as bars:
            bar = bars.add_task(f"block {done}/{total}", total=total, completed=done)

            def advance(detail: str = "") -> None:
                nonlocal count
                count += 1
                elapsed = time.perf_counter() - started
                rounds = math.ceil(count / at_once)
                all_rounds = math.ceil((total - done) / at_once)
                left = duration(elapsed / rounds * (all_rounds - rounds))
                status = (
                    f"block {done + count}/{total}, {duration(elapsed)} gone, about {left} left"
                )
                bars.update(bar, advance=1, description=status + detail)
                (self._record if drawn else self.say)(f"{verb} {status}{detail}")

            yield advance


def duration(seconds: float) -> str:
    """Format seconds as `2 h 05 min`, `3 min 20 s` or `12 s`."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes:02d} min"
    return f"{minutes} min {seconds:02d} s" if minutes else f"{seconds} s"


def describe_loss(figures: dict[str, Any]) -> str:
    """Format an evaluation's figures as one line."""
    return (
        "KL {kl:.5f}; perplexity {perplexity:.3f}, from {original_perplexity:.3f}; the top token "
        "agrees on {top_token_agreement:.1%} of {tokens} tokens".format(**figures)
    )


class _LogFile:
    """A log of timestamped lines.

    It is unbuffered, so a killed process loses nothing, and held open, so its folder may move.
    """

    def __init__(self) -> None:
        self.path: Path | None = None  # lines are kept until there is one
        self._descriptor: int | None = None
        self._unwritten = b""

    def append(self, lines: Iterable[str]) -> str | None:
        """Write lines, or return the cause if that fails. They are then retried with the next."""
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        self._unwritten += "".join(f"{now} {s}\n" for s in lines).encode(errors="backslashreplace")
        if self.path is None:
            return None
        try:
            if self._descriptor is not None and not os.fstat(self._descriptor).st_nlink:
                self.close()  # someone has cleared the folder
            if self._descriptor is None:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            while self._unwritten:
                self._unwritten = self._unwritten[os.write(self._descriptor, self._unwritten) :]
        except OSError as error:
            return error.strerror or str(error)
        return None

    def close(self) -> None:
        if self._descriptor is not None:
            with suppress(OSError):  # a network file system reports a full disk only now
                os.close(self._descriptor)
            self._descriptor = None


def _describe_failure(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return "interrupted"
    if isinstance(error, InputError | RunError | OSError):
        return f"error: {error}"
    return "error: " + "".join(traceback.format_exception(error)).rstrip()
