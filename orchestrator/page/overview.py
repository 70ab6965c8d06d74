"""The headline figures, the warnings, and how the run was set up."""

import json
from typing import Any
from xml.etree.ElementTree import Element

from orchestrator.page.markup import folded, section, table, tag
from orchestrator.progress import duration
from orchestrator.redaction import redact
from orchestrator.serving import serving_command
from workers.errors import size

_OPEN_WARNINGS = 8


def header(report: dict[str, Any]) -> Element:
    recipe = report.get("recipe") or {}
    modules = report.get("modules") or ()
    schemes, methods = (
        ", ".join(dict.fromkeys(str(each[key]) for each in modules if each.get(key)))
        or recipe.get(key)
        for key in ("scheme", "method")
    )
    blocks = len({module["block"] for module in modules})
    about = f"{len(modules):,} matrices in {blocks} blocks"
    if schemes and methods:
        about = f"{schemes} by {methods}: {about}"
    if report.get("status", "complete") != "complete":
        about += ". The run is not finished"
    title = tag("h1", redact(str(report.get("model", "Shardline report"))))
    return tag("header", title, tag("p", about, class_="about"), _cards(report))


def _cards(report: dict[str, Any]) -> Element:
    cards = []
    before, after = report.get("source_bytes"), report.get("output_bytes")
    if before and after is not None:
        meter = tag("div", tag("div", style=f"width:{min(after / before, 1):.1%}"), class_="meter")
        cards.append(_card("Size", size(after), f"{after / before:.0%} of {size(before)}", meter))
    if loss := report.get("evaluation"):
        was, agreed = loss["original_perplexity"], loss["top_token_agreement"]
        change = f"from {was:.3f}, {loss['perplexity'] / was - 1:+.1%}"
        cards += [
            _card("KL from the original", f"{loss['kl']:.5f}", f"on {loss['tokens']:,} tokens"),
            _card("Perplexity", f"{loss['perplexity']:.3f}", change),
            _card("Top token", f"{agreed:.1%}", "agrees with the original"),
        ]
    else:
        cards.append(_card("Loss", "not measured", "--eval-data measures it"))
    if (total := (report.get("seconds") or {}).get("total")) is not None:
        workers = report.get("workers") or ()
        devices = ", ".join(dict.fromkeys(str(worker.get("device")) for worker in workers))
        cards.append(_card("Time", duration(total), f"on {len(workers)} x {devices}"))
    return tag("div", cards, class_="cards")


def _card(label: str, figure: str, note: str, extra: Element | None = None) -> Element:
    return tag("div", tag("small", label), tag("strong", figure), extra, tag("small", note))


def warnings_section(report: dict[str, Any]) -> Element | None:
    lines = [f"restarted: {each}" for each in report.get("restarts") or ()]
    items = [tag("li", redact(str(line))) for line in [*(report.get("notices") or ()), *lines]]
    if not items:
        return None
    first, rest = items[:_OPEN_WARNINGS], items[_OPEN_WARNINGS:]
    more = folded(f"{len(rest)} more", tag("ul", rest)) if rest else None
    return section("Warnings", None, tag("ul", first), more)


def run_section(report: dict[str, Any]) -> Element:
    phases = (report.get("seconds") or {}).items()
    loads = report.get("loads_in_transformers")
    facts = {
        "serve with": serving_command(report, "."),
        "tensor-parallel sizes": report.get("serve_tp"),
        "loads in transformers": loads,
        "calibration data": report.get("data"),
        "recipe": report.get("recipe"),
        "schedule": report.get("schedule"),
        "compute type": report.get("dtype"),
        "tokens per micro-batch": report.get("batch_tokens"),
        "blocks resumed": report.get("resumed_blocks") or None,
        "driver's time": {name: duration(each) for name, each in phases if name != "total"},
        "versions": report.get("versions"),
    }
    rows = [[name, redact(_words(fact))] for name, fact in facts.items() if not _is_blank(fact)]
    return section("The run", None, table([], rows, "facts"))


def _is_blank(value: Any) -> bool:
    return value is None or value in ([], {})


def _words(value: Any, nested: bool = False) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(_words(each, nested=True) for each in value)
    if not isinstance(value, dict):
        return str(value)
    if nested:
        return json.dumps(value, ensure_ascii=False)
    return "; ".join(
        f"{name.replace('_', ' ')} {_words(each, nested=True)}"
        for name, each in value.items()
        if not _is_blank(each)
    )
