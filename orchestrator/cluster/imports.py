"""torch and transformers take seconds to import, so that happens while Ray starts."""

import gc
import importlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def import_heavy(own_process: bool = False) -> None:
    """Imports make many objects and little garbage, so the collector would only slow them."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        importlib.import_module("workers.worker")
        importlib.import_module("transformers.modeling_layers")
    finally:
        if own_process:
            gc.freeze()
        if collecting:
            gc.enable()


@contextmanager
def importing_in_background() -> Iterator[None]:
    def run() -> None:
        with suppress(Exception):  # it is raised again by the import that needs the module
            import_heavy()

    thread = threading.Thread(target=run, name="imports", daemon=True)
    thread.start()
    try:
        yield
    finally:
        thread.join()
