"""Computes what the page's charts and tables show. The markup and the words are in `page.html`."""

import bisect
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import Any

from workers.runtime.timeline import coarsened

Entry = dict[str, Any]  # one of the report's `modules` or `workers`

_ERROR_SHADES = 8  # .e0 to .e7 in page.html
_WIDEST_ERROR_RANGE = 1e4  # or one error near zero would leave all others the same shade
_EXPERT_EDGES = (1 / 8, 1 / 3, 2 / 3, 3 / 2, 3, 8)  # multiples of an even share of the tokens
_MOST_SPANS = 24_000  # on the page, whatever the number of workers
_TICK_SECONDS = (0.01, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600)


def error_heatmap(modules: list[Entry]) -> dict[str, Any]:
    """A cell for each block and projection, shaded by its mean error on a logarithmic scale."""
    groups = defaultdict(list)
    for module in modules:
        groups[module["block"], _projection(module)].append(module)
    means = {key: fmean(each["error"] for each in group) for key, group in groups.items()}
    positive = [mean for mean in means.values() if 0 < mean < math.inf] or [1.0]
    high = max(positive)
    low = max(min(positive), high / _WIDEST_ERROR_RANGE)
    edges = [low * (high / low) ** (shade / _ERROR_SHADES) for shade in range(_ERROR_SHADES)]
    # The search starts at 1 so that an error below the scale takes the first shade.
    shades = {key: bisect.bisect_left(edges, _rank(mean), lo=1) - 1 for key, mean in means.items()}
    return {"groups": groups, "means": means, "shades": shades, "edges": edges}


def worst_first(modules: list[Entry]) -> list[Entry]:
    return sorted(modules, key=lambda module: _rank(module["error"]), reverse=True)


def _rank(error: float) -> float:
    """NaN, which has no order, counts as the largest error."""
    return math.inf if math.isnan(error) else error


def _projection(module: Entry) -> str:
    """A matrix's name within its block, with `*` for an expert's number."""
    # The experts of multi-token prediction are routed no token, and have no `expert`.
    name = re.sub(r"(?<=\.experts\.)\d+", "*", module["name"])
    inside = re.search(rf"\.{module['block']}\.(.+)", name) or re.search(r"\.\d+\.(.+)", name)
    name = inside[1] if inside else name
    if module.get("expert") is None:
        return name
    return re.sub(rf"(?<=[._]){module['expert']}(?=\.[^.]+$)", "*", name)


def short_names(names: list[str]) -> list[str]:
    """Drops what all names share, but for one word: `model.layers.3.mlp` becomes `layers.3`."""
    parts = [name.split(".") for name in names]
    while len(parts) > 1 and len({tuple(each[:2]) for each in parts}) == 1:
        parts = [each[1:] for each in parts]
    while len(parts) > 1 and len({tuple(each[-1:]) for each in parts}) == 1:
        parts = [each[:-1] for each in parts]
    return [".".join(each) for each in parts]


def expert_shades(counts: list[int]) -> list[int]:
    """0 for an expert with no token; else 1 to 7, by its tokens against an even share."""
    even = fmean(counts)
    return [1 + bisect.bisect(_EXPERT_EDGES, count / even) if count else 0 for count in counts]


def expert_paths(shades: list[int]) -> dict[int, str]:
    return _paths((shade, expert, expert + 1) for expert, shade in enumerate(shades))


def phase_seconds(workers: list[Entry]) -> dict[str, float]:
    """Sum each phase's seconds over the workers. One with no recorded total counts by its spans."""
    totals: dict[str, float] = defaultdict(float)
    for worker in workers:
        spanned: dict[str, float] = defaultdict(float)
        for phase, start, end in worker.get("spans") or ():
            spanned[phase] += end - start
        for phase, seconds in (spanned | (worker.get("seconds") or {})).items():
            totals[phase] += seconds
    return dict(totals)


def timeline(workers: list[Entry], width: int) -> dict[str, Any] | None:
    """For each worker an SVG path per phase, on one axis `width` long. None without spans."""
    spans = [span for worker in workers for span in worker.get("spans") or ()]
    if not spans:
        return None
    origin = min(start for _, start, _ in spans)
    length = max(max(end for _, _, end in spans) - origin, 1e-3)
    rows = []
    for worker in workers:
        own = worker.get("spans") or []
        own = [(phase, start - origin, end - origin) for phase, start, end in own]
        own, _ = coarsened(own, _MOST_SPANS // len(workers), length / width)
        scaled = ((phase, start / length, end / length) for phase, start, end in own)
        rows.append(_paths((phase, left * width, right * width) for phase, left, right in scaled))
    return {"lanes": rows, **_time_axis(length)}


def _time_axis(length: float) -> dict[str, Any]:
    """The length and up to four round ticks, in a fitting unit, with room for the last label."""
    whole_hours = 3600 * math.ceil(length / 4 / 3600)
    step = next((each for each in _TICK_SECONDS if length / each <= 4), whole_hours)
    unit, seconds = ("h", 3600) if step >= 3600 else ("min", 60) if step >= 60 else ("s", 1)
    ticks = [index * step / seconds for index in range(int(length * 0.88 / step) + 1)]
    return {"ticks": ticks, "length": length / seconds, "unit": f" {unit}"}


def _paths(bars: Iterable[tuple[Any, float, float]]) -> dict[Any, str]:
    """An SVG path per kind of `(kind, left, right)` bar: far shorter than a shape for each bar."""
    paths: dict[Any, str] = defaultdict(lambda: "M0 .5")
    pen: dict[Any, int] = defaultdict(int)
    for kind, left, right in bars:
        if length := round(right) - round(left):
            paths[kind] += f"m{round(left) - pen[kind]} 0h{length}"
            pen[kind] = round(right)
    return paths


def traffic(workers: list[Entry]) -> dict[int | str, Counter[str]]:
    """Bytes by direction, summed over the workers: for each block in order, then for "total"."""
    blocks: dict[int | str, Counter[str]] = defaultdict(Counter)
    for worker in workers:
        for moved in worker.get("traffic") or ():
            blocks[moved["block"]].update({key: moved[key] for key in moved if key != "block"})
    return dict(sorted(blocks.items())) | {"total": sum(blocks.values(), Counter())}


def columns(entries: list[Entry], keys: list[str]) -> list[str]:
    """The keys for which any entry has a value."""
    return [key for key in keys if any(entry.get(key) is not None for entry in entries)]
