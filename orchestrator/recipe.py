"""What is done to the weights, as a user writes it and as each export records it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BeforeValidator, Field, field_validator, model_validator

from orchestrator.data.text import read_text
from orchestrator.settings import Settings
from workers.errors import InputError

_MAX_BYTES = 1 << 20
Scheme = Literal["W4A16", "W4A16_ASYM", "W8A16", "FP8_DYNAMIC"]
Patterns = Annotated[tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class Recipe(Settings):
    version: Literal[1] = 1
    scheme: Annotated[Scheme, BeforeValidator(lambda name: str(name).upper())] = "W4A16"
    group_size: int | None = None
    method: Annotated[Literal["gptq", "rtn"], BeforeValidator(lambda v: str(v).lower())] = "gptq"
    ignore: Patterns = ()
    damping: Annotated[float, Field(gt=0, le=1)] = 0.01
    correction: bool = True
    negative_scales: bool = False
    max_fallbacks: Annotated[float, Field(ge=0, lt=1)] = 0.05

    @field_validator("ignore")
    @classmethod
    def _patterns_compile(cls, patterns: tuple[str, ...]) -> tuple[str, ...]:
        for pattern in patterns:
            try:
                re.compile(pattern[3:] if pattern.startswith("re:") else "")
            except re.error as error:
                raise ValueError(f"{pattern!r} is not a valid pattern: {error}") from None
        return tuple(dict.fromkeys(patterns))

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.group_size is not None and self.group_size < 1 and self.group_size != -1:
            raise ValueError("group_size must be positive, or -1 for one scale per row")
        if self.scheme == "FP8_DYNAMIC" and self.group_size not in (None, -1):
            raise ValueError("FP8_DYNAMIC has one scale per row, so it takes no group size")
        if self.negative_scales and (self.scheme not in ("W4A16", "W8A16") or self.method == "rtn"):
            raise ValueError("negative_scales needs GPTQ on a symmetric integer scheme")
        return self

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False)


def load_recipe(source: Any, overrides: dict[str, Any]) -> Recipe:
    """The recipe in a file or a mapping, with flags laid over it. `ignore` is added to."""
    if source is None:
        written = {}
    elif isinstance(source, Mapping):
        written = dict(source)
    else:
        written = _read(Path(source).expanduser())
    where = f"{source}: " if isinstance(source, str | Path) else ""
    base = Recipe.parse({k: v for k, v in written.items() if v is not None}, where)
    merged = base.model_dump() | overrides
    merged["ignore"] = base.ignore + Recipe.parse({"ignore": overrides.get("ignore", ())}).ignore
    return Recipe.parse(merged)


class _Loader(yaml.SafeLoader):
    """A repeated key would otherwise drop a setting in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value} is set twice", problem_mark=key.start_mark
                )
            seen.add(key.value if isinstance(key, yaml.ScalarNode) else None)
        return super().construct_mapping(node, deep)


def _read(path: Path) -> dict[str, Any]:
    if path.is_file() and path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is too large for a recipe; the limit is 1 MiB")
    try:
        written = yaml.load(read_text(path), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(written, dict):
        raise InputError(f"{path} must hold settings such as `scheme: W4A16`")
    return written
