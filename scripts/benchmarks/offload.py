"""A float32 forward from a cold disk, beside the resident model's and accelerate's.

python -m scripts.benchmarks.offload [MODEL]
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import accelerate
import psutil
import torch

from orchestrator.source.finding import locate
from scripts.benchmarks.measure import MIB
from scripts.readback import load
from workers.offload import offloaded_dispatch
from workers.offload.hooks import hook_of

TOKENS = 512
ROUNDS = 7
KINDS = ("resident", "offloaded_dispatch", "accelerate.disk_offload")


class Contestant:
    """One way to hold the model, in a process of its own."""

    def __init__(self, kind: str, source: Path, folder: Path) -> None:
        self.model = load(source)
        self.folder = folder
        self.budget = sum(parameter.nbytes for parameter in self.model.parameters()) // 4
        if kind == "offloaded_dispatch":
            offloaded_dispatch(
                self.model, "cpu", "disk", host_memory=self.budget, offload_dir=folder
            )
        elif kind != "resident":
            accelerate.disk_offload(self.model, folder, torch.device("cpu"))

    @torch.no_grad()
    def forward(self) -> dict[str, float]:
        for path in filter(Path.is_file, self.folder.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        process = psutil.Process()
        sizes = [0]
        done = threading.Event()

        def watch() -> None:
            while not done.wait(0.05):
                sizes.append(process.memory_info().rss)

        threading.Thread(target=watch).start()
        read = process.io_counters().read_bytes
        started = time.perf_counter()
        computed = time.process_time()
        self.model(torch.arange(TOKENS)[None] + 100, use_cache=False)
        seconds = time.perf_counter() - started
        computed = time.process_time() - computed
        done.set()
        read = process.io_counters().read_bytes - read
        return {
            "seconds": seconds,
            "cpu": computed,
            "rss": max(sizes),
            "read": read,
            "slabs": self._slab_bytes(),
        }

    def _slab_bytes(self) -> int:
        if (hook := hook_of(self.model)) is None:
            return 0
        weights = hook.dispatch.weights
        return sum(slab.raw.nbytes for slab in weights.host.slabs) + weights.staging.peak_bytes


_own: list[Contestant] = []


def _enter(kind: str, source: Path, folder: Path) -> int:
    _own.append(Contestant(kind, source, folder))
    return _own[0].budget


def _forward() -> dict[str, float]:
    return _own[0].forward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    source = locate(parser.parse_args().model)
    pools = {kind: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for kind in KINDS}
    with tempfile.TemporaryDirectory(dir=".") as name:
        for kind, pool in pools.items():
            budget = pool.submit(_enter, kind, source, Path(name, kind)).result()
        # They take turns, so that a slow moment of the machine falls on all alike.
        rounds = [
            {kind: pool.submit(_forward).result() for kind, pool in pools.items()}
            for _ in range(ROUNDS + 1)
        ][1:]
        for pool in pools.values():
            pool.shutdown()
    print(f"host budget {budget / MIB:.0f} MiB; medians of {ROUNDS} forwards")
    print(
        "Model | Seconds | Ratio | CPU seconds | Read from disk, MiB | Peak RSS, MiB | Slabs, MiB"
    )
    seconds = {kind: statistics.median(each[kind]["seconds"] for each in rounds) for kind in KINDS}
    for kind, took in seconds.items():
        sizes = [max(each[kind][key] for each in rounds) // MIB for key in ("read", "rss", "slabs")]
        cpu = statistics.median(each[kind]["cpu"] for each in rounds)
        times = (f"{each:.2f}" for each in (took, took / seconds["resident"], cpu))
        print(kind, *times, *sizes, sep=" | ")


if __name__ == "__main__":
    main()
