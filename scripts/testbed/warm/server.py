"""The warm server, which imports the libraries once and then forks for each request.

Its argument is the descriptor of a listening socket. It ends with the process that called
`warm_starts`, or when nothing has asked for a while.
"""

import atexit
import fcntl
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
import time
import types
from contextlib import suppress
from pathlib import Path

import psutil

# Ray is not among them, as it reads its many variables when it is imported.
_PRELOADED = [
    "orchestrator.cli",
    "orchestrator.api",
    "orchestrator.run.run",
    "workers.worker",
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
    "transformers.models.mixtral.modeling_mixtral",
]
_IDLE_S = 120


def serve(listener: socket.socket) -> socket.socket:
    """Accept requests. This returns only in a fork, with the link to the process that asked."""
    address = Path(listener.getsockname())
    owner = int(address.with_name("owner").read_text())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    asked = time.monotonic()
    while address.exists() and psutil.pid_exists(owner):
        if select.select([listener], [], [], 1)[0]:
            link, _ = listener.accept()
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                listener.close()
                return link
            link.close()
            asked = time.monotonic()
        elif time.monotonic() - asked > _IDLE_S:
            with address.with_name("lock").open("ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # processes connect under this lock
                if not select.select([listener], [], [], 0)[0]:
                    address.unlink()
    os._exit(0)


def take_over(link: socket.socket) -> list[str]:
    """Fork the process that does the work, and return in it with the interpreter's arguments."""
    _, streams, _, _ = socket.recv_fds(link, 1, 3)
    with link.makefile("rb") as file:
        note, words, environment, folder, path = json.loads(file.readline())
    if pid := os.fork():
        _watch(pid, link, Path(note))
    link.close()
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:] = path
    tempfile.tempdir = None
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores Ctrl-C
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    sys.modules["torch"].default_generator.seed()
    importlib.import_module("numpy.random").seed()
    os.symlink(str(os.getpid()), note)  # unlike a file, a link is never seen half written
    return words


def _watch(pid: int, link: socket.socket, note: Path) -> None:
    """Pass the stand-in's signals and its end to the fork, and the fork's status back."""

    def relay() -> None:
        with suppress(OSError):
            while number := link.recv(1):
                os.kill(pid, number[0])
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    threading.Thread(target=relay, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if note.name.startswith("fork-of"):  # the ids may now be given to other processes
        note.unlink(missing_ok=True)
    with suppress(OSError):
        link.send(str(status).encode())
    os._exit(0)


def run(words: list[str]) -> None:
    """Do what `python WORDS` does."""
    sys.orig_argv = [sys.executable, *words]
    if words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        sys.path.insert(0, "")
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(compile(words[1], "<string>", "exec"), vars(main))
    elif words[0] == "-m":
        sys.argv = words[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        sys.path.insert(0, os.path.dirname(os.path.abspath(words[0])))
        runpy.run_path(words[0], run_name="__main__")


def main() -> None:
    status = 1

    @atexit.register  # as the first to be registered, it is the last to run
    def leave() -> None:
        """Skip the teardown of the modules, which takes a second."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(status)

    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # CUDA's own check would spoil it for forks
    gc.disable()
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # or each fork's collector would copy every page
    gc.enable()
    try:
        run(take_over(serve(socket.socket(fileno=int(sys.argv[1])))))
        status = 0
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
        raise


if __name__ == "__main__":
    main()
