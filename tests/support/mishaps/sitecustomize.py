"""On the path of a test cluster's nodes: slows their workers, or makes one fail.

The folder MISHAPS_FOLDER may hold `pause`, the seconds that each solve waits, `hold`, which keeps
it waiting until the file is gone, and `failing`, the GPU on which every forward raises.
"""

import os
import runpy
import time
from pathlib import Path
from typing import Any

from workers.runtime.timeline import Timeline

_PHASE = Timeline.phase


def _read(name: str) -> str | None:
    file = Path(os.environ["MISHAPS_FOLDER"], name)  # a fork has another folder than its server
    return file.read_text() if file.exists() else None


def _troubled(self: Timeline, name: str) -> Any:
    if name == "solve":
        time.sleep(float(_read("pause") or 0))
        while _read("hold") is not None:
            time.sleep(0.05)
    if name == "forward" and _read("failing") == os.environ.get("CUDA_VISIBLE_DEVICES", "none"):
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    return _PHASE(self, name)


Timeline.phase = _troubled  # type: ignore[method-assign, assignment]

# Python runs only the first such file on its path.
if (pretend := Path(__file__).parents[3] / "scripts/testbed/pretend_gpu/site") in map(
    Path, os.environ["PYTHONPATH"].split(os.pathsep)
):
    runpy.run_path(str(pretend / "sitecustomize.py"))
