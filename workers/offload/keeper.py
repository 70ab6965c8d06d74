"""Keeping modules onloaded past the end of their forwards."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from workers.offload.hooks import OffloadHook

kept_onloaded: ContextVar[dict[OffloadHook, None] | None] = ContextVar("kept", default=None)


class Keeper(AbstractContextManager["Keeper"]):
    """Modules that finish while it is `active` stay onloaded until it is closed."""

    def __init__(self, thorough: bool = False) -> None:
        self._kept: dict[OffloadHook, None] = {}
        self._thorough = thorough

    @contextmanager
    def active(self) -> Iterator[None]:
        token = kept_onloaded.set(self._kept)
        try:
            yield
        finally:
            kept_onloaded.reset(token)

    def __exit__(self, *_: object) -> None:
        for hook in self._kept:
            hook.dispatch.release([hook], self._thorough)
