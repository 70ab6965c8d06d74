"""Keeping credentials and local paths out of what is printed, logged, exported or pushed.

`redact` is for messages, and hides generously, as a log loses nothing by it. The functions for a
model's files are stricter: a false alarm would alter or refuse a real model, so placeholders,
special tokens and the words of a vocabulary must all pass.
"""

import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from typing import Any

HIDDEN = "[hidden]"
_SECRET_VARIABLE = re.compile(
    r"(?:^|_)(?:TOKEN|SECRET|PASSWORD|PASSWD|(?:API|ACCESS|ACCOUNT|SAS|MASTER)_?KEY)(?:_|$)"
)
_NAMES_A_PLACE = ("_PATH", "_FILE", "_DIR", "_MODE")
_SHORTEST_SECRET = 8  # anything shorter is a switch, such as HF_HUB_DISABLE_IMPLICIT_TOKEN=1
_SECRETS_IN_MESSAGES = re.compile(
    r"\bhf_(?:oauth_[\w.-]+|[A-Za-z0-9]{20,})"
    r"|(?<=://)[^\s/@]+(?=@)"
    r"|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|(?i:(?<=token=)|(?<=signature=)|(?<=[?&]sig=)|(?<=credential=)|(?<=password=)|(?<=api_key=))[^\s&'\"]{8,}"
)
_UNSAFE = {"Cc", "Cs", "Zl", "Zp"}
_REORDERING = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")
# Each pattern starts with a literal, which lets `re` skip through a large vocabulary quickly.
_TOKEN_FORMATS = [
    re.compile(pattern)
    for pattern in (
        rb"hf_(?:oauth_[\w.-]{20,}|[A-Za-z0-9]{30,})",
        rb"api_org_[A-Za-z0-9]{30,}",
        rb"gh[oprsu]_[A-Za-z0-9]{30,}",
        rb"github_pat_\w{40,}",
        rb"glpat-[\w-]{20,}",
        rb"sk-(?:(?:proj|ant|or|svcacct|admin)-[\w-]{24,}|[A-Za-z0-9]{32,})",
        rb"sk_live_[A-Za-z0-9]{20,}",
        rb"xox[abeprs]-\d[\w-]{16,}",
        rb"wandb_v1_\w{30,}",
        rb"AIza(?<![\w+/]AIza)[\w-]{35}(?![\w+/=])",
        rb"A[KS]IA(?<![A-Z0-9+/]....)[A-Z0-9]{16}(?![A-Za-z0-9+/=])",
        rb"eyJ[\w-]{10,1000}\.eyJ[\w-]{10,}\.[\w-]{10,}",
        rb"-----BEGIN [A-Z ]*PRIVATE KEY(?: BLOCK)?-----"
        rb"(?:(?s:.){0,16384}?-----END [A-Z ]*-----|[\w+/=\s\\]*)",
    )
]
_IN_ADDRESS = re.compile(rb"://[^\s/@:\"']{0,200}:([^\s/@\"']{4,200})@")
_BEARER = re.compile(rb"Bearer ([\w.~+/=-]{16,})")
# What follows a name in code, JSON, YAML, a shell or an address: the operator, a quote, the value.
_ASSIGNED = rb"""(?:\\?["']\]?)?((?::[ ]str)?[ \t]*[:=][ \t]*|[ ])(\\?["'])?([^\s"'\\,;&`)]{8,})"""
_ASSIGNMENTS = [
    re.compile(rb"(%s)%s" % (word, _ASSIGNED))
    for word in (rb"token", rb"key", rb"secret", rb"passw(?:or)?d", rb"sig(?:nature)?")
]
_NAME_BEFORE = re.compile(rb"[\w-]*\Z")
_SECRET_NAME = re.compile(
    r"(secret|passw(or)?d|passphrase|credential|authorization|connection_?string|(^|_)pwd"
    r"|(api|access|secret|private|account|master|auth|licen[cs]e|subscription|wandb|openai)_?key"
    r"|(api|access|o?auth|bearer|refresh|session|security|secret|private|sas|hub|hf|hugging_?face"
    r"|github|gitlab|slack|wandb|mlflow|databricks|service)_?token)s?$"
)
_TOKEN_OR_KEY = re.compile(r"(token|key|(^|_)sig|signature)$")
_RANDOM = re.compile(r"(?=[A-Za-z0-9]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{16}")
_PLACEHOLDER = re.compile(
    r"^[<\[{($%*]|xxxx|\.\.\.|\*\*\*|(^|[\W_])your|[_-]here$|placeholder|^dummy|abc123$"
    r"|^(empty|none|null|true|false|pass|pwd|token|changeme|not.needed|sk-no-key-required)$",
    re.IGNORECASE,
)
_OVERLAP = 4096  # bytes that two pieces of a file share, so that no secret falls between them
_LOCAL_PATH = re.compile(
    r"^(/+[\w.@ -]+/|~\w*/|\.\./|[A-Za-z]:[\\/]|\\\\\w|(file|s3a?|gs|az|abfss?|hdfs|dbfs):/)"
    r"|[ =]/(home|Users|root|mnt|data|scratch|workspace|tmp)/"
)
_HUB_NAME = re.compile(r"(\w[\w.-]*(/[\w.-]+)?)?")
# The model's own words, among which `/people/person` is a label and `password` a token.
_MODELS_WORDS = re.compile(
    r"id2label|label2id|.*special_tokens|added_tokens.*|prompts|stop_strings|chat_template"
)
_HOME = re.compile(
    rb"(?<![\w.~-])(?:/home/|/Users/|[A-Z]:\\+Users\\+)(?!user|your|ubuntu\b)\w[^\s\"'`)\]]*(?<!\\)"
)
_PATH_IN_METADATA = re.compile(rb"""(?m)^[ -]*(?:[\w-]+: +)?["']?(~?/[\w.@-]+/[^\s"']+)["']?\s*$""")


def redact(text: str) -> str:
    """Hide Hub tokens, credentials in addresses, and secrets that the environment holds."""
    for name, value in os.environ.items():
        secret = value.strip()
        if len(secret) >= _SHORTEST_SECRET and secret in text and _is_secret_variable(name):
            text = text.replace(secret, HIDDEN)
    return _SECRETS_IN_MESSAGES.sub(HIDDEN, text)


def escape_controls(text: str, keep: str = "") -> str:
    """Spell out control characters, so that they cannot steer a terminal or forge a line."""
    if text.isprintable():
        return text
    return "".join(
        each.encode("unicode_escape").decode()
        if each not in keep and (each in _REORDERING or unicodedata.category(each) in _UNSAFE)
        else each
        for each in text
    )


def first_secret(pieces: Iterable[bytes | memoryview]) -> int | None:
    """Return the line of the first credential in a file that is read in pieces, if it has one."""
    line, tail = 1, b""
    for piece in pieces:
        data = tail + bytes(piece).replace(b"\0", b"")  # so that UTF-16 is searched too
        if spans := list(_secret_spans(data)):
            return line + data.count(b"\n", 0, min(spans)[0])
        tail = data[-_OVERLAP:]
        line += data.count(b"\n", 0, len(data) - len(tail))
    return None


def clean_document(data: bytes) -> bytes:
    """Hide the credentials, home folders and local paths in a model card or a licence.

    A trainer's card has its local base model in the metadata, and repeats that path in the text.
    """
    metadata = data.partition(b"\n---")[0] if b"---" in data[:16] else b""
    spans = [*_secret_spans(data), *(found.span() for found in _HOME.finditer(data))]
    for path in set(_PATH_IN_METADATA.findall(metadata)):
        spans += [found.span() for found in re.finditer(re.escape(path), data)]
    return _hide(data, spans)


def clean_settings(settings: Any, needed: Collection[str] = ()) -> tuple[Any, list[str]]:
    """Return parsed JSON without its credentials and local paths, and the keys that held them.

    Args:
        settings: The contents of a config.
        needed: Keys that the model reads to find a part of itself. Their local paths are kept.
    """
    removed: list[str] = []

    def clean(value: Any, key: str) -> Any:
        if _MODELS_WORDS.fullmatch(key):
            return value
        if isinstance(value, list):
            return [clean(each, key) for each in value]
        if isinstance(value, dict):
            private = [name for name, each in value.items() if _is_private(name, each, needed)]
            removed.extend(map(_without_secrets, private))
            return {name: clean(each, name) for name, each in value.items() if name not in private}
        if isinstance(value, str) and any(_secret_spans(_encoded(value))):
            removed.append(key)
            return _without_secrets(value)
        return value

    return clean(settings, ""), list(dict.fromkeys(removed))


def _is_private(key: str, value: Any, needed: Collection[str]) -> bool:
    """Whether a config's entry holds a credential or a local path, and so must be removed."""
    if _MODELS_WORDS.fullmatch(key):
        return False
    name = key.lower().replace("-", "_")
    if first_secret([_encoded(key)]):
        return True
    if _SECRET_NAME.search(name):
        return any(each and not _PLACEHOLDER.search(each) for each in _strings(value))
    texts = [each for each in (value if isinstance(value, list) else [value]) if type(each) is str]
    if name == "token":  # which is `from_pretrained`'s name for the Hub's token
        return any(len(each) >= 8 and not _PLACEHOLDER.search(each) for each in texts)
    if _TOKEN_OR_KEY.search(name):
        return any(_RANDOM.search(each) and not _PLACEHOLDER.search(each) for each in texts)
    if name.removeprefix("_") == "name_or_path":
        return not all(map(_HUB_NAME.fullmatch, texts))
    # Loaders find a `vocab_file` and its like in the model's folder, whatever path is recorded.
    if name.endswith("tokens") or (key in needed and not name.endswith("_file")):
        return False
    return any(map(_LOCAL_PATH.search, texts))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)


def _secret_spans(data: bytes) -> Iterator[tuple[int, int]]:
    """Yield the byte ranges of the credentials in a file's content. They may overlap."""
    for pattern in _TOKEN_FORMATS:
        for found in pattern.finditer(data):
            if not re.search(rb"(?i)x{8}|[_-]your", found[0][:24]):
                yield found.span()
    for found in _IN_ADDRESS.finditer(data):
        if not _is_stand_in(found[1].decode("latin-1")):
            yield found.span(1)
    for found in _BEARER.finditer(data):
        if _RANDOM.search(value := found[1].decode()) and not _PLACEHOLDER.search(value):
            yield found.span(1)
    lower = data.lower()
    for pattern in _ASSIGNMENTS:
        yield from (each.span(4) for each in pattern.finditer(lower) if _assigns_secret(data, each))
    for name, value in os.environ.items():
        # A plain word, such as a test database's password, would be found in any vocabulary.
        if _is_secret_variable(name) and re.fullmatch(r"(?=.*[\d-])[\w+/=.-]{16,}", value.strip()):
            secret = re.escape(_encoded(value.strip()))
            yield from (each.span() for each in re.finditer(secret, data))


def _assigns_secret(data: bytes, found: re.Match[bytes]) -> bool:
    """Whether a match of `_ASSIGNMENTS` gives a literal credential to a name that calls for one."""
    before = _NAME_BEFORE.search(data[max(found.start() - 40, 0) : found.end(1)])
    written = before[0].decode() if before else ""
    name = written.lower().replace("-", "_")
    value = data[found.start(4) : found.end(4)].decode("latin-1")
    if (found[2] == b" " and not written.startswith("--")) or _is_stand_in(value):
        return False
    is_quoted = found[3] is not None
    if not is_quoted and re.search(r"[(\[{<|]|^[A-Za-z_]\w*\.[a-z_]", value):  # an expression
        return False
    if not _SECRET_NAME.search(name):
        return bool(_TOKEN_OR_KEY.search(name) and _RANDOM.search(value))
    # Without quotes, a plain word is more likely prose or the name of a variable.
    return is_quoted or bool(re.search(r"[\d-]", value)) or (written.isupper() and found[2] == b"=")


def _is_stand_in(value: str) -> bool:
    """Whether it is a placeholder, or the name of the variable that holds the real value."""
    is_name = re.fullmatch(r"[A-Za-z_]+", value) and _SECRET_NAME.search(value.lower())
    return bool(is_name or _PLACEHOLDER.search(value))


def _hide(data: bytes, spans: Iterable[tuple[int, int]]) -> bytes:
    parts, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            parts += [data[done:start], HIDDEN.encode()]
        done = max(done, end)
    return b"".join([*parts, data[done:]])


def _without_secrets(text: str) -> str:
    data = _encoded(text)
    return _hide(data, _secret_spans(data)).decode(errors="replace")


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _is_secret_variable(name: str) -> bool:
    """Whether the name of an environment variable says that it holds a credential."""
    return bool(_SECRET_VARIABLE.search(name.upper())) and not name.upper().endswith(_NAMES_A_PLACE)
