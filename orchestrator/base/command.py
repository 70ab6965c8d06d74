"""The command that started a job: for its report, and to print again with a correction."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from orchestrator.base.secrets import redact

_typed: ContextVar[Sequence[str] | None] = ContextVar("typed", default=None)


@contextmanager
def typed_as(words: Sequence[str]) -> Iterator[None]:
    """Record the command line that asked for whatever is called inside this context."""
    token = _typed.set(words)
    try:
        yield
    finally:
        _typed.reset(token)


def present_command(function: str, arguments: Mapping[str, Any]) -> str:
    """Return the command line, or else the call in Python, with objects shown by their type."""
    if (words := _typed.get()) is not None:
        return redact(shlex.join(words))
    shown = (f"{name}={_shown(value)}" for name, value in arguments.items() if value is not None)
    return redact(f"{function}({', '.join(shown)})")


def corrected_command(words: Sequence[str], flags: Mapping[str, object]) -> str:
    """Return the command with these flags set to other values. A False switch is taken out."""
    end = words.index("--") if "--" in words else len(words)
    kept = []
    rest = iter(words[:end])
    for word in rest:
        if word.partition("=")[0] not in flags:
            kept.append(word)
        elif word in flags and flags[word] is not False:
            next(rest, None)  # its value
    for flag, value in flags.items():
        if value is not False:
            kept += [flag, str(value)]
    return redact(shlex.join([*kept, *words[end:]]))


def _shown(value: Any) -> str:
    if isinstance(value, os.PathLike):
        return repr(os.fspath(value))
    if isinstance(value, str | int | float) or type(value).__name__ in ("dtype", "device"):
        return repr(value)
    return f"<{type(value).__name__}>"
