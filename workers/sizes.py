"""Sizes as people type them."""

import re

from workers.errors import InputError

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?)b?|b)?")


def parse_size(value: int | str) -> int:
    """Bytes in `20GB` (powers of 1,000), `20 GiB` (powers of 1,024) or a plain number."""
    match = _SIZE.fullmatch(str(value).strip().lower())
    if match is None:
        raise InputError(f"{value!r} is not a size; write it like 20GiB, 1.5GB or 500MiB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)
