"""`shardline-report.html`: one page that needs no script and no other file."""

from typing import Any
from xml.etree.ElementTree import tostring

from orchestrator.page.errors import errors_section
from orchestrator.page.experts import experts_section
from orchestrator.page.markup import tag
from orchestrator.page.overview import header, run_section, warnings_section
from orchestrator.page.style import style_sheet
from orchestrator.page.timeline import timeline_section
from orchestrator.redaction import redact

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render_page(report: dict[str, Any]) -> str:
    """From the JSON report alone. A part that the report lacks is left out."""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", redact(f"{report.get('model', 'A model')}: Shardline report")),
        tag("style", style_sheet()),
    )
    parts = (warnings_section, errors_section, experts_section, timeline_section, run_section)
    body = tag("body", header(report), tag("main", [part(report) for part in parts]))
    # As ASCII, the page reads the same in whatever encoding it is written or served.
    page = tostring(tag("html", head, body, lang="en"), encoding="us-ascii", method="html")
    return f"<!doctype html>\n{page.decode()}\n"
