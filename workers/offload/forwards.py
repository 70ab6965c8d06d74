"""The forwards that are running: what each holds onloaded, and what to prefetch behind it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from workers.errors import some
from workers.offload.hooks import OffloadHook, UnpackingParameters, hook_of, offloaded_weights

if TYPE_CHECKING:
    from workers.offload.dispatch import Dispatch

kept_onloaded: ContextVar[dict[OffloadHook, None] | None] = ContextVar("kept", default=None)
_LOOK_AHEAD = 8  # how many small or resident units prefetch may pass to reach the next block


@dataclass
class _Call:
    """One running forward: the hooks that it holds, and the inner ones that it has unwrapped."""

    held: list[OffloadHook]
    unwrapped: list[OffloadHook]
    by_hand: list[OffloadHook] = field(default_factory=list)


class Forwards:
    """Onloads a dispatch's modules as they start to run, and prefetches what ran next last time."""

    def __init__(self, dispatch: "Dispatch") -> None:
        self._dispatch = dispatch
        self.successors: dict[OffloadHook, OffloadHook] = {}
        self._first: OffloadHook | None = None
        self._latest: OffloadHook | None = None
        self._calls: list[_Call] = []
        self._by_hand: dict[OffloadHook, list[OffloadHook]] = {}

    def enter(self, hook: OffloadHook) -> None:
        """Onload a module for its forward. A block loads whole, as it may read its children's."""
        dispatch = self._dispatch
        hooks = dispatch.unit(hook)
        for each in hooks:
            for name, _, _ in each.valueless():
                raise ValueError(
                    f"{each.name}.{name} was put on the meta device after the model was "
                    "dispatched, so it has no value; put new modules on get_execution_device, or "
                    "add them inside disable_hf_hook"
                )
        loads = dispatch.predict and bool(hook.is_block or offloaded_weights(hooks, experts=False))
        self._hold(hooks)
        # With the inner hooks unwrapped, torch.compile sees the same plain block every time.
        self._calls.append(_Call(hooks, [inner for inner in hooks[1:] if inner.unwrap()]))
        if loads:
            self._look_ahead(hook)

    def leave(self, hook: OffloadHook) -> None:
        call = self._calls.pop(max(i for i, c in enumerate(self._calls) if c.held[0] is hook))
        for inner in call.unwrapped:
            inner.wrap()
        for each in call.by_hand:
            self.release_by_hand(each)
        self._dispatch.release(call.held)
        if changed := [
            each.name
            for each in call.held
            if isinstance(each.parameters, UnpackingParameters) and each.parameters.was_written()
        ]:
            raise RuntimeError(
                f"the unpacked weight of {some(changed)} was changed, which cannot be kept; change "
                "its stored tensors, or load the model with load_offloaded"
            )

    def borrow(self, hook: OffloadHook) -> bool:
        """Onload a module for the rest of the running forward, and say whether there is one."""
        if self._calls and not hook.holds and hook_of(hook.module) is hook:
            self._hold([hook])
            self._calls[-1].held.append(hook)
        return bool(self._calls)

    def hold_by_hand(self, hook: OffloadHook) -> None:
        """Onload a module until `release_by_hand`, or the end of the running forward."""
        if hook in self._by_hand:
            return
        hooks = self._dispatch.unit(hook)
        self._dispatch.hold(hooks, unit=hook, watched=True)
        self._by_hand[hook] = hooks
        if self._calls:
            self._calls[-1].by_hand.append(hook)

    def release_by_hand(self, hook: OffloadHook) -> None:
        self._dispatch.release(self._by_hand.pop(hook, []))

    def _hold(self, hooks: list[OffloadHook]) -> None:
        is_kept = kept_onloaded.get() is not None  # what stays past its forward is wanted whole
        self._dispatch.hold(hooks, unit=hooks[0], experts=is_kept, watched=True)

    def _look_ahead(self, hook: OffloadHook) -> None:
        """Record that `hook` follows the last unit, and prefetch what followed `hook` last time."""
        if self._first is None:
            self._first = hook
        elif self._latest is not None and hook not in (self._first, self._latest):
            self.successors[self._latest] = hook
        self._latest = ahead = hook
        for _ in range(_LOOK_AHEAD):
            if ahead not in self.successors:
                break
            ahead = self.successors[ahead]
            hooks = self._dispatch.unit(ahead)
            loads_a_block = ahead.is_block and bool(offloaded_weights(hooks, experts=False))
            if not self._dispatch.prefetch_unit(ahead, hooks) or loads_a_block:
                break


class Keeper(AbstractContextManager["Keeper"]):
    """Keeps the modules that finish while it is `active` onloaded, until it is closed."""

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
