"""The public name of `render_page`, which lives in `orchestrator.report.page`."""

from orchestrator.report.page import render_page

__all__ = ["render_page"]
