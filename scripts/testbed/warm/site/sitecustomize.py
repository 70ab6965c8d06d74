"""Make a Ray worker or a `WarmProcess` stand in for a fork from a warm server.

Python runs this file as it starts, so it imports little. Any other process goes on as usual.
"""

import fcntl
import json
import os
import runpy
import signal
import socket
import sys
import zlib
from contextlib import suppress

_HERE = os.path.dirname(__file__)
_ROOT = os.path.normpath(f"{_HERE}/../../../..")
_PATH = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
# No preloaded library reads these as it is imported. Any other variable may be read, so each set
# of values gets a server of its own.
_READ_LATER = ("RAY_", "AWS_", "PYTEST_", "WARM_", "MISHAPS_", "NO_PROXY", "PYTHONPATH", "SPT_")


def _other_sites() -> list[str]:
    """Return the other files of this name on PYTHONPATH, but for the interpreter's own."""
    files = (os.path.join(entry, "sitecustomize.py") for entry in _PATH if entry != _HERE)
    own = os.path.dirname(os.__file__)
    return [file for file in files if os.path.exists(file) and not file.startswith(own)]


def _connect(folder: str, is_worker: bool) -> socket.socket:
    """Connect to the server for this environment, and start it if there is none."""
    fixed = sorted(item for item in os.environ.items() if not item[0].startswith(_READ_LATER))
    link = socket.socket(socket.AF_UNIX)
    with open(f"{folder}/lock", "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # Workers alternate between two servers. They then differ in their hash seeds, as real
        # ones do, so a collective that depends on the order of a set still fails a test.
        turn = os.fstat(lock.fileno()).st_size % 2 if is_worker else 0
        lock.write(b"." * is_worker)
        address = f"{folder}/server-{zlib.crc32(repr((fixed, _other_sites())).encode())}-{turn}"
        if not os.path.exists(address):
            _start_server(address)
        link.connect(address)
    return link


def _start_server(address: str) -> None:
    """Start it as nobody's child, so that it outlives a cluster. Requests wait at its socket."""
    import subprocess

    with socket.socket(socket.AF_UNIX) as listener, open(f"{address}.log", "ab") as log:
        listener.bind(address)
        listener.listen(64)
        server = [sys.executable, "-P", os.path.join(os.path.dirname(_HERE), "server.py")]
        subprocess.run(
            ["sh", "-c", '"$@" &', "-", *server, str(listener.fileno())],
            # A job may have shipped a copy of the code, which is deleted with its cluster.
            env=os.environ | {"PYTHONPATH": os.pathsep.join([_ROOT, *_PATH])},
            pass_fds=[listener.fileno()],
            stdout=log,
            stderr=log,
            start_new_session=True,
            check=True,
        )


def _stand_in(folder: str, is_worker: bool) -> None:
    """Hand everything to a fork, and end as it does."""
    link = _connect(folder, is_worker)
    note = f"{folder}/{'fork-of' if is_worker else 'started'}-{os.getpid()}"
    request = [note, sys.orig_argv[1:], dict(os.environ), os.getcwd(), sys.path]
    try:
        socket.send_fds(link, [b"."], [0, 1, 2])
        link.sendall(json.dumps(request).encode() + b"\n")
        signal.signal(signal.SIGTERM, lambda number, _: link.send(bytes([number])))
        status = int(link.recv(16))
    except (OSError, ValueError):
        print(f"the warm server has failed; its log is in {folder}", file=sys.stderr, flush=True)
        os._exit(70)
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


_is_worker = "".join(sys.orig_argv[1:2]).endswith("default_worker.py")
if "WARM_FOLDER" in os.environ and (os.environ.pop("WARM_START", "") or _is_worker):
    _stand_in(os.environ["WARM_FOLDER"], _is_worker)
for _file in _other_sites()[:1]:  # Python runs only the first on its path, which is this one
    runpy.run_path(_file)
