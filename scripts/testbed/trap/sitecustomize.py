"""On the path of a fault run's processes: stops one at the start of a phase, until it is let go.

`armed` in the folder TRAP_FOLDER names a role, a phase and which entry into it counts.
"""

import json
import os
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from workers.runtime.timeline import Timeline

_FOLDER = Path(os.environ["TRAP_FOLDER"])
_ENTRIES = Counter[str]()
_PHASE = Timeline.phase


def _trapped(self: Timeline, name: str) -> Any:
    _ENTRIES[name] += 1
    role = "worker" if "default_worker.py" in sys.argv[0] else "driver"
    with suppress(FileNotFoundError):
        if json.loads((_FOLDER / "armed").read_bytes()) == [role, name, _ENTRIES[name]]:
            (_FOLDER / "armed").rename(held := _FOLDER / f"fired-{os.getpid()}")
            while held.exists():
                time.sleep(0.05)
    return _PHASE(self, name)


Timeline.phase = _trapped  # type: ignore[method-assign, assignment]
