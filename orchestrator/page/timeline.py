"""What each worker did, and when."""

from collections import defaultdict
from typing import Any
from xml.etree.ElementTree import Element

from orchestrator.page.markup import bars, folded, lanes, legend, section, strip, table, tag
from orchestrator.page.style import PHASE_COLOURS, SPARE_COLOURS
from workers.errors import size
from workers.timeline import coarsened

Worker = dict[str, Any]
_WIDTH = 4000  # units, a few to a pixel
_MOST_SPANS = 24_000  # on the page, whatever the number of workers
_LABELS = {
    "load": "loading",
    "wait": "waiting",
    "forward": "observing: forward",
    "statistics": "observing: statistics",
    "solve": "solving",
    "write": "writing",
    "send": "sending",
    "evaluate": "evaluating",
    "snapshot": "saving a snapshot",
    "measure": "measuring layers",
    "verify": "verifying",
}
_STEPS = (0.01, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200)
_BYTES = {
    "peak_rss_bytes": "host peak",
    "peak_cuda_bytes": "GPU peak",
    "spilled_bytes": "spilled",
    "sent_bytes": "sent",
}


def timeline_section(report: dict[str, Any]) -> Element | None:
    workers = report.get("workers") or []
    if not workers:
        return None
    totals: dict[str, float] = defaultdict(float)
    for worker in workers:
        for phase, seconds in _seconds(worker).items():
            totals[phase] += seconds
    others = sorted(totals.keys() - PHASE_COLOURS.keys())
    colours = {phase: f"p{at}" for at, phase in enumerate(PHASE_COLOURS) if phase in totals} | {
        phase: f"p{len(PHASE_COLOURS) + at % len(SPARE_COLOURS)}" for at, phase in enumerate(others)
    }
    busy = sum(totals.values()) or 1
    keys = [
        (colour, f"{_LABELS.get(phase, phase)} {totals[phase] / busy:.0%}")
        for phase, colour in colours.items()
    ]
    drawing = _drawing(workers, colours)
    about = "Percentages are of all workers' recorded time. In a gap, a worker had no task."
    return section(
        "Timeline per worker",
        about if drawing is not None else "This report has totals only.",
        legend(keys),
        drawing,
        folded("Seconds and memory per worker", _figures(workers, list(colours))),
    )


def _seconds(worker: Worker) -> dict[str, float]:
    spanned: dict[str, float] = defaultdict(float)
    for phase, start, end in worker.get("spans") or ():
        spanned[phase] += end - start
    return spanned | (worker.get("seconds") or {})


def _drawing(workers: list[Worker], colours: dict[str, str]) -> Element | None:
    spans = [span for worker in workers for span in worker.get("spans") or ()]
    if not spans:
        return None
    origin = min(start for _, start, _ in spans)
    length = max(max(end for *_, end in spans) - origin, 1e-3)
    several_nodes = len({worker.get("node") for worker in workers}) > 1
    rows = []
    for worker in workers:
        own = [(phase, a - origin, b - origin) for phase, a, b in worker.get("spans") or ()]
        runs = defaultdict(list)
        for phase, start, end in coarsened(own, _MOST_SPANS // len(workers), length / _WIDTH)[0]:
            left, right = round(start / length * _WIDTH), round(end / length * _WIDTH)
            if right > left:
                runs[phase].append((left, right))
        shapes = [
            tag(
                "path", tag("title", _LABELS.get(phase, phase)), d=bars(each), class_=colours[phase]
            )
            for phase, each in runs.items()
        ]
        label = f"worker {worker['rank']}" + (f" · {worker.get('node')}" if several_nodes else "")
        rows.append((label, strip(f"timeline of {label}", _WIDTH, shapes)))
    return lanes(rows, _ticks(length))


def _ticks(length: float) -> list[tuple[float, str]]:
    step = next((each for each in _STEPS if length / each <= 4), 3600 * -(-length // 14_400))
    times = (at * step for at in range(int(length * 0.88 / step) + 1))
    unit, seconds = ("h", 3600) if step >= 3600 else ("min", 60) if step >= 60 else ("s", 1)
    return [(time / length, f"{time / seconds:g} {unit}") for time in times]


def _figures(workers: list[Worker], phases: list[str]) -> Element:
    names = [key for key in ("node", "device") if any(worker.get(key) for worker in workers)]
    sizes = [key for key in _BYTES if any(worker.get(key) for worker in workers)]
    rows = [
        [
            worker["rank"],
            *(worker.get(key) for key in names),
            *(f"{seconds.get(phase, 0):.1f}" for phase in phases),
            *(size(worker.get(key) or 0) for key in sizes),
        ]
        for worker, seconds in zip(workers, map(_seconds, workers), strict=True)
    ]
    return table(["worker", *names, *phases, *(_BYTES[key] for key in sizes)], rows)
