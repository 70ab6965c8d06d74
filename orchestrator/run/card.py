"""What a job's model card says, and putting it in the place of the source's."""

import itertools
import re
from pathlib import Path
from typing import Any

import yaml

from orchestrator.base.redaction import harmless
from orchestrator.data.sources import sources_of
from orchestrator.data.text import read_text
from orchestrator.export.assemble import write_text
from orchestrator.export.contents import file_entry
from orchestrator.planning.file_kinds import CARD
from orchestrator.planning.loaded import LoadedSource
from orchestrator.report.card import render_card
from orchestrator.run.preparation import PreparedJob
from workers.errors import InputError, first_line

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\r?\n---", re.DOTALL)
_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")


def write_card(prepared: PreparedJob, report: dict[str, Any]) -> None:
    """Adds `card` to the report, and the card to its `files`."""
    folder = prepared.destination.partial
    files = {entry["file"]: entry for entry in report["files"]}
    kept = _unused_name(files) if CARD in files else None
    prepared.destination.record(filter(None, [CARD, kept]))
    inherited = {}
    if kept is not None:
        (folder / CARD).replace(folder / kept)
        files[kept] = files[CARD] | {"file": kept}
        try:
            inherited = _inherited(folder / kept)
        except (InputError, yaml.YAMLError, ValueError) as error:
            prepared.progress.notice(
                "the card states no licence, as the metadata of the source's cannot be read: "
                + first_line(error)
            )
            report["notices"] = list(prepared.progress.notices)
    report["card"] = _facts(prepared, inherited) | {"source_card": kept}
    write_text(folder / CARD, render_card(report))
    files[CARD] = file_entry(folder, CARD)
    report["files"] = [files[name] for name in sorted(files)]


def _facts(prepared: PreparedJob, inherited: dict[str, Any]) -> dict[str, Any]:
    job = prepared.job
    data = _names(job.data) if prepared.samples is not None else []
    # The Hub rejects a card whose base model or dataset is not in the form of one of its names.
    metadata = {
        "base_model": prepared.name if _HUB_NAME.fullmatch(prepared.name) else None,
        "base_model_relation": "quantized",
        **inherited,
        "datasets": [found[0] for name in data if (found := _HUB_NAME.match(name))],
        "library_name": "transformers",
        "tags": ["compressed-tensors", "shardline"],
    }
    return {
        "metadata": {key: value for key, value in metadata.items() if value},
        "summary": prepared.plan.recipe.summary,
        "was_loaded": isinstance(prepared.source, LoadedSource),
        "data": data,
        "eval_data": _names(job.eval_data),
    }


def _names(data: Any) -> list[str]:
    sources = [] if data is None else sources_of(data)
    names = (each.name for each in sources if isinstance(each.data, str | Path))
    return [name.removeprefix("hf://").removeprefix("datasets/") for name in names]


def _unused_name(taken: dict[str, Any]) -> str:
    """The source may itself be an export."""
    later = (f"README.source-{number}.md" for number in itertools.count(2))
    return next(name for name in itertools.chain(["README.source.md"], later) if name not in taken)


def _inherited(card: Path) -> dict[str, Any]:
    """Those entries of the source's metadata that also hold for the export."""
    found = _FRONT_MATTER.match(read_text(card))
    # With every scalar as text, Norwegian's code `no` does not become False.
    metadata = yaml.load(found[1], yaml.BaseLoader) if found else None
    if not isinstance(metadata, dict):
        return {}
    inherited: dict[str, Any] = {}
    for key in _INHERITED:
        value = metadata.get(key)
        if isinstance(value, list):
            inherited[key] = [harmless(each) for each in value if isinstance(each, str)]
        elif isinstance(value, str) and not value.startswith(("/", "~", "file:")):
            inherited[key] = harmless(value)
    return inherited
