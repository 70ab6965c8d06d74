"""Seeded faults in every phase of a run on two nodes, each compared with an undisturbed run.

    python -m scripts.faults --runs 81 --seed 0

A run is right if its fault fired and it gave the same weight bytes. Only `sequential` on fewer
workers may give others, with a KL within 5%. A killed driver's command is run again; in every
other case the one command has to finish by itself.
"""

import argparse
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from scripts.testbed.loopback import Nodes, two_nodes
from scripts.testbed.warm import WarmProcess, warm_starts
from scripts.tiny import save_tiny, token_rows

ROOT = Path(__file__).parents[1]
HANG_S = 5
# Which process enters each phase, and the least number of times that it does.
PHASES = {
    ("driver", "plan"): 1,
    ("driver", "start"): 1,
    ("worker", "load"): 4,
    ("worker", "forward"): 4,
    ("worker", "statistics"): 40,
    ("worker", "wait"): 12,
    ("worker", "send"): 12,
    ("worker", "solve"): 4,
    ("worker", "write"): 30,
    ("worker", "snapshot"): 1,
    ("driver", "export"): 1,
    ("driver", "verify"): 1,
    ("worker", "evaluate"): 4,
}
# The last is not among the seeded ones. Its workers also have the phases "backward" and "tune".
JOBS: dict[str, dict[str, object]] = {
    "pipeline": {"schedule": "pipeline"},
    "sequential": {"segments": 1},
    "segments": {"segments": 3},
    "guided": {"segments": 3, "recipe": "w4a16-best", "tune": 2},
}
BLOWS = [(victim, blow) for victim in ("worker", "node", "driver") for blow in ("kill", "freeze")]
RARER = [("worker", "stall"), ("driver", "terminate"), ("driver", "interrupt")]
SIGNALS = {
    "kill": signal.SIGKILL,
    "freeze": signal.SIGSTOP,
    "terminate": signal.SIGTERM,
    "interrupt": signal.SIGINT,
}


@dataclass(frozen=True)
class Fault:
    victim: str
    blow: str
    role: str
    phase: str
    entry: int
    schedule: str
    family: str

    @staticmethod
    def parse(text: str) -> "Fault":
        victim, blow, role, phase, entry, schedule, family = text.split()
        return Fault(victim, blow, role, phase, int(entry), schedule, family)

    def __str__(self) -> str:
        return " ".join(map(str, vars(self).values()))


def seeded(seed: int) -> Iterator[Fault]:
    """Each round of 13 has every phase, and 6 rounds have every blow in every phase."""
    draw = random.Random(seed)
    phases = draw.sample(list(PHASES), len(PHASES))
    blows = draw.sample(BLOWS, len(BLOWS))
    for count, (role, phase) in enumerate(itertools.cycle(phases)):
        victim, blow = blows[count % len(blows)]
        if count >= len(phases) * len(blows):
            victim, blow = RARER[count % len(RARER)]
            role, phase = (
                ("worker", "solve") if (role, blow) == ("driver", "stall") else (role, phase)
            )
        entry = draw.randint(1, PHASES[role, phase])
        schedule = draw.choice(["pipeline", "sequential", "segments"])
        family = draw.choice(["llama", "mixtral"])
        yield Fault(victim, blow, role, phase, entry, schedule, family)


class Trial:
    def __init__(self, nodes: Nodes, work: Path) -> None:
        self._nodes = nodes
        self._work = work
        self._serial = itertools.count()
        for name, rows in (("rows", token_rows([64] * 16)), ("judge", token_rows([64] * 32, 1))):
            (work / f"{name}.jsonl").write_text("".join(f'{{"input_ids": {r}}}\n' for r in rows))
        self._model = cache(lambda family: save_tiny(family, work / family, layers=8))
        self._undisturbed = cache(self._run_undisturbed)

    def judge(self, fault: Fault) -> tuple[bool, str]:
        expected = self._undisturbed(fault.schedule, fault.family)
        out = self._work / f"out-{next(self._serial)}"
        (self._work / "trap/armed").write_text(json.dumps([fault.role, fault.phase, fault.entry]))
        driver = self._start(fault.schedule, fault.family, out)
        try:
            if not self._strike(fault, driver):
                return False, "the fault never fired"
            status = _status(driver)
            if fault.victim == "driver" and fault.blow != "freeze":
                if status != (-signal.SIGKILL if fault.blow == "kill" else 1):
                    return False, f"the struck driver's status was {status}"
                self._disarm()
                status = _status(driver := self._start(fault.schedule, fault.family, out))
        finally:
            driver.kill()
            self._disarm()
            if fault.victim == "node":
                self._nodes.replace_second()
        if status != 0:
            return (
                False,
                f"lost, with status {status}: {out.with_suffix('.log').read_text()[-2000:]}",
            )
        return _compare(fault, _report(out), expected)

    def _strike(self, fault: Fault, driver: WarmProcess) -> bool:
        while (fired := next((self._work / "trap").glob("fired-*"), None)) is None:
            if driver.poll() is not None:
                return False
            time.sleep(0.02)
        if fault.blow == "stall":  # it stays in the trap, still sending heartbeats
            return True
        caught = psutil.Process(int(fired.name.removeprefix("fired-")))
        if fault.victim == "driver":
            victims = [psutil.Process(driver.pid)]
        else:
            victims = [caught if fault.role == "worker" else self._second_worker()]
        if fault.victim == "node":
            victims = self._nodes.processes(self._nodes.second)
        for victim in victims:
            with suppress(psutil.NoSuchProcess):
                victim.send_signal(SIGNALS[fault.blow])
        fired.unlink()
        if (fault.victim, fault.blow) == ("driver", "freeze"):
            time.sleep(1.5 * HANG_S)
            victims[0].resume()
        return True

    def _disarm(self) -> None:
        for path in (self._work / "trap").iterdir():
            path.unlink(missing_ok=True)

    def _run_undisturbed(self, schedule: str, family: str) -> dict[str, Any]:
        out = self._work / f"{schedule}-{family}"
        if _status(self._start(schedule, family, out)) != 0 or _report(out)["restarts"]:
            sys.exit(f"the undisturbed run failed:\n{out.with_suffix('.log').read_text()}")
        return _report(out)

    def _start(self, schedule: str, family: str, out: Path) -> WarmProcess:
        self._nodes.wait_until_idle()
        flags = {
            "out": out,
            "data": self._work / "rows.jsonl",
            "eval-data": self._work / "judge.jsonl",
            "eval-samples": 32,
            "group-size": 32,
            "batch-tokens": 256,
            **JOBS[schedule],
            "address": self._nodes.address,
            "workers": 2,
            "hang-timeout": HANG_S,
        }
        words = [str(ROOT / "orchestrator/__main__.py"), "quantize", str(self._model(family))]
        words += [f"--{name}={value}" for name, value in flags.items()]
        with out.with_suffix(".log").open("ab") as log:
            return WarmProcess(words, os.environ, stdout=log, stderr=log)

    def _second_worker(self) -> psutil.Process:
        """Once it has sent its first heartbeat."""
        while True:
            for process in self._nodes.processes(self._nodes.second):
                with suppress(psutil.Error):
                    if "".join(process.cmdline()).startswith("ray::WorkerActor"):
                        time.sleep(1)
                        return process
            time.sleep(0.05)


def _status(driver: WarmProcess) -> int | None:
    with suppress(subprocess.TimeoutExpired):
        driver.wait(300)
    return driver.returncode


def _report(out: Path) -> dict[str, Any]:
    return json.loads((out / "shardline-report.json").read_text())


def _compare(fault: Fault, report: dict[str, Any], expected: dict[str, Any]) -> tuple[bool, str]:
    workers = len(report["workers"])
    restarts = len(report["restarts"])
    facts = f"{restarts} restarts, {workers} workers, {report['replayed_blocks']} blocks replayed"
    if bool(restarts) != (fault.victim != "driver"):
        return False, f"the run took the fault wrongly: {facts} {report['restarts']}"
    ours, theirs = ({s["file"]: s["sha256"] for s in r["shards"]} for r in (report, expected))
    if ours == theirs:
        return True, f"the same bytes; {facts}"
    ratio = report["evaluation"]["kl"] / expected["evaluation"]["kl"]
    excused = fault.schedule == "sequential" and fault.victim == "node" and workers == 1
    return excused and abs(ratio - 1) <= 0.05, f"other bytes, KL x {ratio:.3f}; {facts}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--runs", type=int, default=81)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--skip", type=int, default=0, help="leave out the first of the runs")
    parser.add_argument("--only", type=Fault.parse, nargs="+", help="faults, as they are printed")
    args = parser.parse_args()
    faults = args.only or list(itertools.islice(seeded(args.seed), args.skip, args.runs))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the cluster is ended
    lost = 0
    with tempfile.TemporaryDirectory(prefix="shardline-faults-") as name:
        (trap := Path(name) / "trap").mkdir()
        path = os.pathsep.join(map(str, (ROOT / "scripts/testbed/trap", ROOT)))
        with warm_starts(), two_nodes({"PYTHONPATH": path, "TRAP_FOLDER": str(trap)}) as nodes:
            trial = Trial(nodes, Path(name))
            for fault in faults:
                started = time.monotonic()
                right, how = trial.judge(fault)
                lost += not right
                verdict = "right" if right else "WRONG"
                seconds = time.monotonic() - started
                print(f"{fault} | {verdict} | {how} | {seconds:.0f} s", flush=True)
    print(f"{len(faults) - lost} of {len(faults)} runs right")
    sys.exit(bool(lost))


if __name__ == "__main__":
    main()
