"""A whole run, beside the rerun of one that was killed when 80% of its blocks were committed.

python -m scripts.benchmarks.resume MODEL --data rows.jsonl [other flags of quantize]
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from scripts.benchmarks.measure import seconds_of, shardline


def kill_at(command: list[object], journal: Path, blocks: int) -> None:
    process = subprocess.Popen([*map(str, command), "--quiet"], start_new_session=True)
    while not journal.exists() or journal.read_text().count('\n{"index"') < blocks:
        if process.poll() is not None:
            sys.exit("the run ended before it could be killed")
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGKILL)  # the group is the command's own
    process.wait()


def timed(command: list[object], out: Path) -> tuple[float, dict[str, Any]]:
    seconds = seconds_of(command, out.with_suffix(".log"))
    return seconds, json.loads((out / "shardline-report.json").read_text())


def main() -> None:
    model, *flags = sys.argv[1:]
    print(
        "Schedule | Whole run | Of it on snapshots | Rerun | Ratio | Blocks replayed | Same bytes"
    )
    for schedule in ("pipeline", "sequential"):
        with tempfile.TemporaryDirectory() as folder:
            first = Path(folder) / "whole"
            second = Path(folder) / "killed"
            options = (*flags, "--schedule", schedule)
            whole, report = timed(shardline(model, first, *options), first)
            blocks = len({module["block"] for module in report["modules"]})
            command = shardline(model, second, *options)
            kill_at(command, Path(f"{second}.partial/.shardline/journal.jsonl"), blocks * 4 // 5)
            rerun, resumed = timed(command, second)
            saving = max(each["seconds"].get("snapshot", 0) for each in report["workers"])
            cells = [
                f"{whole:.1f} s",
                f"{saving / whole:.1%}",
                f"{rerun:.1f} s",
                f"{rerun / whole:.2f}",
            ]
            same = report["shards"] == resumed["shards"]
            print(schedule, *cells, resumed["replayed_blocks"], same, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
