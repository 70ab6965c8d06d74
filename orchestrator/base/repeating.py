"""Calling a function periodically on a background thread."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def every(
    seconds: float, call: Callable[[], None], patience: float | None = None
) -> Iterator[None]:
    """Make `call` on a thread every so many `seconds`, while the context lasts.

    At the end, a call that is under way is waited for: at most `patience` seconds, if given.
    """
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(seconds):
            call()

    thread = threading.Thread(target=repeat, name=call.__name__, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(patience)
