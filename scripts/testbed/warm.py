"""Python processes forked from one that has imported the libraries, which saves seconds on each.

Ray starts a worker as usual, and that process asks here for a fork to take its place.
"""

import multiprocessing
import os
import runpy
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection, Listener
from multiprocessing.process import BaseProcess
from pathlib import Path

_PRELOADED = [
    "orchestrator.run.run",
    "transformers.models.llama.modeling_llama",
    "transformers.models.mixtral.modeling_mixtral",
    "scripts.testbed.warm",
]


class Forks:
    def __init__(self, address: Path) -> None:
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(_PRELOADED)
        self.stand_ins: dict[int, int] = {}  # by the process whose place each has taken
        self._listener = Listener(str(address))
        self._lock = threading.Lock()
        threading.Thread(target=self._serve, daemon=True).start()

    def start(self, words: list[str], environment: dict[str, str], log: Path | None) -> BaseProcess:
        """As `python WORDS`, for a script's path and its arguments."""
        process = self._context.Process(target=_become, args=(words, environment, log))
        with self._lock:
            process.start()
        return process

    def close(self) -> None:
        for child in multiprocessing.active_children():
            child.kill()
        self._listener.close()

    def _serve(self) -> None:
        with suppress(OSError):  # closed
            while True:
                link = self._listener.accept()
                threading.Thread(target=self._replace, args=(link,), daemon=True).start()

    def _replace(self, link: Connection) -> None:
        """When either of the two processes ends, so does the other."""
        with link, suppress(EOFError):
            pid, words, environment = link.recv()
            fork = self.start(words, environment, None)
            self.stand_ins[pid] = fork.pid or 0
            multiprocessing.connection.wait([link, fork.sentinel])
            fork.kill()


def _become(words: list[str], environment: dict[str, str], log: Path | None) -> None:
    os.environ.clear()
    os.environ.update(environment)
    if log is not None:
        with log.open("ab") as file:
            os.dup2(file.fileno(), 1), os.dup2(file.fileno(), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores Ctrl-C
    sys.argv = words
    runpy.run_path(words[0], run_name="__main__")
