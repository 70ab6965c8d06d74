"""Segments on machines made of namespaces, with no shared disk. It needs root.

    python -m scripts.benchmarks.nodes loss        # four nodes, of which one is killed in mid-run
    python -m scripts.benchmarks.nodes throttled   # one segment against two, on a slow link
    python -m scripts.benchmarks.nodes planned     # the plan's network bytes, for several jobs

Bytes are counted on the machines' network interfaces.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestrator import plan_job
from scripts.shaped import save_shaped
from scripts.testbed.machines import Machine, machines, unavailable
from scripts.tiny import token_rows

ADDRESS = "10.99.0.1:6379"
MIB = 1 << 20
LINK_BYTES_PER_S = 4_000_000
_PLANNED = {
    "one segment": (1, "sequential"),
    "two segments": (2, "sequential"),
    "pipeline": (None, "pipeline"),
}
_SHAPE: dict[str, Any] = {"model_type": "llama", "hidden_size": 512, "intermediate_size": 2048}
_SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 512}


@contextmanager
def cluster(
    count: int, blocks: int, length: int, hide_model: bool, **shape: Any
) -> Iterator[tuple[list[Machine], Path]]:
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        (work / "out").mkdir()
        save_shaped(work / "model", num_hidden_layers=blocks, **_SHAPE | shape)
        rows = token_rows([length] * 8)
        (work / "rows.jsonl").write_text("".join(f'{{"input_ids": {row}}}\n' for row in rows))
        with machines(count, [work] if hide_model else []) as nodes:
            nodes[0].start_ray("--head", "--port", 6379, "--disable-usage-stats")
            for node in nodes[1:]:
                node.start_ray("--address", ADDRESS)
            yield nodes, work


def command(work: Path, workers: int, segments: int | None) -> list[object]:
    flags = ["--data", work / "rows.jsonl", "--out", work / f"out/{segments}", "--address", ADDRESS]
    flags += ["--workers", workers, "--hang-timeout", 30]
    flags += ["--segments", segments] if segments else []
    return ["python", "-m", "orchestrator", "quantize", work / "model", *flags]


def report_of(work: Path, segments: int) -> dict[str, Any]:
    return json.loads((work / f"out/{segments}/shardline-report.json").read_bytes())


def loss() -> None:
    blocks = 16
    with cluster(4, blocks, 32, hide_model=True) as (nodes, work):
        driver = nodes[0].start(*command(work, 4, 4))
        while len(list(work.glob("out/4.partial/model-*"))) < 6 and driver.poll() is None:
            time.sleep(0.05)
        nodes.pop().close()
        print(driver.communicate()[0])
        report = report_of(work, 4)
        each = report["source_bytes"] / blocks
        print("Node | Blocks taken | Their MiB | MiB received | Ratio")
        # Ranks follow the nodes' order, and each began with the segment of its rank.
        for rank, worker in list(enumerate(report["workers"]))[1:]:
            taken = {*range(4 * rank, 4 * rank + 4), *(t["block"] for t in worker["traffic"])}
            received = nodes[rank].traffic()[0]
            sizes = (len(taken) * each / MIB, received / MIB, received / (len(taken) * each))
            print(rank + 1, len(taken), *(f"{size:.2f}" for size in sizes), sep=" | ")


def throttled() -> None:
    with cluster(2, 6, 128, hide_model=False) as (nodes, work):
        for node in nodes:
            node.throttle(LINK_BYTES_PER_S)
        print("Segments | Seconds calibrating | Planned | MiB on the link | Planned")
        for segments in (1, 2):
            before = sum(nodes[1].traffic())
            status, said = nodes[0].run(*command(work, 2, segments))
            if status:
                raise SystemExit(said)
            moved = sum(nodes[1].traffic()) - before
            options = {"workers": 2, "nodes": 2, "threads": 1, "link": LINK_BYTES_PER_S}
            plan = plan_job(work / "model", work / "rows.jsonl", segments=segments, **options)
            phases = (report_of(work, segments)["seconds"], plan["phase_seconds"])
            seconds = [each["calibrate"] for each in phases]
            figures = (*seconds, moved / MIB, plan["network_bytes"] / MIB)
            print(segments, *(f"{figure:.1f}" for figure in figures), sep=" | ", flush=True)


def planned() -> None:
    experts: dict[str, Any] = {"model_type": "olmoe", "num_experts": 6, "num_experts_per_tok": 3}
    experts["eos_token_id"] = None
    experts |= {"intermediate_size": 128, "num_key_value_heads": 8, "max_position_embeddings": 2048}
    print("Job | MiB on the link | Planned | Ratio")
    with cluster(2, 2, 2048, hide_model=False, **experts) as (nodes, work):
        for name, (segments, schedule) in _PLANNED.items():
            flags = command(work, 2, segments)
            before = sum(nodes[1].traffic())
            status, said = nodes[0].run(*flags, "--schedule", schedule)
            if status:
                raise SystemExit(said)
            moved = sum(nodes[1].traffic()) - before
            options = {"workers": 2, "nodes": 2, "threads": 1, "schedule": schedule, "quiet": True}
            plan = plan_job(work / "model", work / "rows.jsonl", segments=segments, **options)
            figures = (moved / MIB, plan["network_bytes"] / MIB, plan["network_bytes"] / moved)
            print(name, *(f"{figure:.2f}" for figure in figures), sep=" | ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trial", choices=["loss", "throttled", "planned"])
    trial = parser.parse_args().trial
    if reason := unavailable():
        raise SystemExit(reason)
    {"loss": loss, "throttled": throttled, "planned": planned}[trial]()


if __name__ == "__main__":
    main()
