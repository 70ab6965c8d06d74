"""`shardline-report.html`: one page that needs no script and no other file."""

from html import escape
from typing import Any

from workers.errors import size


def render_page(report: dict[str, Any]) -> str:
    sizes = f"{size(report['source_bytes'])} to {size(report['output_bytes'])}"
    return f"<!doctype html><meta charset=utf-8><h1>{escape(report['model'])}</h1><p>{sizes}</p>"
