"""Matching the regular expressions of recipes and configs against modules' names, within limits.

Python's `re` cannot be interrupted, and a pattern such as `(.*.*)*x` would hold it for years.
"""

import functools
import math
import re
import time

import regex

from workers.errors import InputError

MAX_SECONDS = 1.0  # for all of one pattern's slow matches together
MAX_UNROLLED = 2_000_000  # characters; `regex` compiles `a{3}` as `aaa`
_SLOW = 0.0005  # seconds; an ordinary match takes microseconds


class NamePattern:
    """A compiled pattern, which raises `InputError` once it is too large or too slow."""

    def __init__(self, pattern: str) -> None:
        self._shown = f"re:{pattern[:100]}"
        self._seconds_left = MAX_SECONDS
        counts = (max(int(each), 1) for each in re.findall(r"\{(\d{1,20})[\d,]*\}", pattern))
        if len(pattern) * math.prod(counts) > MAX_UNROLLED:
            raise InputError(
                f"the pattern {self._shown!r} has more than {MAX_UNROLLED:,} characters with its "
                "repeats written out, which is the limit"
            )
        try:
            self._compiled = regex.compile(pattern)
        except (regex.error, RecursionError, OverflowError) as error:
            raise InputError(f"{self._shown!r} is not a valid pattern: {error}") from None

    def matches(self, name: str) -> bool:
        """Whether it matches at the start of `name`, as for `re.match`."""
        try:
            return self._compiled.match(name, concurrent=False, timeout=_SLOW) is not None
        except TimeoutError:
            started = time.thread_time()
        try:
            found = self._compiled.match(name, concurrent=False, timeout=self._seconds_left)
        except TimeoutError:
            raise InputError(
                f"the pattern {self._shown!r} takes more than {MAX_SECONDS:g} second to match "
                f"names such as {name}, which is the limit; simplify its repeats, such as (.*)*"
            ) from None
        self._seconds_left = max(self._seconds_left - (time.thread_time() - started), _SLOW)
        return found is not None


name_pattern = functools.lru_cache(maxsize=4096)(NamePattern)
