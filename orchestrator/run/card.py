"""What a job's model card says, and putting it in the place of the source's."""

import itertools
import re
from pathlib import Path
from typing import Any

from orchestrator.data.sources import sources_of
from orchestrator.export.contents import file_entry
from orchestrator.export.finishing import write_text
from orchestrator.planning.file_kinds import CARD
from orchestrator.planning.loaded import LoadedSource
from orchestrator.report.card import render_card
from orchestrator.report.serving_command import serving_command
from orchestrator.run.preparation import PreparedJob

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def write_card(prepared: PreparedJob, report: dict[str, Any]) -> None:
    """Adds `card` to the report, and the card to its `files`."""
    folder = prepared.destination.partial
    files = {entry["file"]: entry for entry in report["files"]}
    kept = _unused_name(files) if CARD in files else None
    prepared.destination.record(filter(None, [CARD, kept]))
    if kept is not None:
        (folder / CARD).replace(folder / kept)
        files[kept] = files[CARD] | {"file": kept}
    inherited = prepared.plan.model_info.side_files.metadata or {}
    report["card"] = _facts(prepared, report, inherited) | {"source_card": kept}
    write_text(folder / CARD, render_card(report))
    files[CARD] = file_entry(folder, CARD)
    report["files"] = [files[name] for name in sorted(files)]


def _facts(
    prepared: PreparedJob, report: dict[str, Any], inherited: dict[str, Any]
) -> dict[str, Any]:
    job = prepared.job
    data = _names(job.data) if prepared.samples is not None else []
    # The Hub rejects a card whose base model or dataset is not in the form of one of its names.
    metadata = {
        "base_model": prepared.name if _HUB_NAME.fullmatch(prepared.name) else None,
        "base_model_relation": "quantized",
        **inherited,
        "datasets": [found[0] for name in data if (found := _HUB_NAME.match(name))],
        "library_name": _library(report),
        "tags": ["compressed-tensors", "shardline"],
    }
    return {
        "metadata": {key: value for key, value in metadata.items() if value},
        "summary": prepared.plan.recipe.summary,
        "was_loaded": isinstance(prepared.source, LoadedSource),
        "data": data,
        "eval_data": _names(job.eval_data),
    }


def _library(report: dict[str, Any]) -> str:
    """The Hub shows how to load a model with this library, and assumes transformers for none."""
    if report["loads_in_transformers"]:
        return "transformers"
    return "vllm" if serving_command(report, ".") else "shardline"


def _names(data: Any) -> list[str]:
    sources = [] if data is None else sources_of(data)
    names = (each.name for each in sources if isinstance(each.data, str | Path))
    return [name.removeprefix("hf://").removeprefix("datasets/") for name in names]


def _unused_name(taken: dict[str, Any]) -> str:
    """The source may itself be an export."""
    later = (f"README.source-{number}.md" for number in itertools.count(2))
    return next(name for name in itertools.chain(["README.source.md"], later) if name not in taken)
