"""Asking a server again when it is busy, cuts an answer short, or stalls."""

import itertools
import os
import random
import re
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

Answer = TypeVar("Answer")
STALL_VARIABLE = "SHARDLINE_STALL_SECONDS"
BUSY = frozenset({408, 429, 500, 502, 503, 504})
PIECE_S = 120  # for a piece of a file, so that a trickle ends too
TRIES = 11  # about a minute and a half of pauses
_FIRST_TRIES = 3  # to connect to a server that has never answered this process
_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 30
_LONGEST_ASKED_S = 600
_answered: set[str] = set()
_waiting: list[None] = []


class Retryable(NamedTuple):
    """What is known of an error after which the request is worth making again."""

    wait: float = 0  # that the server asked for
    is_unreachable: bool = False


def stall_seconds() -> float:
    """How long an answer may be silent."""
    return float(os.environ.get(STALL_VARIABLE) or 10)


def is_waiting() -> bool:
    """Whether some thread is in a request. Each has a time limit, so that is no hang."""
    return bool(_waiting)


def retrying(
    request: Callable[[], Answer], server: str, retryable: Callable[[Exception], Retryable | None]
) -> Answer:
    """Make a request until it succeeds, with growing pauses.

    Args:
        request: The call to make. Its last error is raised once the tries are used up.
        server: Its address. One that has never answered gets fewer tries to connect.
        retryable: Returns None for an error that is to be raised at once.
    """
    _waiting.append(None)
    try:
        for tries in itertools.count(1):
            try:
                answer = request()
            except Exception as error:
                retry = retryable(error)
                is_new = retry is not None and retry.is_unreachable and server not in _answered
                if retry is None or tries >= (_FIRST_TRIES if is_new else TRIES):
                    raise
                pause = min(_FIRST_PAUSE_S * 2**tries, _LONGEST_PAUSE_S) * random.uniform(0.5, 1)
                time.sleep(pause + min(retry.wait, _LONGEST_ASKED_S))
            else:
                break
    finally:
        _waiting.pop()
    _answered.add(server)
    return answer


def without_secrets(error: Exception, token: str | None = None) -> str:
    """An error's first line. A redirect's address is signed, so queries are left out too."""
    text = str(error).replace(token, "<token>") if token else str(error)
    line = next(iter(text.strip().splitlines()), type(error).__name__)
    return re.sub(r"(?<=\S)\?\S+|(?<=://)[^/\s]+@", "", line)
