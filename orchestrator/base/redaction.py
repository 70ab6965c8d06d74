"""Removing secrets and control characters from text that is printed, logged or reported."""

import os
import re
import unicodedata

HIDDEN = "[hidden]"
_SECRET_NAME = re.compile(
    r"(?:^|_)(?:TOKEN|SECRET|PASSWORD|PASSWD|(?:API|ACCESS|ACCOUNT|SAS|MASTER)_?KEY)(?:_|$)"
)
_NAMES_A_PLACE = ("_PATH", "_FILE", "_DIR", "_MODE")
_SHORTEST_SECRET = 8  # anything shorter is a switch, such as HF_HUB_DISABLE_IMPLICIT_TOKEN=1
_SECRETS = re.compile(
    r"\bhf_(?:oauth_[\w.-]+|[A-Za-z0-9]{20,})"
    r"|(?<=://)[^\s/@]+(?=@)"
    r"|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|(?i:(?<=token=)|(?<=signature=)|(?<=[?&]sig=)|(?<=credential=)|(?<=password=)|(?<=api_key=))[^\s&'\"]{8,}"
)
_UNSAFE = {"Cc", "Cs", "Zl", "Zp"}
_REORDERING = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def redact(text: str) -> str:
    """Hide Hub tokens, credentials in addresses, and secrets that the environment holds."""
    for name, value in os.environ.items():
        secret = value.strip()
        if len(secret) >= _SHORTEST_SECRET and secret in text and is_secret_variable(name):
            text = text.replace(secret, HIDDEN)
    return _SECRETS.sub(HIDDEN, text)


def escape_controls(text: str, keep: str = "") -> str:
    """Control characters spelled out, so that they cannot steer a terminal or forge a line."""
    if text.isprintable():
        return text
    return "".join(
        each.encode("unicode_escape").decode()
        if each not in keep and (each in _REORDERING or unicodedata.category(each) in _UNSAFE)
        else each
        for each in text
    )


def is_secret_variable(name: str) -> bool:
    """Whether the name of an environment variable says that it holds a credential."""
    return bool(_SECRET_NAME.search(name.upper())) and not name.upper().endswith(_NAMES_A_PLACE)
