"""Renders `shardline-report.html` from the JSON report, with the template `page.html`."""

import json
from functools import cache
from statistics import fmean, median
from typing import Any

from jinja2 import Environment, PackageLoader, Template

from orchestrator.base.progress import duration
from orchestrator.base.secrets import escape_controls, redact
from orchestrator.report import charts
from orchestrator.report.card import serving_command, serving_hardware
from workers.errors import size


def render_page(report: dict[str, Any]) -> str:
    """One HTML file that needs no script and no other file. What the report lacks is left out."""
    html = _template().render(
        report={key: value for key, value in report.items() if value is not None},
        serving_command=serving_command(report, "."),
        serving_hardware=serving_hardware(report),
        charts=charts,
    )
    # As ASCII, the page reads the same in whatever encoding it is written or served.
    return html.encode("ascii", "xmlcharrefreplace").decode() + "\n"


@cache
def _template() -> Template:
    """Compile the template once, as that takes far longer than rendering it."""
    environment = Environment(
        loader=PackageLoader("orchestrator.report", "."),
        autoescape=True,
        extensions=["jinja2.ext.do"],
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        duration=duration,
        fmt=format,
        in_words=_in_words,
        mean=fmean,
        median=median,
        percent=_percent,
        redact=redact,
        size=size,
    )
    return environment.get_template("page.html")


def _printable(value: Any) -> Any:
    """Applied to all that the template prints, before escaping: spells out control characters."""
    if value is None:
        return ""
    if hasattr(value, "__html__"):  # a macro's output, whose values have been through here
        return value
    return escape_controls(str(value), keep="\n")


def _percent(error: float) -> str:
    return f"{error * 100:.0f}" if error >= 1 else f"{error * 100:#.3g}"


def _in_words(value: Any, nested: bool = False) -> str:
    """A JSON value as a phrase, such as "rows 128; packed yes"."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(_in_words(each, nested=True) for each in value)
    if not isinstance(value, dict):
        return str(value)
    if nested:
        return json.dumps(value, ensure_ascii=False)
    return "; ".join(
        f"{name.replace('_', ' ')} {_in_words(each, nested=True)}"
        for name, each in value.items()
        if each not in (None, [], {})
    )
