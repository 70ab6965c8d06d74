"""A recipe's file as plain values, within limits that are checked before anything is built."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from orchestrator.data.limits import excess_of, yaml_excess
from orchestrator.data.text import read_text
from workers.errors import InputError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 50_000  # with every alias counted as what it stands for


def read_recipe_file(path: Path) -> dict[str, Any]:
    return parse_recipe_text(read_text(path, MAX_BYTES), str(path))


def parse_recipe_text(text: str, name: str) -> dict[str, Any]:
    if len(text) > MAX_BYTES:
        raise InputError(f"{name} is too large for a recipe; the limit is 1 MiB")
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # as copied from a web page
    try:
        if excess := yaml_excess(text, _Loader, MAX_DEPTH, MAX_VALUES):
            raise yaml.MarkedYAMLError(problem=f"a recipe {excess}")
        written = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{name}{line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(written, dict):
        raise InputError(f"{name} must hold settings such as `scheme: W4A16`")
    return within_limits(written, name)


def within_limits(settings: dict[str, Any], name: str) -> dict[str, Any]:
    """Return the settings, unless they are too deep or too large with their aliases expanded."""
    if excess := excess_of(settings, MAX_DEPTH, MAX_VALUES):
        raise InputError(f"{name} {excess}, which is the limit")
    return settings


def with_plain_keys(values: Mapping[Any, Any]) -> dict[str, Any]:
    """Normalize keys, so that `Group-Size` is `group_size`, and drop those with no value."""
    plain: dict[str, Any] = {}
    for key, value in values.items():
        name = re.sub(r"[-\s]+", "_", str(key).strip().lower())
        if name in plain:
            raise InputError(f"{name} is set twice")
        plain[name] = value
    return {name: value for name, value in plain.items() if value is not None}


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> Any:
        """Refuse a repeated key, which would otherwise drop a setting in silence."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise _problem(f"{key.value} is set twice", key)
            seen.add(key.value)
        return node

    def construct_tuple(self, node: Any) -> list[Any]:
        return self.construct_sequence(node, deep=True)

    def construct_yaml_int(self, node: Any) -> Any:
        """YAML 1.1 reads 2:4 as the base-60 number 124, and 064 as the octal 52."""
        if ":" in node.value:
            return node.value
        return int(node.value) if node.value.isdigit() else super().construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_yaml_int)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
# llm-compressor has written these tags, which here are only data.
_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.construct_tuple)
_PEER_CLASSES = re.compile(r"(compressed_tensors|llmcompressor)\..+|torch\.(device|Size|\w+\d\w*)")


def _as_data(loader: _Loader, name: str, node: yaml.Node) -> Any:
    """An object's fields, or the first argument that it was made from, such as an enum's value."""
    if not _PEER_CLASSES.fullmatch(name):
        raise _problem(f"a recipe cannot call {name}", node)
    if isinstance(node, yaml.SequenceNode):
        return next(iter(loader.construct_sequence(node, deep=True)), None)
    if not isinstance(node, yaml.MappingNode):
        return name  # of a type
    fields = loader.construct_mapping(node, deep=True)
    if isinstance(arguments := fields.get("args"), list) and arguments:
        return arguments[0]
    state = fields.get("state", fields)
    return state.get("__dict__", state) if isinstance(state, dict) else state


for _tag in ("object/apply", "object/new", "object", "name"):
    _Loader.add_multi_constructor(f"tag:yaml.org,2002:python/{_tag}:", _as_data)


def _problem(text: str, at: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=at.start_mark)
