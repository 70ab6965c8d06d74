"""How the calibration tokens were shared among the experts."""

import bisect
import itertools
from collections import defaultdict
from statistics import fmean, median
from typing import Any
from xml.etree.ElementTree import Element

from orchestrator.page.markup import bars, folded, lanes, legend, section, strip, table, tag

_EDGES = (1 / 8, 1 / 3, 2 / 3, 3 / 2, 3, 8)  # of an even share
_KEYS = ("no token", "under 1/8", "to 1/3", "to 2/3", "about even", "1.5 to 3", "to 8", "more")
_MOST_TIPS = 2048  # beyond so many experts, a shape with a tooltip for each makes the page large


def experts_section(report: dict[str, Any]) -> Element | None:
    layers = {name: each for name, each in (report.get("tokens_per_expert") or {}).items() if each}
    if not layers:
        return None
    widest, experts = max(map(len, layers.values())), sum(map(len, layers.values()))
    drawn = [
        (label, strip(f"tokens per expert of {name}", widest, _shapes(counts, experts)))
        for label, (name, counts) in zip(_labels(list(layers)), layers.items(), strict=True)
    ]
    step = -(-widest // 8)
    ticks = [(at / widest, str(at)) for at in range(0, widest, step)]
    idle = sum(counts.count(0) for counts in layers.values())
    rows = [
        [name, min(counts), f"{median(counts):.0f}", max(counts), " ".join(map(str, counts))]
        for name, counts in layers.items()
    ]
    return section(
        "Tokens per expert",
        "A row for each layer and a column for each expert, against an even share of the layer's "
        f"tokens. Experts that got no token: {idle:,} of {experts:,}.",
        legend((f"x{at}", key) for at, key in enumerate(_KEYS)),
        lanes(drawn, ticks),
        folded("The counts", table(["layer", "least", "median", "most", "each"], rows, "counts")),
    )


def _labels(names: list[str]) -> list[str]:
    """Without the parts that all names share, but for the word before the first that differs."""
    parts = [name.split(".") for name in names]
    if len(parts) == 1:
        return names
    before = _shared(parts)
    after = _shared([each[before:][::-1] for each in parts])
    return [".".join(each[max(before - 1, 0) : len(each) - after]) for each in parts]


def _shared(lists: list[list[str]]) -> int:
    alike = (len(set(words)) == 1 for words in zip(*lists, strict=False))
    return sum(itertools.takewhile(bool, alike))


def _shapes(counts: list[int], experts: int) -> list[Element]:
    even = fmean(counts)
    shades = [1 + bisect.bisect(_EDGES, count / even) if count else 0 for count in counts]
    if experts <= _MOST_TIPS:
        return [
            tag(
                "rect",
                tag("title", f"expert {at}: {count:,} tokens"),
                x=at,
                width=0.94,
                height=1,
                class_=f"x{shade}",
            )
            for at, (count, shade) in enumerate(zip(counts, shades, strict=True))
        ]
    runs, start = defaultdict(list), 0
    for shade, run in itertools.groupby(shades):
        runs[shade].append((start, start := start + len(list(run))))
    return [tag("path", d=bars(each), class_=f"x{shade}") for shade, each in runs.items()]
