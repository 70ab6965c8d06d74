"""Time and peak memory of choosing 512 rows from a large file of each format.

python -m scripts.benchmarks.data FOLDER [--size 5GB]
"""

import argparse
import gzip
import json
import random
import subprocess
import sys
from pathlib import Path

from workers.runtime.machine import parse_size

FORMATS = ("jsonl", "txt", "json", "csv", "jsonl.gz", "parquet")
_CHOOSE = """
import re, sys, time
from orchestrator.data.rows import select_rows
from orchestrator.base.settings import Sampling
started = time.perf_counter()
rows = select_rows(sys.argv[1], Sampling(shuffle=sys.argv[2] == "True")).rows
seconds = time.perf_counter() - started
assert len(rows) == 512
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(f"{seconds:.1f} s, {peak / 1024:.0f} MiB", end="")
"""


def write(path: Path, kind: str, nbytes: int) -> None:
    """One stretch of rows of about 2 kB, repeated until the file has `nbytes`."""
    draw = random.Random(0)
    words = [f"{draw.getrandbits(24):x}" for _ in range(5000)]
    texts = [" ".join(draw.choices(words, k=draw.randint(50, 550))) for _ in range(10_000)]
    if kind == "parquet":
        import pyarrow.parquet

        table = pyarrow.table({"text": texts})
        with pyarrow.parquet.ParquetWriter(path, table.schema, compression="none") as writer:
            while path.stat().st_size < nbytes:
                writer.write_table(table)
        return
    rows = [json.dumps({"text": text}) for text in texts]
    start, lines, end = {
        "txt": ("", [f"{text}\n" for text in texts], ""),
        "json": ('{"data": [', [f"{row}," for row in rows], rows[0] + "]}"),
        "csv": ("id,text\n", [f'{at},"{text}"\n' for at, text in enumerate(texts)], ""),
    }.get(kind, ("", [f"{row}\n" for row in rows], ""))
    stretch = "".join(lines).encode()
    stretch = gzip.compress(stretch, 1) if kind.endswith(".gz") else stretch
    with path.open("wb") as file:
        file.write(start.encode())
        while file.tell() < nbytes:
            file.write(stretch)
        file.write(end.encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where each file is written, and then removed")
    parser.add_argument("--size", default="5GB", type=parse_size)
    args = parser.parse_args()
    print("| Format | Shuffled | `--no-shuffle` |\n|---|---|---|")
    for kind in FORMATS:
        path = args.folder / f"large-benchmark.{kind}"
        try:
            write(path, kind, args.size)
            commands = ([sys.executable, "-c", _CHOOSE, str(path), str(s)] for s in (True, False))
            figures = [subprocess.check_output(command, text=True) for command in commands]
        finally:
            path.unlink(missing_ok=True)
        print(f"| `.{kind}` | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
