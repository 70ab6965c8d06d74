"""Computing a block while the one before it is still being saved."""

from collections.abc import Generator
from concurrent.futures import Future

from workers.protocol import BlockResult
from workers.runtime.timeline import Timeline

# A visit to a block. It yields wherever it can pause, and ends with its result, if it has one.
BlockRun = Generator[None, None, Future[BlockResult] | None]


class OverlappedPass:
    """A worker takes one call at a time, yet a block should be committed as soon as it is on disk.

    So the call that starts a visit returns the result of the one before, at the first pause after
    that is ready. The driver always queues `resume` behind it, and `collect` behind the last.
    """

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._saving: Future[BlockResult] | None = None
        self._running: BlockRun | None = None
        self._error: Exception | None = None

    def start(self, visit: BlockRun) -> BlockResult | None:
        saving = self._saving
        self._saving = None
        self._running = visit
        try:
            while saving is not None and not saving.done() and self._advance():
                pass
        except Exception as error:  # the block before is whole, so it is still committed
            self._error = error
        return self._result(saving)

    def resume(self) -> None:
        if self._error is not None:
            raise self._error
        while self._advance():
            pass

    def collect(self) -> BlockResult | None:
        return self._result(self._saving)

    def _advance(self) -> bool:
        """Run to the next pause. False once the visit is over."""
        if self._running is not None:
            try:
                next(self._running)
            except StopIteration as end:
                self._running = None
                self._saving = end.value
        return self._running is not None

    def _result(self, saving: Future[BlockResult] | None) -> BlockResult | None:
        with self._timeline.phase("write"):
            return None if saving is None else saving.result()
