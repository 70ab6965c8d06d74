"""The error of each projection in each block."""

import heapq
import math
import re
from collections import defaultdict
from statistics import fmean
from typing import Any
from xml.etree.ElementTree import Element

from orchestrator.page.markup import folded, legend, section, table, tag
from orchestrator.page.style import ERROR_SHADES

Module = dict[str, Any]
_WORST = 12
_WIDEST_RANGE = 1e4  # or one error near zero would leave all others the same shade


def errors_section(report: dict[str, Any]) -> Element | None:
    modules = [each for each in report.get("modules") or () if each.get("error") is not None]
    if not modules:
        return None
    cells: dict[int, dict[str, list[Module]]] = defaultdict(lambda: defaultdict(list))
    for module in modules:
        cells[module["block"]][_projection(module)].append(module)
    columns = list(dict.fromkeys(name for block in cells.values() for name in block))
    means = [_mean(group) for block in cells.values() for group in block.values()]
    shown = [mean for mean in means if 0 < mean < math.inf] or [1.0]
    high = max(shown)
    low = max(min(shown), high / _WIDEST_RANGE)
    rows = [
        [index, *(_cell(cells[index].get(name), low, high) for name in columns)]
        for index in sorted(cells)
    ]
    about = (
        "The relative squared error of each matrix's outputs, in percent; for plain rounding, of "
        "its weights. Darker is more."
    )
    if any(each.get("expert") is not None for each in modules):
        about += " A cell for experts gives their mean."
    if any(each.get("fallback") for each in modules):
        about += " A star marks a fallback to plain rounding."
    steps = len(ERROR_SHADES)
    edges = (low * (high / low) ** (at / steps) for at in range(steps))
    return section(
        "Error per block and projection",
        about,
        legend((f"e{at}", _percent(edge)) for at, edge in enumerate(edges)) if high > low else None,
        table(["block", *map(_heading, columns)], rows, "heat"),
        _worst(modules),
    )


def _projection(module: Module) -> str:
    """Its name within the block, and the same for all experts."""
    name = module["name"]
    inside = re.search(rf"\.{module['block']}\.(.+)", name) or re.search(r"\.\d+\.(.+)", name)
    name = inside[1] if inside else name
    if module.get("expert") is None:
        return name
    return re.sub(rf"(?<=[._]){module['expert']}(?=\.[^.]+$)", "*", name)


def _heading(name: str) -> list[Any]:
    parent, _, last = name.rpartition(".")
    return [tag("small", parent), last]


def _mean(group: list[Module]) -> float:
    return fmean(module["error"] for module in group)


def _percent(error: float) -> str:
    return f"{error * 100:.0f}" if error >= 1 else f"{error * 100:#.3g}"


def _cell(group: list[Module] | None, low: float, high: float) -> Element:
    if not group:
        return tag("td")
    mean, top = _mean(group), len(ERROR_SHADES) - 1
    if not math.isfinite(mean):
        shade = top
    elif mean <= low:
        shade = 0
    else:
        shade = min(top, int(math.log(mean / low) / math.log(high / low) * (top + 1)))
    worst = max(group, key=lambda module: module["error"])
    title = f"the most of {len(group)}: {_percent(worst['error'])}% in " if len(group) > 1 else ""
    star = "*" if any(module.get("fallback") for module in group) else ""
    return tag("td", _percent(mean) + star, class_=f"e{shade}", title=title + worst["name"])


def _worst(modules: list[Module]) -> Element:
    worst = heapq.nlargest(_WORST, modules, key=lambda module: module["error"])
    wanted = ("scheme", "sparsity", "method", "tokens", "damping", "fallback")
    fields = [name for name in wanted if any(each.get(name) is not None for each in worst)]
    rows = [
        [each["name"], _percent(each["error"]), *(_short(each.get(name)) for name in fields)]
        for each in worst
    ]
    return folded("The matrices with the most error", table(["matrix", "error, %", *fields], rows))


def _short(value: Any) -> Any:
    return f"{value:.3g}" if isinstance(value, float) else value
