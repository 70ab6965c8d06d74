"""Elements, not strings: whatever is put in them is escaped when the page is written."""

from collections.abc import Iterable, Sequence
from typing import Any
from xml.etree.ElementTree import Element

from orchestrator.redaction import harmless


def tag(name: str, /, *children: Any, **attributes: Any) -> Element:
    """Children are elements, text, or lists of them; None is left out. `class_` is `class`."""
    element = Element(name)
    for key, value in attributes.items():
        if value is not None:
            element.set(key.rstrip("_").replace("_", "-"), harmless(str(value)))
    _append(element, children)
    return element


def _append(element: Element, children: Iterable[Any]) -> None:
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif isinstance(child, list):
            _append(element, child)
        elif child is not None and len(element):
            element[-1].tail = (element[-1].tail or "") + harmless(str(child), keep="\n")
        elif child is not None:
            element.text = (element.text or "") + harmless(str(child), keep="\n")


def section(title: str, about: str | None, *children: Any) -> Element:
    return tag("section", tag("h2", title), about and tag("p", about, class_="about"), *children)


def table(head: Sequence[Any], rows: Iterable[Sequence[Any]], kind: str | None = None) -> Element:
    """The first cell names its row. A wide table scrolls, so that the page need not."""

    def cell(value: Any) -> Element:
        return value if isinstance(value, Element) and value.tag == "td" else tag("td", value)

    body = [tag("tr", tag("th", name), [cell(each) for each in rest]) for name, *rest in rows]
    top = tag("thead", tag("tr", [tag("th", each) for each in head])) if head else None
    return tag("div", tag("table", top, tag("tbody", body), class_=kind), class_="scroll")


def folded(title: str, *children: Any) -> Element:
    return tag("details", tag("summary", title), *children)


def legend(entries: Iterable[tuple[str, str]]) -> Element:
    """Pairs of a colour's class and what it means."""
    keys = [tag("span", tag("i", class_=colour), text) for colour, text in entries]
    return tag("p", keys, class_="legend")


def strip(label: str, width: int, shapes: list[Element]) -> Element:
    """A drawing one unit high that stretches to its place. Text stays outside, at its own size."""
    return tag(
        "svg",
        shapes,
        viewBox=f"0 0 {width} 1",
        preserveAspectRatio="none",
        role="img",
        aria_label=label,
    )


def lanes(rows: list[tuple[str, Element]], ticks: Iterable[tuple[float, str]]) -> Element:
    """Labelled strips above one axis, whose ticks lie at shares of its length."""
    marks = [tag("span", text, style=f"left:{share:.2%}") for share, text in ticks]
    cells = [each for label, drawing in rows for each in (tag("b", label), drawing)]
    kind = "lanes tight" if len(rows) > 16 else "lanes"
    return tag("div", cells, tag("b"), tag("div", marks, class_="axis"), class_=kind)


def bars(runs: Iterable[tuple[int, int]]) -> str:
    """A path's data for bars from a start to an end, which is far shorter than a shape for each."""
    steps, at = ["M0 .5"], 0
    for start, end in runs:
        steps.append(f"m{start - at} 0h{end - start}")
        at = end
    return "".join(steps)
