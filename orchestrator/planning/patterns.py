"""Matching a recipe's patterns to names, and what is done about a pattern that matches none."""

import difflib
import re
from collections.abc import Collection
from fnmatch import fnmatchcase

from orchestrator.recipe import Recipe
from workers.errors import InputError
from workers.storage.patterns import name_pattern


def matches(pattern: str, name: str) -> bool:
    """Match a module's name against `re:REGEX`, or a name or glob that also covers its children."""
    if pattern.startswith("re:"):
        return name_pattern(pattern[3:]).matches(name)
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


class UnmatchedPatterns:
    """Collects a recipe's patterns that match no module.

    Such a pattern is refused, except in llm-compressor's `ignore`, which is reused across models.
    """

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._notices: dict[str, str] = {}  # by pattern

    def add(self, setting: str, pattern: str, names: Collection[str]) -> None:
        """Refuse a pattern that matches none of the names, unless it may."""
        words = re.sub(r"^re:|[^\w.]|^\.", "", pattern).strip(".")[:200]
        ending = [name for name in names if name.endswith(words)]
        near = ending[:3] or difflib.get_close_matches(words, set(names), 3, 0)
        problem = (
            f"the {setting} pattern {pattern!r} matches no module; the nearest names are "
            f"{', '.join(dict.fromkeys(near))}"
        )
        if setting == "target" or pattern not in self._recipe.optional_ignores:
            raise InputError(f"{problem}. A regular expression starts with re:")
        self._notices.setdefault(pattern, problem)

    def cleaned_recipe(self) -> Recipe:
        """Return the recipe without the unmatched patterns, so that the export's recipe runs."""
        recipe = self._recipe
        if not self._notices:
            return recipe

        def live(patterns: tuple[str, ...] | None) -> tuple[str, ...] | None:
            return patterns and tuple(each for each in patterns if each not in self._notices)

        groups = recipe.groups and tuple(
            group.model_copy(update={"ignore": live(group.ignore)}) for group in recipe.groups
        )
        lists = {name: live(getattr(recipe, name)) for name in Recipe.IGNORE_LISTS}
        cleaned = recipe.model_copy(update={**lists, "groups": groups})
        return cleaned.noting((*recipe.notes, *self._notices.values()))
