"""Rendering chat templates in a child process, with limits on its time and memory.

A template is a program that comes with the model. Jinja's sandbox keeps it from the system, but
lets it loop for hours or build a string of any size. One operation can do the latter, and no
signal or trace function interrupts that, so the limits have to be those of a process.
"""

import gc
import os
import pickle
import resource
import signal
import time
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

import psutil

from workers.errors import InputError, size

MAX_SECONDS = 5.0  # of CPU time for one rendering; real templates take about a millisecond
_MAX_MEMORY = 1 << 30
_MAX_ADDED = 4 << 20  # bytes of output, beyond `_MAX_GROWTH` times the conversation
_MAX_GROWTH = 16
# Each rendering earns back this much of `MAX_SECONDS`, so slow ones cannot add up to hours.
_SECONDS_PER_CALL = 0.1
_SECONDS_PER_BYTE = 1e-5


class Rejected(Exception):
    """The template does not accept a conversation. The message may quote the conversation."""


class Renderer:
    """Calls `render` in a forked child, which lasts until `close` or the end of this process.

    Forking gives the child the tokenizer as it is, including a model's own class for it.
    """

    def __init__(self, render: Callable[..., Any]) -> None:
        self._pipe, child_end = Pipe()
        # Python warns of forking beside threads. The child runs only Jinja, and takes no lock.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if not child:
            try:
                _serve(render, child_end)
            finally:
                os._exit(0)
        child_end.close()
        self.close = weakref.finalize(self, _kill, child, os.getpid())

    def __call__(self, *arguments: Any) -> Any:
        """Render in the child. Raise `Rejected` if that fails, and `InputError` past a limit."""
        try:
            self._pipe.send(arguments)
            result = self._pipe.recv()
        except (EOFError, OSError):
            self.close()
            raise InputError(
                "the model's chat template does not finish within its limit of "
                f"{MAX_SECONDS:g} seconds; correct it, or give rows of text"
            ) from None
        if isinstance(result, Exception):
            raise result
        return result


def _kill(child: int, parent: int) -> None:
    if os.getpid() == parent:
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _serve(render: Callable[..., Any], pipe: Connection) -> None:
    """Run the child: detach from the parent, set the limits, and answer requests for ever."""
    gc.freeze()  # the parent's objects, such as GPU tensors, must not be finalized here
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the parent handles these
        signal.signal(number, signal.SIG_IGN)
    # Inherited locks and sockets would otherwise stay open after the parent has closed them.
    process = psutil.Process()
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in {*map(int, os.listdir("/dev/fd"))} - {pipe.fileno(), null}:
        os.dup2(null, descriptor)
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    wanted = process.memory_info().vms + _MAX_MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (wanted if soft < 0 else min(soft, wanted), hard))
    seconds = MAX_SECONDS
    while True:
        request = pipe.recv_bytes()
        seconds = min(MAX_SECONDS, seconds + _SECONDS_PER_CALL + _SECONDS_PER_BYTE * len(request))
        started = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, seconds)
        reply = _reply(render, request)
        signal.setitimer(signal.ITIMER_PROF, 0)
        seconds = max(0, seconds - (time.process_time() - started))
        pipe.send_bytes(reply)


def _reply(render: Callable[..., Any], request: bytes) -> bytes:
    try:
        reply = pickle.dumps(render(*pickle.loads(request)))
        if len(reply) <= _MAX_ADDED + _MAX_GROWTH * len(request):
            return reply
        excess = f"adds more than {size(_MAX_ADDED)} to a conversation"
    except MemoryError:
        excess = f"needs more than {size(_MAX_MEMORY)} of memory"
    except Exception as error:  # templates raise what they like
        return pickle.dumps(Rejected(f"the chat template rejects it: {str(error)[:2000]}"))
    return pickle.dumps(InputError(f"the model's chat template {excess}, which is the limit"))
