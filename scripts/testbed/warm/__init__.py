"""Start Python processes as forks of one that has already imported torch and transformers.

Those imports take several seconds, which is most of what a tiny job costs. Inside
`warm_starts()`, a Ray worker or a `WarmProcess` starts as usual, but at once asks a server for a
fork to run in its place (`site/sitecustomize.py`). The fork takes over its arguments, environment,
folder and standard streams, and when either of the two ends, so does the other (`server.py`).

A fork is no child of the process that asked for it, and it has the libraries and this checkout's
code loaded. So a test of imports, of shipping code, of peak memory or of the process tree must
start its processes in the ordinary way.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

SITE = str(Path(__file__).parent / "site")


@contextmanager
def warm_starts() -> Iterator[None]:
    """Fork the workers of every Ray cluster that is started meanwhile. The servers end with it."""
    if "WARM_FOLDER" in os.environ:  # the caller's servers serve this process too
        yield
        return
    # A socket's path has at most 107 bytes, so the folder is not below TMPDIR.
    with tempfile.TemporaryDirectory(prefix="warm-", dir="/tmp") as folder:
        Path(folder, "owner").write_text(str(os.getpid()))
        os.environ["WARM_FOLDER"] = folder
        sys.path.insert(0, SITE)  # an embedded cluster gives this path to its workers
        try:
            yield
        finally:
            sys.path.remove(SITE)
            del os.environ["WARM_FOLDER"]


def warm_path(path: str | None) -> str:
    """Return a PYTHONPATH under which processes can be forked, given the one that they need."""
    return os.pathsep.join(filter(None, (SITE, path)))


def fork_of(pid: int) -> int | None:
    """Return the id of the fork that runs in the place of Ray's worker `pid`, if there is one."""
    with suppress(KeyError, FileNotFoundError):
        return int(os.readlink(Path(os.environ["WARM_FOLDER"], f"fork-of-{pid}")))
    return None


class WarmProcess:
    """A `subprocess.Popen` of `python WORDS`, whose `pid` and signals are those of the fork.

    Args:
        words: A script, `-m MODULE` or `-c CODE`, and then its arguments.
        env: The whole environment.
        options: Passed to `Popen`. The fork always leads a session of its own.
    """

    def __init__(self, words: list[str], env: Mapping[str, str], **options: Any) -> None:
        asking = {"PYTHONPATH": warm_path(env.get("PYTHONPATH")), "WARM_START": "1"}
        self._stand_in = subprocess.Popen(
            [sys.executable, *words], env={**env, **asking}, **options
        )
        note = Path(os.environ["WARM_FOLDER"], f"started-{self._stand_in.pid}")
        while not note.is_symlink():
            if self._stand_in.poll() is not None and not note.is_symlink():
                raise RuntimeError(f"no fork was made: {self._stand_in.communicate()}")
            time.sleep(0.01)
        self.pid = int(os.readlink(note))
        note.unlink()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stand_in, name)

    def send_signal(self, number: int) -> None:
        if self._stand_in.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)
