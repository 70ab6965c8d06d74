"""Reads what a model's configs, code and card say about its other files. No code is ever run."""

import ast
import json
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import yaml

from orchestrator.base.redaction import HIDDEN, escape_controls
from orchestrator.data.limits import yaml_excess
from orchestrator.planning import file_kinds as kinds
from orchestrator.planning.file_kinds import is_kind
from workers.errors import InputError

MAX_CARD_DEPTH = 32
MAX_CARD_VALUES = 1_000_000  # with every alias counted as what it stands for
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\r?\n---", re.DOTALL)
_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
_NAMES_A_VOCABULARY = re.compile(r"vocab|merges|tokenizer|spm|sp_model|bpe|chat_template")
_NAMES_DATA = re.compile(r"(^|[\W_])(train(ing)?|valid(ation)?|val|dev|eval|test|dataset)([\W_]|$)")
_NEVER_READ = (*kinds.HIDDEN, *kinds.TRAINING_STATE, *kinds.OTHER_WEIGHTS)


class References:
    """The files that loaders read from one model: by fixed names, or because the model names them.

    Args:
        read: Returns a file's content by its path in the model, or None if there is no such file.
        entries: Lists a folder, such as `""` or `"1_Pooling/"`. Folders' names end in a slash.
    """

    def __init__(self, read: Callable[[str], bytes | None], entries: Callable[[str], set[str]]):
        self._read = read
        self._code: set[str] = set()
        self._literals: set[str] = set()  # the strings in that code
        self._words = {"audio_tokenizer_name_or_path"}  # and all its names; transformers reads this
        top = entries("")
        configs = [self._json(name) for name in kinds.CONFIGS]
        modules = self._json("modules.json", list)
        named = [name for each in (*configs, *modules) for name in code_named_by(each)]
        plugins = [name for name in top if is_kind(name, kinds.PLUGINS)]
        self._follow([*named, *plugins, "custom_generate/generate.py"])
        self._literals |= {name for config in configs for name in self._files_named_by(config)}
        # Each of these holds a part of the model, such as a second tokenizer or a pooling layer.
        self._parts = {
            *(f"{each.get('path')}/" for each in modules if isinstance(each, dict)),
            *(f"{name}/" for name in self._json("router_config.json").get("types") or ()),
            *(name for name in top if name.endswith("/") and is_kind(name, kinds.PART_FOLDERS)),
            *(name for name in top if name.endswith("/") and name[:-1] in self._literals),
        }
        # Trainers write a `params.json` too. Only Mistral's, which describes the model, is read.
        params = self._json("params.json")
        self._has_foreign_params = bool(params) and not params.keys() & {"dim", "n_layers"}

    @property
    def needed_keys(self) -> frozenset[str]:
        """The keys of a config that the model's own code may read."""
        return frozenset(self._words | self._literals)

    def is_read(self, name: str) -> bool:
        if name in self._code:
            return True
        if is_kind(name, _NEVER_READ) or (name == "params.json" and self._has_foreign_params):
            return False
        if is_kind(name, kinds.SIDE_FILES if "/" not in name else kinds.NESTED_SIDE_FILES):
            return True
        is_in_part = name.startswith(tuple(self._parts))
        if is_in_part and is_kind(posixpath.basename(name), kinds.PART_FILES):
            return True
        is_named = name in self._literals or self._literals.issuperset(name.split("/"))
        is_private = is_kind(name, kinds.SECRETS) or _NAMES_DATA.search(name.lower())
        return is_named and "." in name and not is_private

    def reach_into(self, folder: str) -> bool:
        """Whether a folder may hold a file that is read. Others, which may be huge, stay shut."""
        named = (*self._code, *self._literals, *self._parts, *kinds.NESTED_SIDE_FILES, "licenses/")
        is_above = any(name.lower().startswith(folder.lower()) for name in named)
        return is_above or folder.startswith(tuple(self._parts))

    def _json(self, name: str, kind: type = dict) -> Any:
        with suppress(ValueError, RecursionError):  # whoever reads the file reports that
            if isinstance(value := json.loads(self._read(name) or b""), kind):
                return value
        return kind()

    def _follow(self, modules: list[str]) -> None:
        while modules:
            name = modules.pop()
            is_inside = not name.startswith(("/", "../"))
            if name in self._code or not is_inside or (code := self._read(name)) is None:
                continue
            self._code.add(name)
            for node in _nodes(code):
                modules += _imported(node, name)
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    self._literals.add(node.value.removeprefix("./").lstrip("/"))
                elif isinstance(node, ast.Attribute):
                    self._words.add(node.attr)
                elif isinstance(node, ast.arg):
                    self._words.add(node.arg)

    def _files_named_by(self, config: dict[str, Any]) -> Iterator[str]:
        """A trainer may leave its data's names in the config, so not every value counts."""
        pending = list(config.items())
        while pending:
            key, value = pending.pop()
            if isinstance(value, dict):
                pending += value.items()
            elif isinstance(value, list):
                pending += [(key, each) for each in value]
            elif isinstance(value, str) and not _NAMES_DATA.search(key):
                is_used = key in self._words or key in self._literals
                if is_used or _NAMES_A_VOCABULARY.search(key):
                    yield value.removeprefix("./")


def code_named_by(config: Any) -> Iterator[str]:
    """Yield the Python files that a config, or an entry of `modules.json`, tells loaders to run."""
    if not isinstance(config, dict):
        return
    pending = [config.get(key) for key in ("auto_map", "custom_pipelines", "type")]
    while pending:
        # A tokenizer's entry is a slow and a fast class, and in old configs that is the whole map.
        if isinstance(entry := pending.pop(), dict | list):
            pending += entry.values() if isinstance(entry, dict) else entry
        # transformers itself fetches `repository--module.Class` from that other repository.
        elif isinstance(entry, str) and "." in entry and "--" not in entry:
            yield entry.rpartition(".")[0].replace(".", "/") + ".py"


def named_by_code(code: bytes, name: str) -> Iterator[str]:
    """Yield the relative imports of the module `name`, and its tokenizer's vocabulary files."""
    for node in _nodes(code):
        if isinstance(node, ast.ImportFrom) and node.level:
            yield from _imported(node, name)
        elif isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Dict):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if ast.unparse(target).lower() == "vocab_files_names":
                for value in node.value.values:
                    if isinstance(value, ast.Constant) and isinstance(value.value, str):
                        yield value.value.removeprefix("./")


def _nodes(code: bytes) -> Iterator[ast.AST]:
    """The syntax that an import of this module would run."""
    with suppress(SyntaxError, ValueError, RecursionError):  # transformers reports it on import
        for statement in ast.parse(code).body:
            if not (isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)):
                yield from ast.walk(statement)


def _imported(node: ast.AST, importer: str) -> Iterator[str]:
    """The files of the model that an import statement may mean."""
    if isinstance(node, ast.Import):
        start, modules = "", [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
        start = posixpath.join(importer, *[".."] * node.level) if node.level else ""
        modules = [f"{node.module or ''}.{alias.name}" for alias in node.names]
    else:
        return
    for module in modules:
        parts = module.strip(".*").split(".")
        for end in range(1, len(parts) + 1):
            path = posixpath.normpath(posixpath.join(start, *parts[:end]))
            yield from (f"{path}.py", f"{path}/__init__.py")


def card_metadata(card: bytes, place: str) -> dict[str, Any] | None:
    """Return the entries of a card's metadata that also hold for an export of its model.

    A mistake in one entry does not lose the others. None means that the licence is unreadable.
    """
    encoding = "utf-16" if card.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    found = _FRONT_MATTER.match(card.decode(encoding, "replace"))
    metadata = _parse(found[1], place) if found else {}
    if found and metadata is None:
        metadata = {}
        for entry in re.split(r"\n(?=\w)", found[1]):
            parsed = _parse(entry, place) if entry.startswith(_INHERITED) else {}
            if parsed is None and entry.startswith("license:"):
                return None
            metadata |= parsed or {}
    inherited: dict[str, Any] = {}
    for key in _INHERITED:
        value = (metadata or {}).get(key)
        if isinstance(value, list):
            texts = (each for each in value if isinstance(each, str))
            inherited[key] = [escape_controls(each) for each in texts if f"[{each}]" != HIDDEN]
        elif isinstance(value, str) and not value.startswith(("/", "~", "file:")):
            inherited[key] = escape_controls(value)
    return inherited


def _parse(text: str, place: str) -> dict[str, Any] | None:
    """Read every scalar as text, so that Norwegian's code `no` does not become False."""
    try:
        if not (excess := yaml_excess(text, yaml.CBaseLoader, MAX_CARD_DEPTH, MAX_CARD_VALUES)):
            value = yaml.load(text, yaml.CBaseLoader)
            return value if isinstance(value, dict) else {}
    except yaml.YAMLError as error:
        if "nesting depth" not in str(error):  # libyaml reads ahead, and may meet its limit first
            return None
        excess = f"may be nested {MAX_CARD_DEPTH} levels deep"
    raise InputError(f"the metadata of {place} is too large: it {excess}")
