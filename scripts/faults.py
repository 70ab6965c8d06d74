"""Seeded faults in every phase of a run on two nodes, each compared with an undisturbed run.

    python -m scripts.faults --runs 60 --seed 0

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
from scripts.tiny import save_tiny, token_rows

ROOT = Path(__file__).parents[1]
HANG_S = 6
# Who passes through which phase, and how often at the least.
PHASES = {
    ("driver", "plan"): 1,
    ("driver", "start"): 1,
    ("worker", "load"): 4,
    ("worker", "forward"): 4,
    ("worker", "statistics"): 60,
    ("worker", "wait"): 20,
    ("worker", "send"): 20,
    ("worker", "solve"): 4,
    ("worker", "write"): 30,
    ("worker", "snapshot"): 2,
    ("driver", "export"): 1,
    ("driver", "verify"): 1,
    ("worker", "evaluate"): 4,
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
    phases, blows = draw.sample(list(PHASES), len(PHASES)), draw.sample(BLOWS, len(BLOWS))
    for count, (role, phase) in enumerate(itertools.cycle(phases)):
        victim, blow = blows[count % len(blows)]
        if count >= len(phases) * len(blows):
            victim, blow = RARER[count % len(RARER)]
            role, phase = (
                ("worker", "solve") if (role, blow) == ("driver", "stall") else (role, phase)
            )
        entry = draw.randint(1, PHASES[role, phase])
        schedule, family = (
            draw.choice(["pipeline", "sequential"]),
            draw.choice(["llama", "mixtral"]),
        )
        yield Fault(victim, blow, role, phase, entry, schedule, family)


class Trial:
    def __init__(self, nodes: Nodes, work: Path) -> None:
        self._nodes, self._work, self._serial = nodes, work, itertools.count()
        for name, rows in (("rows", token_rows([64] * 16)), ("judge", token_rows([64] * 48, 1))):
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
            status = driver.wait(300)
            if fault.victim == "driver" and fault.blow != "freeze":
                if status != (-signal.SIGKILL if fault.blow == "kill" else 1):
                    return False, f"the struck driver's status was {status}"
                self._disarm()
                status = (driver := self._start(fault.schedule, fault.family, out)).wait(300)
        except subprocess.TimeoutExpired:
            status = None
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

    def _strike(self, fault: Fault, driver: subprocess.Popen[bytes]) -> bool:
        while (fired := next((self._work / "trap").glob("fired-*"), None)) is None:
            if driver.poll() is not None:
                return False
            time.sleep(0.02)
        if fault.blow == "stall":  # it stays in the trap, with its heart beating
            return True
        nodes, caught = self._nodes, int(fired.name.removeprefix("fired-"))
        while fault.victim != "driver" and not _are_loading(nodes.actors(nodes.second)):
            time.sleep(0.05)
        if fault.victim == "node":
            victims = nodes.processes(nodes.second)
        elif fault.victim == "driver":
            victims = [psutil.Process(driver.pid)]
        else:
            victims = (
                [psutil.Process(caught)] if fault.role == "worker" else nodes.actors(nodes.second)
            )
        for victim in victims:
            with suppress(psutil.NoSuchProcess):
                victim.send_signal(SIGNALS[fault.blow])
        fired.unlink()
        if (fault.victim, fault.blow) == ("driver", "freeze"):
            time.sleep(1.5 * HANG_S)
            driver.send_signal(signal.SIGCONT)
        return True

    def _disarm(self) -> None:
        for path in (self._work / "trap").iterdir():
            path.unlink(missing_ok=True)

    def _run_undisturbed(self, schedule: str, family: str) -> dict[str, Any]:
        out = self._work / f"{schedule}-{family}"
        if self._start(schedule, family, out).wait(300) or _report(out)["restarts"]:
            sys.exit(f"the undisturbed run failed:\n{out.with_suffix('.log').read_text()}")
        return _report(out)

    def _start(self, schedule: str, family: str, out: Path) -> subprocess.Popen[bytes]:
        self._nodes.wait_until_idle()
        flags = {
            "out": out,
            "data": self._work / "rows.jsonl",
            "eval-data": self._work / "judge.jsonl",
            "eval-samples": 48,
            "group-size": 32,
            "batch-tokens": 128,
            "schedule": schedule,
            "address": self._nodes.address,
            "workers": 2,
            "hang-timeout": HANG_S,
        }
        command = [sys.executable, "-m", "orchestrator", "quantize", str(self._model(family))]
        with out.with_suffix(".log").open("ab") as log:
            return subprocess.Popen(
                command + [f"--{name}={value}" for name, value in flags.items()],
                cwd=ROOT,
                stdout=log,
                stderr=log,
                # A shell's background job ignores Ctrl-C, and its children would inherit that.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )


def _are_loading(actors: list[psutil.Process]) -> bool:
    return any(actor.memory_info().rss > 150 << 20 for actor in actors)


def _report(out: Path) -> dict[str, Any]:
    return json.loads((out / "shardline-report.json").read_text())


def _compare(fault: Fault, report: dict[str, Any], expected: dict[str, Any]) -> tuple[bool, str]:
    workers, restarts = len(report["workers"]), len(report["restarts"])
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
    parser.add_argument("--runs", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--skip", type=int, default=0, help="leave out the first of the runs")
    parser.add_argument("--only", type=Fault.parse, nargs="+", help="faults, as they are printed")
    args = parser.parse_args()
    faults = args.only or list(itertools.islice(seeded(args.seed), args.skip, args.runs))
    lost = 0
    with tempfile.TemporaryDirectory(prefix="shardline-faults-") as name:
        (trap := Path(name) / "trap").mkdir()
        path = os.pathsep.join(map(str, (ROOT / "scripts/testbed/trap", ROOT)))
        with two_nodes({"PYTHONPATH": path, "TRAP_FOLDER": str(trap)}) as nodes:
            trial = Trial(nodes, Path(name))
            for fault in faults:
                started = time.monotonic()
                right, how = trial.judge(fault)
                lost += not right
                verdict, seconds = "right" if right else "WRONG", time.monotonic() - started
                print(f"{fault} | {verdict} | {how} | {seconds:.0f} s", flush=True)
    print(f"{len(faults) - lost} of {len(faults)} runs right")
    sys.exit(bool(lost))


if __name__ == "__main__":
    main()
