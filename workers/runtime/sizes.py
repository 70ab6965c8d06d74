"""Sizes as people type them."""

import re
import unicodedata
from decimal import Decimal

from workers.errors import InputError

_PREFIXES = "kmgtp"
_SIZE = re.compile(
    r"\+?((?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:e[+-]?\d{1,2})?)\s*"
    r"(?:([kmgtp])(i?)|(kilo|mega|giga|tera|peta)|(kibi|mebi|gibi|tebi|pebi))?\s*(?:b|bytes?)?"
)
_GROUPING = re.compile(r"(?<=\d)[_ '](?=\d{3}(?!\d))")
_MANY_COMMAS = re.compile(r"\d{1,3}(?:,\d{3}){2,}(?![\d,])")  # no decimal mark comes twice


def parse_size(value: int | str) -> int:
    """Bytes in `20GB` (powers of 1,000), `20 GiB` (powers of 1,024) or a plain number."""
    text = unicodedata.normalize("NFKC", str(value)).strip().strip("\ufeff\"'").strip().lower()
    text = _GROUPING.sub("", text)
    if _MANY_COMMAS.match(text):
        text = text.replace(",", "")
    match = _SIZE.fullmatch(text)
    if match is None:
        doubt = "a comma may mark decimals or thousands, so " if re.search(r"\d,\d", text) else ""
        raise InputError(
            f"{value!r:.60} is not a size; {doubt}write it like 20GiB, 1.5GB or 500MiB"
        )
    number, letter, binary, decimal_word, binary_word = match.groups()
    prefix = letter or decimal_word or binary_word
    power = _PREFIXES.index(prefix[0]) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary or binary_word else 1000) ** power)
