"""Knowing a job again, so that a run resumes only from blocks that it would have made itself."""

import hashlib
import json
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic import BaseModel

from orchestrator.data.rows import Selection
from orchestrator.data.samples import Samples
from orchestrator.planning.model_info import ModelInfo
from orchestrator.planning.plan import Plan
from orchestrator.recipe import Recipe
from workers.errors import some
from workers.storage.durable import checksum, stamp_of

_AT_ONCE_BYTES = 1 << 26


@dataclass(frozen=True)
class Fix:
    """A change to Shardline after which some jobs' earlier blocks do not go with new ones."""

    name: str  # journals record it, so it never changes
    summary: str  # for the notice, as in "chats no longer get a second start token"
    applies: Callable[["Fingerprint"], bool]
    alters: tuple[str, ...] = ()  # the fingerprint's entries that it may change, such as "data"


# Add one where a change alters the tokens or the stored layout, and old blocks are not converted.
FIXES: list[Fix] = [
    Fix(
        name="rows-as-served",
        summary="chats and rendered text now reach the model as they would when it is served",
        applies=lambda job: job.samples is not None and job.samples.revised,
        alters=("data",),
    ),
]


@dataclass(frozen=True, kw_only=True)
class Fingerprint:
    """All that decides what a job's blocks become."""

    model: "ModelPrint"
    plan: Plan
    recipe: Recipe
    schedule: str
    rows: Selection | None  # None if the job uses no data
    samples: Samples | None

    @cached_property
    def record(self) -> dict[str, Any]:
        """As the journal keeps it."""
        return {
            "model": self.model.quick,
            "data": self.samples and self.samples.digest(),
            "schedule": self.schedule,
            "storage": self.plan.storage,
            **self.recipe.model_dump(mode="json", exclude={"max_fallbacks", "earlier"}),
        }

    @cached_property
    def fixes(self) -> list[Fix]:
        return [fix for fix in FIXES if fix.applies(self)]

    def fixes_since(self, recorded: list[str], before: dict[str, Any]) -> list[Fix]:
        """Those that a run with the `recorded` ones lacked, unless what they alter is the same."""
        return [
            fix
            for fix in self.fixes
            if fix.name not in recorded
            and (not fix.alters or any(before.get(n) != self.record[n] for n in fix.alters))
        ]

    def mismatch(self, before: dict[str, Any], fixes: list[str], contents: str) -> str | None:
        """How a run with this record, these fixes and a model of these `contents` differs."""
        if unknown := set(fixes) - {fix.name for fix in FIXES}:
            return f"from a later version of Shardline, with the fix {some(sorted(unknown))}"
        now = _without_new_defaults(self.recipe, self.record, before)
        excused = {entry for fix in self.fixes_since(fixes, before) for entry in fix.alters}
        # The model is read only if its files' dates differ.
        if before.get("model") != now["model"] and contents and contents == self.model.contents:
            excused.add("model")
        pinned = f" (it began with --{contents})" if contents.startswith("revision") else ""
        labels = {"model": f"model{pinned}", "data": "data"}
        differing = [
            labels.get(name, f"{name} ({before.get(name)}, now {now.get(name)})")
            for name in now | before
            if before.get(name) != now.get(name) and name not in excused
        ]
        return f"with a different {' and '.join(differing)}" if differing else None


def _without_new_defaults(settings: Any, now: Any, before: Any) -> Any:
    """`now`, the dump of `settings`, less each setting that is at its default and not in `before`.

    A new setting's default must therefore do what was done before the setting existed.
    """
    if isinstance(settings, tuple | list) and isinstance(before, list) and len(before) == len(now):
        return list(map(_without_new_defaults, settings, now, before))
    if not isinstance(settings, BaseModel) or not isinstance(before, dict):
        return now
    kept = dict(now)
    for name, field in type(settings).model_fields.items():
        value = getattr(settings, name)
        if name in now and name in before:
            kept[name] = _without_new_defaults(value, now[name], before[name])
        elif name in now and value == field.get_default(call_default_factory=True):
            del kept[name]
    return kept


class ModelPrint:
    """Knowing a model again: quickly by its files' dates, and surely by their contents."""

    def __init__(self, model_info: ModelInfo) -> None:
        self._checkpoint = model_info.checkpoint
        self._repo = model_info.repo
        self._files = sorted({tensor.file for tensor in model_info.checkpoint.stored.values()})

    @cached_property
    def quick(self) -> str:
        stamps = [(path.name, stamp_of(path)) for path in self._files]
        absent = self._repo and self._repo.revision
        return self._digest([(name, *s[:2]) if s else (name, absent) for name, s in stamps])

    @cached_property
    def contents(self) -> str:
        """This stays the same when the model is copied or downloaded again."""
        if self._repo is not None:
            return f"revision {self._repo.revision}"
        return self._digest([(path.name, checksum(path)) for path in self._files])

    def when_read(self, record: Callable[[str], None]) -> None:
        """A large model is read on the side, while the run goes on."""

        def read() -> None:
            with suppress(OSError):  # the workers report it
                record(self.contents)

        if self._repo or sum(path.stat().st_size for path in self._files) < _AT_ONCE_BYTES:
            read()
        else:
            threading.Thread(target=read, name="fingerprint", daemon=True).start()

    def _digest(self, files: object) -> str:
        return hashlib.sha256(json.dumps([self._checkpoint.config, files]).encode()).hexdigest()
